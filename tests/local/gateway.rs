//! Who gets through to an endpoint, and what the endpoint sees of them.

use axum::body::Body;
use futures::{SinkExt, StreamExt, channel::mpsc};
use http::Method;
use marshalyard::proto::TaskState;
use serde_json::{Value, json};

use crate::{
    mock::{Mock, stand_in},
    site::Site,
    support::*,
};

/// A running job of `owner`'s whose endpoint `web` is a mock.
async fn serving(owner: &Client) -> String {
    let port = Mock::on(0).await.port;
    let job = json!({"script": "sleep 300", "ports": [{"name": "web", "port": port}]});
    owner.wait_for_state(&owner.submit(job).await, TaskState::Running).await.id
}

async fn site_with(gateway: Value) -> (Site, Client, Client, String) {
    let (site, admin) = Site::started_with(json!({"gateway": gateway})).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let id = serving(&ana).await;
    (site, admin, ana, id)
}

#[tokio::test]
async fn a2_an_endpoint_that_echoes_sees_none_of_our_credentials_and_shares_no_origin() {
    let (site, admin, ana, id) = site_with(json!({})).await;
    let lead = admin.add_member("lead", "ADMIN", "default").await;
    let browser = lead.open_in_browser(&site.server, &id).await;
    let program = HttpTestClient::anonymous(&site.server, &browser.origin).with_token_of(&lead);
    for visitor in [&browser, &program, &browser.with_token_of(&lead)] {
        let seen = visitor.with_header("cookie", "theirs=1; __Host-yard-pass=x").get("/a%20b%25?c=%2F").await;
        assert!(seen.starts_with("GET /a%20b%25?c=%2F ") && seen.contains(r#""cookie": "theirs=1""#), "{seen:?}");
        assert!(!seen.contains("yard") && !seen.contains("authorization"), "{seen:?}");
    }
    assert_contains(&*browser.with_header("authorization", "Basic b3du").get("/").await, "Basic b3du");
    let set = browser.get("/cookies").await.headers;
    assert_eq!(Vec::from_iter(set.get_all("set-cookie")), ["theme=dark; Path=/"]);

    let second =
        ana.call("AddEndpoint", json!({"id": id, "port": {"name": "b", "port": Mock::on(0).await.port}})).await;
    let other = ana.open_in_browser(&site.server, &serving(&ana).await).await.origin;
    assert!(browser.origin.starts_with(&format!("http://web-{id}.localhost:")));
    for elsewhere in [second["endpoint"]["url"].as_str().unwrap(), &other] {
        assert_eq!(browser.with_origin(elsewhere).get("/").await.status, 401);
        assert_eq!(program.with_origin(elsewhere).get("/").await.status, 200);
    }
}

#[tokio::test]
async fn a_link_works_once_only_at_its_origin_and_its_cookie_outlasts_a_restart() {
    let (mut site, _, ana, id) = site_with(json!({})).await;
    let link = site.server.run_yard(&["open", &id[..8]]).await.expect_success();
    let stranger = HttpTestClient::anonymous(&site.server, &link);
    let path = &link.trim()[stranger.origin.len()..];
    let elsewhere = HttpTestClient::anonymous(&site.server, &ana.create_open_link(&serving(&ana).await, "web").await);
    assert_eq!(elsewhere.get(path).await.status, 401);
    assert_eq!(stranger.request(Method::HEAD, path, Body::empty()).await.status, 405);
    let secret = path.split_once('?').unwrap().1;
    assert_eq!(stranger.with_header("cookie", &format!("yard-pass={secret}")).get("/").await.status, 401);

    let tries = futures::future::join_all((0..8).map(|_| stranger.get(path))).await;
    let cookies: Vec<_> = tries.iter().filter_map(|page| page.headers.get("set-cookie")?.to_str().ok()).collect();
    let [cookie] = cookies[..] else { panic!("{tries:?}") };
    assert!(cookie.contains("HttpOnly") && !cookie.to_lowercase().contains("domain"), "{cookie}");
    let cookie = cookie.split(';').next().unwrap();
    let dump = site.dump().await + &site.server.log();
    assert!(!dump.contains(secret) && !dump.contains(cookie.split_once('=').unwrap().1));

    site.server.crash().await;
    site.server.start().await;
    assert_eq!(stranger.with_header("cookie", cookie).get("/").await.status, 200);
    assert_contains(&stranger.get(path).await.text, "used already");
}

#[tokio::test]
async fn links_and_cookies_expire_and_follow_the_configured_domain() {
    let settings = json!({"apps_domain": "*.Apps.Example.com", "https": true, "link_lifetime": "1ms"});
    let (site, _, ana, id) = site_with(settings).await;
    let link = ana.create_open_link(&id, "").await;
    let path = link.strip_prefix(&format!("https://web-{id}.apps.example.com")).unwrap();
    ana.get(&id).await;
    assert_eq!(HttpTestClient::anonymous(&site.server, &link).get(path).await.status, 401);
    let at_localhost =
        HttpTestClient::anonymous(&site.server, &format!("http://web-{id}.localhost")).with_token_of(&ana);
    assert_contains(&at_localhost.get("/").await.text, "this host has no pages");

    let (site, _, ana, id) = site_with(json!({"https": true, "public_port": 8443, "cookie_lifetime": "1s"})).await;
    let link = ana.create_open_link(&id, "").await;
    let stranger = HttpTestClient::anonymous(&site.server, &link);
    let cookie = stranger.get(&link[stranger.origin.len()..]).await.headers["set-cookie"].to_str().unwrap().to_owned();
    assert!(stranger.origin.ends_with(":8443") && cookie.starts_with("__Host-") && cookie.ends_with("Secure"));
    let browser = stranger.with_header("cookie", cookie.split(';').next().unwrap());
    wait_until("the cookie to expire", async || browser.get("/").await.status == 401).await;
}

#[tokio::test]
async fn a_page_of_another_origin_can_only_link_to_an_endpoint() {
    let (site, _, ana, id) = site_with(json!({})).await;
    let browser = ana.open_in_browser(&site.server, &id).await;
    let (own, sibling) = (browser.origin.as_str(), browser.origin.replace("web-", "evil-"));
    let (other_port, page) = (format!("{own}0"), format!("{sibling}/a"));
    let cases: [(_, &[_], u16); 12] = [
        (Method::POST, &[("origin", own)], 200),
        (Method::POST, &[("origin", "null"), ("sec-fetch-site", "same-origin")], 200),
        (Method::GET, &[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")], 200),
        (Method::GET, &[("referer", &page), ("upgrade-insecure-requests", "1")], 200),
        (Method::POST, &[("origin", &sibling)], 403),
        (Method::GET, &[("origin", &other_port)], 403),
        (Method::POST, &[("origin", "null")], 403),
        (Method::POST, &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "document")], 403),
        (Method::GET, &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "script")], 403),
        (Method::GET, &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "iframe")], 403),
        (Method::GET, &[("referer", &page), ("accept", "text/html")], 403),
        (Method::POST, &[("origin", &sibling), ("authorization", "Bearer guess")], 403),
    ];
    for (method, headers, status) in cases {
        let visitor = headers.iter().fold(browser.clone(), |visitor, (name, value)| visitor.with_header(name, value));
        assert_eq!(visitor.request(method, "/", Body::empty()).await.status, status, "{headers:?}");
    }
    assert_eq!(browser.with_header("origin", &sibling).open_websocket("/socket").await.err(), Some(403));
    assert!(browser.with_header("origin", own).open_websocket("/socket").await.is_ok());
    assert_eq!(browser.get("/").await.headers["content-security-policy"], "frame-ancestors 'self'");
}

