//! Implements `yard doctor`, which asks the server to check its installation and prints the results.

use std::process::ExitCode;

use crate::{
    cli::{ApiClient, GlobalFlags, Result, output::print},
    proto::{Check, DiagnoseRequest, DiagnoseResponse, Verdict},
};

/// Prints each check with its verdict and its fix, and exits with 1 if any check found a fault.
pub async fn run_doctor(client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
    let reply = match client.cluster().diagnose(DiagnoseRequest {}).await {
        // The server is reachable, but without its database it cannot even authenticate the caller.
        Err(status) if status.message().starts_with("the database is unavailable") => {
            let fix = "Start the database, or check database_url. The server logs the error, and recovers by itself.";
            DiagnoseResponse { checks: vec![Check::fault("database", "The server cannot reach the database.", fix)] }
        }
        reply => client.check_reply(reply)?,
    };
    global_flags.print_reply(&reply, |reply| Vec::from_iter(reply.checks.iter().map(format_check)).join("\n"))?;

    let has_fault = reply.checks.iter().any(|check| check.verdict() == Verdict::Fault);
    Ok(if has_fault { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn format_check(check: &Check) -> String {
    let verdict = match check.verdict() {
        Verdict::Fine => console::style("ok   ").green(),
        Verdict::Fault => console::style("FAULT").red(),
        _ => console::style("warn ").yellow(),
    };
    let fix = if check.fix.is_empty() {
        String::new()
    } else {
        format!("\n{:17}{}", "", print::sanitize_for_terminal(&check.fix))
    };
    format!(
        "{verdict}  {:8}  {}{fix}",
        print::sanitize_for_terminal(&check.area),
        print::sanitize_for_terminal(&check.message)
    )
}
