//! `yard exec --detach` and `yard commands`.

use std::{io::Write, process::ExitCode};

use super::exec::ReplicaArgs;
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result, all_pages,
        output::{
            print,
            print::{FULL_TIME_FORMAT, display_or_blank, format_local_time, format_table},
        },
    },
    domain::excerpt,
    proto::*,
};

pub async fn add_detached_command(
    client: &ApiClient,
    which: &ReplicaArgs,
    command: Vec<String>,
    request_id: Option<String>,
) -> Result<ExitCode> {
    let (id, replica, request_id) = (which.id.clone(), which.replica.clone(), request_id.unwrap_or_default());
    let reply =
        client.check_reply(client.jobs().add_command(AddCommandRequest { id, command, replica, request_id }).await)?;
    which.common.print_reply(&reply, |reply| display_or_blank(reply.command.as_ref().map(|command| command.number)))
}

#[derive(clap::Args)]
pub struct ListCommandsArgs {
    /// The job's id, or its first four or more characters
    id: String,
    /// Print the output of the command with this number
    number: Option<i32>,
    #[command(flatten)]
    pub common: GlobalFlags,
}

fn command_row(command: &JobCommand) -> [String; 7] {
    let state = command.state().as_str_name().trim_start_matches("COMMAND_STATE_").to_owned();
    let line = excerpt(&shlex::try_join(command.command.iter().map(String::as_str)).unwrap_or_default(), 60);
    let (added, exit) = (format_local_time(command.create_time, FULL_TIME_FORMAT), display_or_blank(command.exit_code));
    [command.number.to_string(), command.user.clone(), added, state, exit, line, command.message.clone()]
}

impl ListCommandsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut jobs = client.jobs();
        let mut all = all_pages!(client, jobs.list_commands(ListCommandsRequest { id: self.id.clone() }), commands);
        all.commands.retain(|command| self.number.is_none_or(|number| number == command.number));
        match (self.number, all.commands.first()) {
            (Some(number), None) => Err(CliError::Message(format!(
                "job {0} has no command {number}; `yard commands {0}` lists them",
                self.id
            ))),
            (Some(_), Some(command)) if !self.common.is_json() => {
                if command.output_size > command.output.len() as i64 {
                    print::stderr_line(format_args!(
                        "It wrote {} bytes, of which these are the last:",
                        command.output_size
                    ));
                }
                std::io::stdout().write_all(&command.output)?;
                Ok(ExitCode::SUCCESS)
            }
            _ => {
                let header = ["NUMBER", "USER", "ADDED", "STATE", "EXIT", "COMMAND", "MESSAGE"];
                self.common.print_reply(&all, |all| format_table(header, all.commands.iter().map(command_row)))
            }
        }
    }
}
