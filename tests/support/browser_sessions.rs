//! This module signs in with a link, and calls in a browser's session, as the dashboard's page does.

use marshalyard::proto::{FinishSignInRequest, WhoAmIRequest, identity_service_client, sign_in_service_client};
use serde_json::json;
use tonic::{Code, Request, Status};

use super::{Client, Server};

pub const PAGE_KEY: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

pub async fn create_link(client: &Client) -> String {
    client.call("CreateSignInLink", json!({})).await["secret"].as_str().unwrap().to_owned()
}

/// Uses a link as a page of `origin` would, and returns the `Set-Cookie` header.
pub async fn redeem_link(server: &Server, link_secret: &str, origin: &str) -> Result<String, Status> {
    let url = format!("http://{}", server.address);
    let message =
        FinishSignInRequest { link_secret: link_secret.into(), page_key: PAGE_KEY.into(), ..Default::default() };
    let mut request = Request::new(message);
    request.metadata_mut().insert("origin", origin.parse().unwrap());
    let reply =
        sign_in_service_client::SignInServiceClient::connect(url).await.unwrap().finish_sign_in(request).await?;

    assert_eq!(reply.get_ref().secret, "");
    Ok(reply.metadata().get("set-cookie").unwrap().to_str().unwrap().to_owned())
}

/// Returns the user whom the server takes a request with these headers for.
pub async fn user_with_headers(server: &Server, headers: &[(&'static str, &str)]) -> Result<String, Code> {
    let mut request = Request::new(WhoAmIRequest {});
    for (name, value) in headers {
        request.metadata_mut().append(*name, value.parse().unwrap());
    }
    let url = format!("http://{}", server.address);
    let reply = identity_service_client::IdentityServiceClient::connect(url).await.unwrap().who_am_i(request).await;
    reply.map(|reply| reply.into_inner().user.unwrap().name).map_err(|status| status.code())
}
