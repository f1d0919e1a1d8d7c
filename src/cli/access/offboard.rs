//! Implements `yard user offboard`, which shows what a leaving user has, and then ends it or hands it over.

use std::process::ExitCode;

use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        input::confirmation,
        output::{print, print::sanitize_for_terminal},
    },
    proto::{OffboardUserRequest, OffboardUserResponse, UserObjects},
};

/// The arguments of `yard user offboard`.
#[derive(clap::Args)]
pub struct OffboardArgs {
    /// The user's name
    name: String,
    /// Make this user an admin of each unfinished task. Running jobs go on until their attempts end, and waiting tasks
    /// are killed [default: kill all the tasks]
    #[arg(long, value_name = "USER", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    hand_over_to: Option<String>,
    /// Show what the user has, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before making the change
    #[arg(short, long)]
    yes: bool,
}

impl OffboardArgs {
    pub async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let successor = self.hand_over_to.clone().unwrap_or_default();
        let offboard = async |validate_only| {
            let request = OffboardUserRequest { name: self.name.clone(), successor: successor.clone(), validate_only };
            client.check_reply(client.identity().offboard_user(request).await)
        };
        if self.dry_run {
            let reply = offboard(true).await?;
            return global_flags.print_reply(&reply, |reply| self.format_plan(reply) + "\nNothing was changed.");
        }
        if self.yes {
            let reply = offboard(false).await?;
            return global_flags
                .print_reply(&reply, |reply| format!("{}\n{}", self.format_plan(reply), self.summary()));
        }

        print::stderr_line(self.format_plan(&offboard(true).await?));
        if !confirmation::can_ask() || !confirmation::ask(&format!("Off-board {}?", self.name))? {
            return Err(CliError::Message("nothing was changed; add --yes to go ahead without being asked".into()));
        }
        global_flags.print_reply(&offboard(false).await?, |_| self.summary())
    }

    /// Lists what the user has, with what off-boarding does to each kind of object.
    fn format_plan(&self, reply: &OffboardUserResponse) -> String {
        let mut lines = vec![format!("Disable user {}", self.name)];
        for UserObjects { kind, count, names } in &reply.objects {
            lines.push(match (kind.as_str(), &self.hand_over_to) {
                ("running tasks", Some(successor)) => format!("Hand over running tasks to {successor} ({count})"),
                ("waiting tasks", Some(successor)) => {
                    format!("Kill waiting tasks, which {successor} can rerun ({count})")
                }
                ("running tasks" | "waiting tasks", None) => format!("Kill {kind} ({count})"),
                ("groups", _) => format!("Leave groups ({count})"),
                _ => format!("Delete {kind} ({count})"),
            });
            lines.extend(names.iter().map(|name| format!("  {name}")));
            if let unlisted @ 1.. = *count - names.len() as i32 {
                lines.push(format!("  and {unlisted} more"));
            }
        }
        Vec::from_iter(lines.iter().map(|line| sanitize_for_terminal(line))).join("\n")
    }

    fn summary(&self) -> String {
        sanitize_for_terminal(&format!("{} is off-boarded. Their files and their ended tasks remain.", self.name))
    }
}
