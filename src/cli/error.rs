//! Defines the client's error type, and turns an error into a message with advice and an exit code.

use std::{error::Error, io, process::ExitCode};

use tonic::{Code, Status};

use super::{client::is_connect_error, output::print};

/// The exit code after Ctrl-C, which is what a shell reports for a program that SIGINT ended.
pub const INTERRUPTED_EXIT_CODE: u8 = 130;
/// The exit code when stdout was closed, which is what a shell reports for a program that SIGPIPE ended.
const BROKEN_PIPE_EXIT_CODE: u8 = 141;

/// The reason why a client command failed.
#[derive(Debug, thiserror::Error)]
pub enum CliError {
    /// A failure that the client found by itself, as a message for the user.
    #[error("{0}")]
    Message(String),
    /// A failed call, with the address of the server that was called.
    #[error("{}", describe_rpc_error(.0, .1))]
    Rpc(Box<Status>, String),
    /// An I/O error, usually from writing to stdout.
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}

impl CliError {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Rpc(status, _) if status.code() == Code::NotFound)
    }
}

/// Part of the message for a connection that was made and then broke, so that the call's outcome is unknown.
const BROKEN_CALL_WARNING: &str =
    "If the connection broke during the call, the call may have taken effect in whole or in part. ";

/// Describes a failed call. Authentication and connection failures get advice on what to do.
fn describe_rpc_error(status: &Status, address: &str) -> String {
    match status.code() {
        // The server's message mentions the authorization header only if the client had no token to send.
        Code::Unauthenticated if status.message().contains("header") => {
            let hint =
                "Use `yard login`, or set YARD_TOKEN; the admin's token is admin.token in the server's data folder";
            format!("{address} refused the login: {}. {hint}", status.message())
        }
        Code::Unauthenticated => {
            format!(
                "{address} refused the login: {}. Use `yard login`, or check YARD_TOKEN if it is set",
                status.message()
            )
        }
        // A status that has a source error comes from the client's own transport, and not from the server.
        _ if status.source().is_some() => {
            let cause = std::iter::successors(status.source(), |&cause| cause.source()).last();
            let cause = cause.map(ToString::to_string).unwrap_or_default();
            let hint = if address.starts_with("https://") {
                tls_hint(&cause)
            } else if is_connect_error(status) {
                "Start one with `yard serve`, or name another with `yard login ADDRESS` or YARD_ADDRESS"
            } else {
                "If the server uses TLS, write https:// before the address"
            };
            let warning = if is_connect_error(status) { "" } else { BROKEN_CALL_WARNING };
            format!("cannot reach a server at {address}: {cause}. {warning}{hint}")
        }
        _ => status.message().to_owned(),
    }
}

/// Chooses advice for a failed TLS connection by looking for words in `cause`, because the errors of rustls arrive only
/// as text.
fn tls_hint(cause: &str) -> &'static str {
    let mentions = |words| cause.to_lowercase().contains(words);
    if mentions("invalid peer certificate") {
        if mentions("expired") {
            "The server's admin must renew its certificate"
        } else if mentions("causedasendentity") {
            "The server needs a certificate that an authority has signed, not the authority's own"
        } else {
            "Use a host name that the server's certificate has, and set YARD_CA_FILE for a private authority"
        }
    } else if mentions("alert") {
        "The server wants a valid client certificate from its authority, in YARD_CERT_FILE and YARD_KEY_FILE"
    } else {
        "If the server has no TLS, write http://; otherwise it may want a valid certificate in YARD_CERT_FILE"
    }
}

/// Prints an error on stderr and returns the exit code for it. A broken pipe prints nothing.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_connection_is_reported_as_a_call_that_may_have_taken_effect() {
        let status = Status::from_error(Box::new(io::Error::from(io::ErrorKind::BrokenPipe)));
        for address in ["localhost:7070", "https://localhost:7070"] {
            let message = describe_rpc_error(&status, address);
            assert!(message.contains("may have taken effect"), "{message}");
        }
    }
}