#[tokio::test]
async fn only_those_who_may_manage_a_task_reach_it_and_what_is_open_ends_with_their_right() {
    let (site, admin, ana, id) = site_with(json!({})).await;
    let (bo, eve) = (admin.add_member("bo", "ADMIN", &id).await, admin.add_member("eve", "USER", "default").await);
    let browser = bo.open_in_browser(&site.server, &id).await;
    let stranger = HttpTestClient::anonymous(&site.server, &browser.origin);
    assert_eq!((stranger.get("/").await.status, stranger.open_websocket("/socket").await.err()), (401, Some(401)));
    assert_eq!(stranger.with_token_of(&eve).get("/").await.status, 404);

    let mut socket = browser.open_websocket("/socket").await.unwrap();
    socket.send("hello".into()).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), "hello".into());
    let drip = Body::new(browser.send(Method::GET, "/drip", Body::empty()).await.into_body());
    admin.grant("bo", "COLLABORATOR", &id).await;
    assert!(with_timeout("the socket to end", socket.next()).await.is_none_or(|message| message.is_err()));
    assert!(with_timeout("the body to break", axum::body::to_bytes(drip, usize::MAX)).await.is_err());
    assert_eq!(browser.get("/").await.status, 403);

    let browser = ana.open_in_browser(&site.server, &id).await;
    let token = ana.call("WhoAmI", json!({})).await["token"]["id"].clone();
    ana.call("RevokeToken", json!({"id": token})).await;
    assert_contains(&browser.get("/").await.text, "revoked");
}

#[tokio::test]
async fn bodies_stream_both_ways_before_either_has_ended() {
    let (site, _, ana, id) = site_with(json!({})).await;
    let (send, chunks) = mpsc::unbounded::<std::io::Result<&str>>();
    let answer =
        ana.open_in_browser(&site.server, &id).await.send(Method::PUT, "/echo", Body::from_stream(chunks)).await;
    let mut back = Body::new(answer.into_body()).into_data_stream();
    for word in ["one", "two"] {
        send.unbounded_send(Ok(word)).unwrap();
        assert_eq!(with_timeout("an echo", back.next()).await.unwrap().unwrap(), word);
    }
    drop(send);
    assert!(with_timeout("the end", back.next()).await.is_none());
}

