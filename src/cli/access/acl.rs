//! `yard acl` and `yard audit`.

use std::process::ExitCode;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};

use crate::{
    cli::{
        ApiClient, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time, format_table, sanitize_for_terminal},
        },
    },
    proto::*,
};

#[derive(clap::Subcommand)]
pub enum AclCommand {
    /// Give a user or a group a level, in place of the one they had there
    Grant {
        #[arg(ignore_case = true, value_parser = level_parser())]
        level: Level,
        #[command(flatten)]
        who: PrincipalFlags,
        #[command(flatten)]
        on: ScopeFlags,
    },
    /// Take an entry away
    Revoke {
        /// Only if it has this level
        #[arg(ignore_case = true, value_parser = level_parser())]
        level: Option<Level>,
        #[command(flatten)]
        who: PrincipalFlags,
        #[command(flatten)]
        on: ScopeFlags,
    },
    /// List the entries on a virtual cluster or a task; by default, on all that you are an admin of but tasks
    List(ScopeFlags),
    /// Say which level a user has and which entry gives it; exits with 1 if it is not enough
    Check {
        /// The level that is enough [default: any that allows something]
        #[arg(ignore_case = true, value_parser = level_parser())]
        level: Option<Level>,
        /// Whom to ask about [default: you]
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        on: ScopeFlags,
    },
}

fn level_parser() -> impl TypedValueParser<Value = Level> {
    let levels = [Level::User, Level::Collaborator, Level::Admin];
    let level = move |word: String| levels.into_iter().find(|level| word.eq_ignore_ascii_case(level.as_str()));
    PossibleValuesParser::new(levels.map(Level::as_str)).map(move |word| level(word).unwrap_or_default())
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct PrincipalFlags {
    /// A user's name
    #[arg(long)]
    user: Option<String>,
    /// A group's name
    #[arg(long)]
    group: Option<String>,
}

impl From<PrincipalFlags> for Option<Principal> {
    fn from(PrincipalFlags { user, group }: PrincipalFlags) -> Self {
        Some(Principal { user: user.unwrap_or_default(), group: group.unwrap_or_default() })
    }
}

// An empty value, as from an unset variable, must not come to mean the whole cluster.
#[derive(clap::Args)]
#[group(multiple = false)]
pub struct ScopeFlags {
    /// On this virtual cluster [default: on the whole cluster]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    vc: Option<String>,
    /// On this task
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    task: Option<String>,
}

impl From<ScopeFlags> for Option<Scope> {
    fn from(ScopeFlags { vc, task }: ScopeFlags) -> Self {
        let cluster = vc.is_none() && task.is_none();
        Some(Scope { cluster, virtual_cluster: vc.unwrap_or_default(), task_id: task.unwrap_or_default() })
    }
}

fn describe_ace_change(verb: &str, ace: &Option<Ace>) -> String {
    sanitize_for_terminal(&format!("{verb} {}.", ace.as_ref().map(Ace::describe).unwrap_or_default()))
}

impl ExecutableSubcommand for AclCommand {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
        let mut acl = client.acl();
        match self {
            Self::Grant { level, who, on } => {
                let remark = match (&on.vc, &on.task) {
                    (None, None) => Some("That reaches every virtual cluster. For one only, revoke it and add --vc."),
                    (_, Some(_)) if level == Level::User => {
                        Some("On a task the level user allows nothing; a collaborator can read it.")
                    }
                    _ => None,
                };
                let ace = Ace { principal: who.into(), scope: on.into(), level: level.into(), ..Ace::default() };
                let reply = client.check_reply(acl.set_ace(SetAceRequest { ace: Some(ace) }).await)?;
                remark.iter().for_each(print::stderr_line);
                common.print_reply(&reply, |reply| describe_ace_change("Granted", &reply.ace))
            }
            Self::Revoke { level, who, on } => {
                let request = DeleteAceRequest {
                    principal: who.into(),
                    scope: on.into(),
                    level: level.unwrap_or_default().into(),
                };
                let reply = client.check_reply(acl.delete_ace(request).await)?;
                super::users_and_groups::warn_about_running_jobs(&reply.running_jobs);
                common.print_reply(&reply, |reply| describe_ace_change("Revoked", &reply.ace))
            }
            Self::List(on) => {
                let named = Option::<Scope>::from(on).filter(|scope| !scope.cluster);
                let all = all_pages!(client, acl.list_aces(ListAcesRequest { scope: named }), aces);
                let row = |ace: &Ace| {
                    [
                        ace.describe_scope(),
                        ace.describe_principal(),
                        ace.level().as_str().into(),
                        ace.updated_by.clone(),
                        format_local_time(ace.update_time, FULL_TIME_FORMAT),
                    ]
                };
                common.print_reply(&all, |all| {
                    format_table(["ON", "FOR", "LEVEL", "UPDATED BY", "UPDATED"], all.aces.iter().map(row))
                })
            }
            Self::Check { level, user, on } => {
                let (user, level) = (user.unwrap_or_default(), level.unwrap_or_default().into());
                let reply =
                    client.check_reply(acl.check_access(CheckAccessRequest { user, scope: on.into(), level }).await)?;
                let verdict = if reply.allowed { "Allowed" } else { "Not allowed" };
                common.print_reply(&reply, |reply| sanitize_for_terminal(&format!("{verdict}. {}", reply.message)))?;
                Ok(if reply.allowed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
            }
        }
    }
}

#[derive(clap::Args)]
pub struct AuditArgs {
    /// Only this virtual cluster's records
    #[arg(long)]
    vc: Option<String>,
    /// Only this user's calls
    #[arg(long)]
    user: Option<String>,
    /// The most records to show
    #[arg(short = 'n', long, value_name = "N", default_value = "100", value_parser = clap::value_parser!(i32).range(1..))]
    limit: i32,
    #[command(flatten)]
    pub common: GlobalFlags,
}

impl AuditArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let ([vc, user], mut acl) = ([&self.vc, &self.user].map(|name| name.clone().unwrap_or_default()), client.acl());
        let all = all_pages!(
            client,
            acl.list_audit_records(ListAuditRecordsRequest { virtual_cluster: vc, user: user }),
            records,
            self.limit
        );
        let row = |record: &AuditRecord| {
            let AuditRecord { user, action, target, virtual_cluster, outcome, message, .. } = record.clone();
            let outcome = if message.is_empty() { outcome } else { format!("{outcome}: {message}") };
            [format_local_time(record.time, FULL_TIME_FORMAT), user, action, virtual_cluster, target, outcome]
        };
        let shown = self.common.print_reply(&all, |all| {
            format_table(["TIME", "USER", "ACTION", "VC", "TARGET", "OUTCOME"], all.records.iter().map(row))
        });
        if !all.next_page_token.is_empty() && !self.common.is_json() {
            print::stderr_line("There are more; raise --limit, or filter by --vc or --user.");
        }
        shown
    }
}
