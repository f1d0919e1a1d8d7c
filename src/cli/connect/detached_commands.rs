//! Implements `yard exec --detach`, which has the server run a command in a job, and `yard commands`, which shows the
//! results.

use std::{io::Write, process::ExitCode};

use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result, all_pages,
        input::replica_args::ReplicaArgs,
        output::{
            print,
            print::{FULL_TIME_FORMAT, display_or_blank, format_local_time, format_table},
        },
    },
    domain::excerpt,
    proto::*,
};

/// Asks the server to run `command` in the background in a replica (one pod or process) of a job, and prints the number
/// that the server gives the command.
pub async fn add_detached_command(
    client: &ApiClient,
    target: &ReplicaArgs,
    command: Vec<String>,
    request_id: Option<String>,
) -> Result<ExitCode> {
    let request = AddCommandRequest {
        id: target.id.clone(),
        command,
        replica: target.replica.clone(),
        request_id: request_id.unwrap_or_default(),
    };
    let reply = client.check_reply(client.jobs().add_command(request).await)?;
    target
        .global_flags
        .print_reply(&reply, |reply| display_or_blank(reply.command.as_ref().map(|command| command.number)))
}

/// The arguments of `yard commands`.
#[derive(clap::Args)]
pub struct ListCommandsArgs {
    /// The job's name, its id, or the id's first four or more characters
    id: String,
    /// The number of a command, to print its output instead of the list
    number: Option<i32>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

fn command_row(command: &JobCommand) -> [String; 7] {
    let state = command.state().as_str_name().trim_start_matches("COMMAND_STATE_").to_owned();
    let command_line = excerpt(&shlex::try_join(command.command.iter().map(String::as_str)).unwrap_or_default(), 60);
    let added = format_local_time(command.create_time, FULL_TIME_FORMAT);
    let exit_code = display_or_blank(command.exit_code);
    [command.number.to_string(), command.user.clone(), added, state, exit_code, command_line, command.message.clone()]
}

impl ListCommandsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut jobs = client.jobs();
        let mut reply = all_pages!(client, jobs.list_commands(ListCommandsRequest { id: self.id.clone() }), commands);
        reply.commands.retain(|command| self.number.is_none_or(|number| number == command.number));

        match (self.number, reply.commands.first()) {
            (Some(number), None) => Err(CliError::Message(format!(
                "job {0} has no command {number}; `yard commands {0}` lists its commands",
                self.id
            ))),
            (Some(_), Some(command)) if !self.global_flags.is_json() => {
                if command.output_size > command.output.len() as i64 {
                    print::stderr_line(format_args!(
                        "The command wrote {} bytes, of which these are the last:",
                        command.output_size
                    ));
                }
                std::io::stdout().write_all(&command.output)?;
                Ok(ExitCode::SUCCESS)
            }
            _ => {
                let header = ["NUMBER", "USER", "ADDED", "STATE", "EXIT", "COMMAND", "MESSAGE"];
                self.global_flags
                    .print_reply(&reply, |reply| format_table(header, reply.commands.iter().map(command_row)))
            }
        }
    }
}