#[tokio::test]
async fn an_endpoint_says_why_it_leads_nowhere() {
    let (site, _, ana, id) = site_with(json!({})).await;
    let closed = site.closed_port().to_string();
    for _ in 0..2 {
        assert_contains(
            site.server.run_yard(&["endpoint", "add", &id, "api", &closed]).await.expect_success(),
            "RUNNING",
        );
    }
    assert_contains(
        site.server.run_yard(&["endpoint", "add", &id, "api", "1"]).await.expect_failure(),
        "with other settings",
    );
    assert_contains(site.server.run_yard(&["endpoint", "add", &id, "My API", "1"]).await.expect_failure(), "port.name");
    assert_contains(site.server.run_yard(&["open", &id]).await.expect_failure(), "name one of web, api");
    assert_contains(
        site.server.run_yard(&["forward", &id]).await.expect_failure(),
        "has several endpoints; name the port",
    );
    let browser = HttpTestClient::from_link(&site.server, &ana.create_open_link(&id, "api").await).await;
    let page = browser.get("/").await;
    assert!(page.status == 502 && page.text.contains(&format!("nothing listens on its port {closed}")), "{page:?}");

    ana.pause(&id).await;
    ana.wait_for_state(&id, TaskState::Paused).await;
    assert_contains(
        ana.call_expecting_error("CreateOpenLink", json!({"taskId": id, "endpoint": "api"})).await,
        "FailedPrecondition",
    );
    let page = browser.get("/").await;
    assert!(page.status == 503 && page.text.contains("is PAUSED"), "{page:?}");
    assert_contains(site.server.run_yard(&["endpoint", "list", &id]).await.expect_success(), "PENDING");
    ana.resume(&id).await;
    ana.wait_for_ready_attempt(&id, 2).await;
    let listed = &ana.call("ListEndpoints", json!({"id": id})).await["endpoints"][1];
    let expected = json!(["api", "ENDPOINT_STATE_RUNNING", "main-0", "localhost", format!("{}/", browser.origin)]);
    assert_eq!(json!(["name", "state", "replica", "node", "url"].map(|field| &listed[field])), expected);
}

#[tokio::test]
async fn a_notebook_is_ready_when_it_answers_and_only_the_gateway_knows_its_token() {
    let (site, admin) = Site::started().await;
    let id = admin.launch("Notebook", json!({"command": stand_in()})).await;
    admin.wait_for_log_text(&id, "--ip=127.0.0.1").await;
    let refusal = admin.call_expecting_error("CreateOpenLink", json!({"taskId": id})).await;
    assert!(
        refusal.starts_with("FailedPrecondition") && refusal.contains("is RUNNING; this notebook is not ready"),
        "{refusal}"
    );

    let mock = Mock::behind(&admin, &id).await;
    let seen =
        admin.open_in_browser(&site.server, &id).await.with_header("authorization", "token stale").get("/lab").await;
    let token = admin.log(&id).await.split(' ').next().unwrap().to_owned();
    assert!(token.len() == 64 && seen.contains(&format!("\"token {token}\"")) && !seen.contains("stale"), "{seen:?}");
    assert!(!admin.call("GetNotebook", json!({"id": id})).await.to_string().contains(&token));

    mock.list(Value::Null, Value::Null);
    assert_contains(admin.wait_for_task(&id, "silent", |task| !task.ready).await.message, "with 500");
    mock.list(json!([]), json!([]));
    admin.wait_for_task(&id, "ready again", |task| task.ready).await;
}

#[tokio::test]
async fn a_start_that_leads_to_no_answer_fails_with_the_reason() {
    let (site, _) = Site::started_with(json!({"tasks": {"start_deadline": "3s"}})).await;
    let silent = site
        .server
        .run_yard(&["notebook", "start", "--", "sh", "-c", "echo thinking; sleep 300"])
        .await
        .expect_failure();
    assert!(silent.contains("thinking") && silent.contains("did not answer within 3s: nothing listens"), "{silent}");
    let missing = site.server.run_yard(&["notebook", "start", "--set", "env.PATH=/nowhere"]).await.expect_failure();
    assert_contains(missing, "has no jupyter-lab; install JupyterLab");
    assert_contains(
        site.server.run_yard(&["shell", "start", "--log-dir", "/x"]).await.expect_failure(),
        "log_dir: a shell takes none",
    );
}

#[tokio::test]
async fn the_gateways_own_port_serves_endpoints_and_no_calls() {
    let (mut server, mock) = (Server::new(json!({})), Mock::on(0).await);
    let port = server.address_with_port(8080);
    server.config["gateway"]["listen"] = json!(port);
    let admin = server.start().await;
    let id = admin.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": mock.port}]})).await;
    admin.wait_for_ready_attempt(&id, 1).await;
    let link = admin.create_open_link(&id, "web").await;
    assert_contains(&link, ".localhost:8080/");
    assert_contains(
        &*HttpTestClient::anonymous(&server, &link).via_address(&port).with_token_of(&admin).get("/page").await,
        "/page",
    );
    assert_contains(Client::new(&port, admin.token()).call_expecting_error("WhoAmI", json!({})).await, "404");
}
