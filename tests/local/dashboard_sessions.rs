//! Tests the sessions that sign-in links give a browser, and the headers of the dashboard's page. The tests in
//! `web/tests` cover signing in with a real identity provider and a real browser.

use serde_json::json;
use tonic::Code;

use crate::{
    site::Site,
    support::{browser_sessions::*, *},
};

#[tokio::test]
async fn a_session_needs_both_its_cookie_and_its_page_key_and_outlasts_a_restart_but_not_its_token() {
    let (mut site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let set_cookie = redeem_link(&site.server, &create_link(&ana).await, "http://yard.example").await.unwrap();
    assert_contains(&set_cookie, "HttpOnly; SameSite=Strict; Path=/");
    site.server.crash().await;
    let admin = site.server.start().await;

    let name_and_value = set_cookie.split(';').next().unwrap();
    let (name, value) = name_and_value.split_once('=').unwrap();
    let cookie = ("cookie", name_and_value);
    let authorization = format!("Session {PAGE_KEY}");
    let page_key = ("authorization", authorization.as_str());
    let cookie_from_sibling = format!("{name}=set-by-a-sibling-host");
    for (headers, is_accepted) in [
        (vec![cookie, page_key], true),
        (vec![("cookie", &cookie_from_sibling), cookie, page_key], true),
        (vec![cookie], false),
        (vec![page_key], false),
        (vec![cookie, ("authorization", &authorization.replace('0', "1"))], false),
        (vec![("authorization", &format!("Bearer {value}"))], false),
    ] {
        let expected = if is_accepted { Ok("ana".to_owned()) } else { Err(Code::Unauthenticated) };
        assert_eq!(user_with_headers(&site.server, &headers).await, expected, "{headers:?}");
    }

    assert_contains(
        site.server.run_yard(&["token", "list", "--user", "ana"]).await.stdout,
        "a session of the dashboard",
    );
    admin.call("RevokeToken", json!({"id": marshalyard::auth::token_id(ana.token())})).await;
    assert_eq!(user_with_headers(&site.server, &[cookie, page_key]).await, Err(Code::Unauthenticated));
}

#[tokio::test]
async fn a_link_works_once_is_no_token_and_gives_a_secure_cookie_over_https() {
    let (site, admin) = Site::started().await;
    let url = site.server.run_yard(&["dashboard"]).await.expect_success();
    let link = url.trim().strip_prefix(&format!("http://{}/sign-in/link#", site.server.address)).unwrap();
    assert_eq!(admin.with_token(link).try_call("WhoAmI", json!({})).await.unwrap_err().code(), Code::Unauthenticated);

    let tries =
        futures::future::join_all([(); 4].map(|()| redeem_link(&site.server, link, "https://yard.example"))).await;
    let cookies = Vec::from_iter(tries.into_iter().flatten());
    assert_eq!(cookies.len(), 1);
    assert!(cookies[0].starts_with("__Host-") && cookies[0].contains("; Secure"), "{cookies:?}");
}

#[tokio::test]
async fn every_path_gets_the_page_with_a_strict_policy_and_no_path_leads_out_of_the_assets() {
    let (site, _) = Site::started().await;
    let browser = HttpTestClient::anonymous(&site.server, "http://yard.example");

    let page = browser.get("/tasks/1234/log").await;
    assert_contains(&page.text, "<title>Marshalyard</title>");
    assert_contains(
        page.headers["content-security-policy"].to_str().unwrap(),
        "default-src 'none'; script-src 'self';",
    );
    assert_contains(&browser.get("/assets/..%2F..%2Feslint.config.js").await.text, "there is no such file");
}
