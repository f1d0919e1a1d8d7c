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
        tasks::sweep::{TaskOrSweep, find_task_or_sweep},
    },
    domain::base::amount::format_count,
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
    /// Returns the `scope` and the `sweep_id` of a request that changes an entry. Only one of the two is set.
    async fn into_scope_or_sweep_id(self, client: &ApiClient) -> (Option<Scope>, String) {
        // The server reports and audits a task that cannot be found.
        if let Some(id) = &self.task
            && let Ok(TaskOrSweep::Sweep(sweep)) = find_task_or_sweep(client, id).await
        {
            return (None, sweep.id);
        }
        (self.into(), String::new())
    }
}

/// Formats a line about an access control entry (ACE) that was granted or revoked. `sweep_id` is empty unless the entry
/// was changed on `job_count` jobs of a sweep.
fn describe_ace_change(verb: &str, ace: &Option<Ace>, sweep_id: &str, job_count: i32) -> String {
    let ace = ace.clone().unwrap_or_default();
    if sweep_id.is_empty() {
        return sanitize_for_terminal(&format!("{verb} {}.", ace.describe()));
    }
    let access = match ace.level() {
        Level::Unspecified => "access".to_owned(),
        level => format!("the level {}", level.as_str()),
    };
    let jobs = format_count(job_count.unsigned_abs().into(), "job");
    sanitize_for_terminal(&format!("{verb} {access} for {} on {jobs} of sweep {sweep_id}.", ace.describe_principal()))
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
                let (scope, sweep_id) = scope.into_scope_or_sweep_id(client).await;
                let ace = Ace { principal: principal.into(), scope, level: level.into(), ..Ace::default() };
                let request = SetAceRequest { ace: Some(ace), sweep_id: sweep_id.clone() };
                let reply = client.check_reply(acl.set_ace(request).await)?;
                global_flags.print_reply(&reply, |reply| {
                    describe_ace_change("Granted", &reply.ace, &sweep_id, reply.job_count)
                })?;
                remark.iter().for_each(print::stderr_line);
                Ok(ExitCode::SUCCESS)
            }
            Self::Revoke { level, principal, scope } => {
                let (scope, sweep_id) = scope.into_scope_or_sweep_id(client).await;
                let request = DeleteAceRequest {
                    principal: principal.into(),
                    scope,
                    level: level.unwrap_or_default().into(),
                    sweep_id: sweep_id.clone(),
                };
                let reply = client.check_reply(acl.delete_ace(request).await)?;
                super::users_and_groups::warn_about_running_jobs(&reply.running_jobs);
                global_flags
                    .print_reply(&reply, |reply| describe_ace_change("Revoked", &reply.ace, &sweep_id, reply.job_count))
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
