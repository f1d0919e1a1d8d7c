//! Implements `yard acl`, which manages access entries.
//!
//! An access entry, `Ace` in the API, gives a principal (a user or a group) a level of access to a scope (the cluster,
//! a virtual cluster or a task).

use std::process::ExitCode;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};

use crate::{
    cli::{
        ApiClient, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time, format_table, sanitize_for_terminal},
        },
        report_error,
        tasks::sweep::{TaskOrSweep, find_task_or_sweep, list_jobs},
    },
    proto::*,
};

/// The subcommands of `yard acl`.
#[derive(clap::Subcommand)]
pub enum AclCommand {
    /// Give a user or a group a level of access to the cluster, a virtual cluster or a task, replacing their earlier
    /// level there
    Grant {
        /// The level of access to give
        #[arg(ignore_case = true, value_parser = level_parser())]
        level: Level,
        #[command(flatten)]
        principal: PrincipalFlags,
        #[command(flatten)]
        scope: ScopeFlags,
    },
    /// Remove the access that was granted to a user or a group
    Revoke {
        /// Remove the access entry only if it has this level
        #[arg(ignore_case = true, value_parser = level_parser())]
        level: Option<Level>,
        #[command(flatten)]
        principal: PrincipalFlags,
        #[command(flatten)]
        scope: ScopeFlags,
    },
    /// List the access entries of a virtual cluster or a task. By default, list the entries of everything that you
    /// administer, except tasks
    List(ScopeFlags),
    /// Show a user's level of access and the entry that grants it. Exits with 1 if the level is too low
    Check {
        /// The level that the user must have [default: any level that allows something]
        #[arg(ignore_case = true, value_parser = level_parser())]
        level: Option<Level>,
        /// The user to check [default: you]
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        scope: ScopeFlags,
    },
}

/// Returns the parser for an argument that names a level of access.
fn level_parser() -> impl TypedValueParser<Value = Level> {
    let levels = [Level::User, Level::Collaborator, Level::Admin];
    let parse_level = move |word: String| levels.into_iter().find(|level| word.eq_ignore_ascii_case(level.as_str()));
    PossibleValuesParser::new(levels.map(Level::as_str)).map(move |word| parse_level(word).unwrap_or_default())
}

/// The flags that name the user or the group of an access entry.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct PrincipalFlags {
    /// The user whose access changes
    #[arg(long)]
    user: Option<String>,
    /// The group whose access changes
    #[arg(long)]
    group: Option<String>,
}

impl From<PrincipalFlags> for Option<Principal> {
    fn from(PrincipalFlags { user, group }: PrincipalFlags) -> Self {
        Some(Principal { user: user.unwrap_or_default(), group: group.unwrap_or_default() })
    }
}

/// The flags that name what an access entry applies to. An empty value is refused, so that an unset shell variable
/// cannot widen the scope to the whole cluster.
#[derive(clap::Args)]
#[group(multiple = false)]
pub struct ScopeFlags {
    /// The virtual cluster that the access applies to [default: the whole cluster]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    vc: Option<String>,
    /// The task that the access applies to. A grant or a revocation also takes a sweep, for each of its jobs
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    task: Option<String>,
}

impl From<ScopeFlags> for Option<Scope> {
    fn from(ScopeFlags { vc, task }: ScopeFlags) -> Self {
        let cluster = vc.is_none() && task.is_none();
        Some(Scope { cluster, virtual_cluster: vc.unwrap_or_default(), task_id: task.unwrap_or_default() })
    }
}

impl ScopeFlags {
    /// Returns the scope, or one scope for each job if the flags name a sweep.
    async fn expand_sweep(self, client: &ApiClient) -> Result<Vec<Option<Scope>>> {
        // The server reports and audits a task that cannot be found.
        if let Some(id) = &self.task
            && let Ok(TaskOrSweep::Sweep(sweep)) = find_task_or_sweep(client, id).await
        {
            let jobs = list_jobs(client, &sweep).await?;
            return Ok(jobs.into_iter().rev().map(|job| Self { vc: None, task: Some(job.id) }.into()).collect());
        }
        Ok(vec![self.into()])
    }
}

/// Formats a line about an access control entry (ACE) that was granted or revoked.
fn describe_ace_change(verb: &str, ace: &Option<Ace>) -> String {
    sanitize_for_terminal(&format!("{verb} {}.", ace.as_ref().map(Ace::describe).unwrap_or_default()))
}

impl ExecutableSubcommand for AclCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut acl = client.acl();
        match self {
            Self::Grant { level, principal, scope } => {
                let remark = match (&scope.vc, &scope.task) {
                    (None, None) => {
                        Some("This grant reaches every virtual cluster. To limit it, revoke it and add --vc.")
                    }
                    (_, Some(_)) if level == Level::User => {
                        Some("On a task the level user allows nothing; a collaborator can read the task.")
                    }
                    _ => None,
                };
                let ace = Ace { principal: principal.into(), level: level.into(), ..Ace::default() };
                for scope in scope.expand_sweep(client).await? {
                    let request = SetAceRequest { ace: Some(Ace { scope, ..ace.clone() }) };
                    let reply = client.check_reply(acl.set_ace(request).await)?;
                    global_flags.print_reply(&reply, |reply| describe_ace_change("Granted", &reply.ace))?;
                }
                remark.iter().for_each(print::stderr_line);
                Ok(ExitCode::SUCCESS)
            }
            Self::Revoke { level, principal, scope } => {
                let request = DeleteAceRequest {
                    principal: principal.into(),
                    scope: None,
                    level: level.unwrap_or_default().into(),
                };
                // One job of a sweep that has no such entry must not leave the other jobs shared.
                let mut code = ExitCode::SUCCESS;
                for scope in scope.expand_sweep(client).await? {
                    match client.check_reply(acl.delete_ace(DeleteAceRequest { scope, ..request.clone() }).await) {
                        Ok(reply) => {
                            super::users_and_groups::warn_about_running_jobs(&reply.running_jobs);
                            global_flags.print_reply(&reply, |reply| describe_ace_change("Revoked", &reply.ace))?;
                        }
                        Err(error) => code = report_error(&error),
                    }
                }
                Ok(code)
            }
            Self::List(scope) => {
                let scope = Option::<Scope>::from(scope).filter(|scope| !scope.cluster);
                let reply = all_pages!(client, acl.list_aces(ListAcesRequest { scope: scope }), aces);
                let row = |ace: &Ace| {
                    [
                        ace.describe_scope(),
                        ace.describe_principal(),
                        ace.level().as_str().into(),
                        ace.updated_by.clone(),
                        format_local_time(ace.update_time, FULL_TIME_FORMAT),
                    ]
                };
                global_flags.print_reply(&reply, |reply| {
                    format_table(["ON", "FOR", "LEVEL", "UPDATED BY", "UPDATED"], reply.aces.iter().map(row))
                })
            }
            Self::Check { level, user, scope } => {
                let request = CheckAccessRequest {
                    user: user.unwrap_or_default(),
                    scope: scope.into(),
                    level: level.unwrap_or_default().into(),
                };
                let reply = client.check_reply(acl.check_access(request).await)?;
                let verdict = if reply.allowed { "Allowed" } else { "Not allowed" };
                global_flags
                    .print_reply(&reply, |reply| sanitize_for_terminal(&format!("{verdict}. {}", reply.message)))?;
                Ok(if reply.allowed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
            }
        }
    }
}
