//! Signs in at the server's OpenID Connect provider, for `yard login`.
//!
//! The server does all the talking to the provider, and renews the session afterwards. This module only shows the
//! provider's page, and waits for the outcome.

use std::{convert::Infallible, net::Ipv4Addr, time::Duration};

use http::{Request, Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use reqwest::Url;
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use tonic::Code;

use crate::{
    cli::{
        ApiClient, CliError, Result,
        client::is_retryable,
        output::{browser::open_in_browser, print, print::sanitize_for_terminal},
    },
    proto::{
        FinishSignInRequest, FinishSignInResponse, ListSignInProvidersRequest, SignInProvider, StartSignInRequest,
    },
};

/// The authorization code in a redirect, or the reason for which the provider refused.
type RedirectOutcome = std::result::Result<String, String>;

/// How long a person has to sign in.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the provider called `name`, or the server's first provider. Returns `None` if the server has no provider.
pub async fn find_provider(client: &ApiClient, name: Option<&str>) -> Result<Option<SignInProvider>> {
    let providers = match client.sign_in().list_sign_in_providers(ListSignInProvidersRequest {}).await {
        // A proxy that demands credentials gives these codes.
        Err(status) if matches!(status.code(), Code::Unauthenticated | Code::Unimplemented) => Vec::new(),
        reply => client.check_reply(reply)?.providers,
    };
    let found = providers.iter().find(|provider| name.is_none_or(|name| provider.name == name));
    if found.is_none() && !providers.is_empty() {
        let names = Vec::from_iter(providers.iter().map(|provider| provider.name.as_str())).join(", ");
        return Err(CliError::Message(sanitize_for_terminal(&format!("--provider: name one of {names}"))));
    }
    Ok(found.cloned())
}

/// Signs in with the device flow, or else with a browser on this machine. Returns the session's token.
pub async fn sign_in(client: &ApiClient, provider: &SignInProvider, uses_device_flow: bool) -> Result<String> {
    let flow = async {
        if uses_device_flow {
            run_device_flow(client, provider).await
        } else {
            run_browser_flow(client, provider).await
        }
    };
    let timed_out = |_| CliError::Message("nobody signed in within 15 minutes; run `yard login` again".into());
    let reply = timeout(SIGN_IN_TIMEOUT, flow).await.map_err(timed_out)??;
    reply.notices.iter().for_each(|notice| print::stderr_line(sanitize_for_terminal(notice)));
    Ok(reply.secret)
}

async fn run_device_flow(client: &ApiClient, provider: &SignInProvider) -> Result<FinishSignInResponse> {
    let request = StartSignInRequest { provider: provider.name.clone(), redirect_uri: String::new() };
    let started = client.check_reply(client.sign_in().start_sign_in(request).await)?;
    print::stderr_line(sanitize_for_terminal(&format!(
        "To sign in, open this page on any device, and enter or confirm the code {}: {}",
        started.user_code, started.url
    )));

    let request = FinishSignInRequest { flow: started.flow, ..FinishSignInRequest::default() };
    let to_duration =
        |interval: Option<prost_types::Duration>| Duration::try_from(interval.unwrap_or_default()).unwrap_or_default();
    let mut interval = to_duration(started.poll_interval).max(MIN_POLL_INTERVAL);
    loop {
        tokio::time::sleep(interval).await;
        let reply = match client.sign_in().finish_sign_in(request.clone()).await {
            Err(status) if is_retryable(&status) => continue,
            reply => client.check_reply(reply)?,
        };
        if reply.token.is_some() {
            return Ok(reply);
        }
        // Once the provider has asked for a longer interval, that interval stays.
        interval = interval.max(to_duration(reply.poll_interval));
    }
}

async fn run_browser_flow(client: &ApiClient, provider: &SignInProvider) -> Result<FinishSignInResponse> {
    let mut redirect_uri: Url = provider
        .loopback_redirect_uri
        .parse()
        .map_err(|error| CliError::Message(format!("the server's loopback_redirect_uri cannot be read: {error}")))?;
    let port = redirect_uri.port_or_known_default().unwrap_or_default();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(|error| {
        CliError::Message(format!("cannot listen on port {port} for the browser: {error}; try `yard login --device`"))
    })?;
    let _ = redirect_uri.set_port(Some(listener.local_addr()?.port()));

    let request = StartSignInRequest { provider: provider.name.clone(), redirect_uri: redirect_uri.to_string() };
    let started = client.check_reply(client.sign_in().start_sign_in(request).await)?;
    print::stderr_line(sanitize_for_terminal(&format!("To sign in, use this page: {}", started.url)));
    // A text browser would block this thread, on which the redirect must be answered.
    let url = started.url.clone();
    std::thread::spawn(move || open_in_browser(&url));

    let code = await_authorization_code(listener, started.state).await?;
    let request = FinishSignInRequest { flow: started.flow, code, ..FinishSignInRequest::default() };
    client.check_reply(client.sign_in().finish_sign_in(request).await)
}

/// Reads the authorization code, or the provider's refusal, from the query of a redirect. Returns `None` if the request
/// does not belong to the sign-in that has `state`.
fn read_redirect(query: &str, state: &str) -> Option<RedirectOutcome> {
    let url: Url = format!("http://localhost/?{query}").parse().ok()?;
    let parameter = |name| url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned());
    let refusal = || parameter("error_description").or(parameter("error")).unwrap_or_default();
    (parameter("state")? == state).then(|| parameter("code").ok_or_else(refusal))
}

/// Answers requests until the browser comes back from the provider, and returns the authorization code.
async fn await_authorization_code(listener: TcpListener, state: String) -> Result<String> {
    let (outcome_sender, mut outcomes) = mpsc::unbounded_channel::<RedirectOutcome>();
    loop {
        let (socket, _) = tokio::select! {
            accepted = listener.accept() => accepted?,
            Some(outcome) = outcomes.recv() => {
                let refused = |why| sanitize_for_terminal(&format!("the identity provider refused: {why}"));
                return outcome.map_err(|why| CliError::Message(refused(why)));
            }
        };

        let outcome_sender = outcome_sender.clone();
        let state = state.clone();
        let answer = move |request: Request<_>| {
            let outcome = read_redirect(request.uri().query().unwrap_or_default(), &state);
            let (status, text) = match outcome {
                Some(_) => {
                    (StatusCode::OK, "`yard login` now shows whether you are signed in. You can close this page.\n")
                }
                None => (StatusCode::NOT_FOUND, "This request is not part of the running `yard login`.\n"),
            };
            outcome.into_iter().for_each(|outcome| drop(outcome_sender.send(outcome)));
            let mut response = Response::new(text.to_owned());
            *response.status_mut() = status;
            std::future::ready(Ok::<_, Infallible>(response))
        };
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service_fn(answer)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_with_the_right_state_counts() {
        for (query, expected) in [
            ("code=a%2Fb&state=right", Some(Ok("a/b"))),
            ("error=access_denied&error_description=not+assigned&state=right", Some(Err("not assigned"))),
            ("code=a&state=wrong", None),
            ("code=a", None),
        ] {
            let expected = expected.map(|outcome| outcome.map(String::from).map_err(String::from));
            assert_eq!(read_redirect(query, "right"), expected);
        }
    }
}
