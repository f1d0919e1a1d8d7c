//! Implements `yard dashboard`, which opens the dashboard with a link that signs the browser in.

use std::{io::IsTerminal, process::ExitCode};

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result,
        client::address_to_url,
        output::{browser::open_in_browser, print},
    },
    proto::CreateSignInLinkRequest,
};

/// The arguments of `yard dashboard`.
#[derive(clap::Args)]
pub struct DashboardArgs {
    /// Print the link instead of opening it
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl DashboardArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let link = client.check_reply(client.identity().create_sign_in_link(CreateSignInLinkRequest {}).await)?;
        // A browser sends no fragment to the server, so the secret stays out of the logs of proxies.
        let url = format!("{}/sign-in/link#{}", address_to_url(client.address()).trim_end_matches('/'), link.secret);
        if !self.print && !self.global_flags.is_json() && open_in_browser(&url) {
            print::stderr_line("Opened the dashboard in your browser.");
            return Ok(ExitCode::SUCCESS);
        }

        let code = self.global_flags.print_reply(&link, |_| url.clone())?;
        if std::io::stdout().is_terminal() {
            let until = print::format_local_time(link.expire_time, "%H:%M:%S");
            print::stderr_line(format_args!("The link works once, until {until}."));
        }
        Ok(code)
    }
}
