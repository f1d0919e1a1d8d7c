//! Why a command failed, and how that is told.

use std::{error::Error, io, process::ExitCode};

use tonic::{Code, Status};

use super::{client::is_connect_error, output::print};

/// As for a program that SIGINT or SIGPIPE ended.
pub const INTERRUPTED_EXIT_CODE: u8 = 130;
const BROKEN_PIPE_EXIT_CODE: u8 = 141;

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    #[error("{0}")]
    Message(String),
    #[error("{}", describe_rpc_error(.0, .1))]
    Rpc(Box<Status>, String),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}

impl CliError {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Rpc(status, _) if status.code() == Code::NotFound)
    }
}

fn describe_rpc_error(status: &Status, address: &str) -> String {
    match status.code() {
        // The server asks for the header only if we had no token to send.
        Code::Unauthenticated if status.message().contains("header") => {
            let hint = "Use `yard login`, or set YARD_TOKEN; the admin's is admin.token in the server's data folder";
            format!("{address} did not let us in: {}. {hint}", status.message())
        }
        Code::Unauthenticated => {
            format!("{address} did not let us in: {}. Check YARD_TOKEN, or use `yard login`", status.message())
        }
        _ if status.source().is_some() => {
            let cause = std::iter::successors(status.source(), |&cause| cause.source()).last();
            let cause = cause.map(ToString::to_string).unwrap_or_default();
            let hint = match address.starts_with("https://") {
                true => tls_hint(&cause),
                false if !is_connect_error(status) => "If it has TLS, write https://",
                false => "Start one with `yard serve`, or set YARD_ADDRESS",
            };
            format!("cannot reach a server at {address}: {cause}. {hint}")
        }
        _ => status.message().to_owned(),
    }
}

/// By the words of rustls, whose errors arrive as text.
fn tls_hint(cause: &str) -> &'static str {
    let says = |words| cause.to_lowercase().contains(words);
    match says("invalid peer certificate") {
        true if says("expired") => "Its admin must renew its certificate",
        true if says("causedasendentity") => {
            "It needs a certificate that an authority has signed, not the authority's own"
        }
        true => "Use a name that its certificate has, and YARD_CA_FILE for a private authority",
        false if says("alert") => {
            "It wants a valid certificate from its authority, in YARD_CERT_FILE and YARD_KEY_FILE"
        }
        false => "If it has no TLS, write http://; if it has, it may want a valid certificate in YARD_CERT_FILE",
    }
}

pub fn report_error(error: &(dyn Error + 'static)) -> ExitCode {
    match error.downcast_ref() {
        Some(CliError::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            ExitCode::from(BROKEN_PIPE_EXIT_CODE)
        }
        _ => {
            print::stderr_line(format_args!(
                "{} {}",
                console::style("error:").for_stderr().red().bold(),
                print::sanitize_for_terminal(&error.to_string())
            ));
            ExitCode::FAILURE
        }
    }
}
