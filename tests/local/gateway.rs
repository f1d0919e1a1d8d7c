//! Tests the gateway, which is the server's HTTP proxy to tasks' endpoints (their named ports): who may reach an
//! endpoint, and what the endpoint learns about the visitor.

use axum::body::Body;
use futures::{SinkExt, StreamExt, channel::mpsc};
use http::Method;
use marshalyard::proto::TaskState;
use serde_json::{Value, json};

use crate::{
    mock_endpoint::{MockEndpoint, stand_in_command},
    site::Site,
    support::*,
};

/// Starts a job of `owner` whose endpoint `web` is served by a mock, and returns the job's id.
async fn start_web_job(owner: &Client) -> String {
    let port = MockEndpoint::listen_on(0).await.port;
    let job = json!({"script": "sleep 300", "ports": [{"name": "web", "port": port}]});
    owner.wait_for_state(&owner.submit(job).await, TaskState::Running).await.id
}

/// Starts a server with the `gateway` settings. Returns the clients of the admin and of `ana`, and the id of her web
/// job.
async fn start_with_web_job(gateway: Value) -> (Site, Client, Client, String) {
    let (site, admin) = Site::started_with(json!({"gateway": gateway})).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let id = start_web_job(&ana).await;
    (site, admin, ana, id)
}

#[tokio::test]
async fn an_endpoint_sees_no_marshalyard_credentials_and_shares_no_origin() {
    let (site, admin, ana, id) = start_with_web_job(json!({})).await;
    let lead = admin.add_member("lead", "ADMIN", "default").await;
    let browser = lead.open_in_browser(&site.server, &id).await;
    let program = HttpTestClient::anonymous(&site.server, &browser.origin).with_token_of(&lead);

    for visitor in [&browser, &program, &browser.with_token_of(&lead)] {
        let echoed = visitor.with_header("cookie", "theirs=1; __Host-yard-pass=x").get("/a%20b%25?c=%2F").await;
        assert!(echoed.starts_with("GET /a%20b%25?c=%2F ") && echoed.contains(r#""cookie": "theirs=1""#), "{echoed:?}");
        assert!(!echoed.contains("yard") && !echoed.contains("authorization"), "{echoed:?}");
    }

    // The endpoint's own credentials pass through.
    assert_contains(&*browser.with_header("authorization", "Basic b3du").get("/").await, "Basic b3du");

    // The endpoint can set neither the gateway's cookie nor a cookie for a whole domain.
    let response_headers = browser.get("/cookies").await.headers;
    assert_eq!(Vec::from_iter(response_headers.get_all("set-cookie")), ["theme=dark; Path=/"]);

    // A browser's cookie is valid at one origin only, while a token is valid at all of them.
    let second_endpoint = ana
        .call("AddEndpoint", json!({"id": id, "port": {"name": "b", "port": MockEndpoint::listen_on(0).await.port}}))
        .await;
    let other_jobs_origin = ana.open_in_browser(&site.server, &start_web_job(&ana).await).await.origin;
    assert!(browser.origin.starts_with(&format!("http://web-{id}.localhost:")));
    for origin in [second_endpoint["endpoint"]["url"].as_str().unwrap(), &other_jobs_origin] {
        assert_eq!(browser.with_origin(origin).get("/").await.status, 401);
        assert_eq!(program.with_origin(origin).get("/").await.status, 200);
    }
}

#[tokio::test]
async fn a_link_works_once_only_at_its_origin_and_its_cookie_outlasts_a_restart() {
    let (mut site, _, ana, id) = start_with_web_job(json!({})).await;
    let link = site.server.run_yard(&["open", &id[..8]]).await.expect_success();
    let anonymous = HttpTestClient::anonymous(&site.server, &link);
    let path = &link.trim()[anonymous.origin.len()..];

    // None of these wrong uses spends the link.
    let at_other_origin =
        HttpTestClient::anonymous(&site.server, &ana.create_open_link(&start_web_job(&ana).await, "web").await);
    assert_eq!(at_other_origin.get(path).await.status, 401);
    assert_eq!(anonymous.request(Method::HEAD, path, Body::empty()).await.status, 405);
    let secret = path.split_once('?').unwrap().1;
    assert_eq!(anonymous.with_header("cookie", &format!("yard-pass={secret}")).get("/").await.status, 401);

    // Of eight simultaneous uses, exactly one gets a cookie.
    let responses = futures::future::join_all((0..8).map(|_| anonymous.get(path))).await;
    let cookies: Vec<_> =
        responses.iter().filter_map(|response| response.headers.get("set-cookie")?.to_str().ok()).collect();
    let [cookie] = cookies[..] else { panic!("{responses:?}") };
    assert!(cookie.contains("HttpOnly") && !cookie.to_lowercase().contains("domain"), "{cookie}");
    let cookie = cookie.split(';').next().unwrap();

    // Neither the link's secret nor the cookie's is stored or logged.
    let dump = site.dump().await + &site.server.log();
    assert!(!dump.contains(secret) && !dump.contains(cookie.split_once('=').unwrap().1));

    site.server.crash().await;
    site.server.start().await;
    assert_eq!(anonymous.with_header("cookie", cookie).get("/").await.status, 200);
    assert_contains(&anonymous.get(path).await.text, "used already");
}

#[tokio::test]
async fn links_and_cookies_expire_and_follow_the_configured_domain() {
    let settings = json!({"apps_domain": "*.Apps.Example.com", "https": true, "link_lifetime": "1ms"});
    let (site, _, ana, id) = start_with_web_job(settings).await;
    let link = ana.create_open_link(&id, "").await;
    let path = link.strip_prefix(&format!("https://web-{id}.apps.example.com")).unwrap();

    // This call only takes time, so that the link's lifetime of one millisecond has passed.
    ana.get(&id).await;
    assert_eq!(HttpTestClient::anonymous(&site.server, &link).get(path).await.status, 401);

    let at_localhost =
        HttpTestClient::anonymous(&site.server, &format!("http://web-{id}.localhost")).with_token_of(&ana);
    // A host of another domain names no endpoint, and so gets the dashboard.
    assert_contains(&at_localhost.get("/").await.text, "<title>Marshalyard</title>");

    let (site, _, ana, id) =
        start_with_web_job(json!({"https": true, "public_port": 8443, "cookie_lifetime": "1s"})).await;
    let link = ana.create_open_link(&id, "").await;
    let anonymous = HttpTestClient::anonymous(&site.server, &link);
    let cookie =
        anonymous.get(&link[anonymous.origin.len()..]).await.headers["set-cookie"].to_str().unwrap().to_owned();
    assert!(
        anonymous.origin.ends_with(":8443")
            && cookie.starts_with("__Host-")
            && cookie.split("; ").any(|attribute| attribute == "Secure")
    );
    let browser = anonymous.with_header("cookie", cookie.split(';').next().unwrap());
    wait_until("the cookie to expire", async || browser.get("/").await.status == 401).await;
}

#[tokio::test]
async fn a_page_of_another_origin_can_only_link_to_an_endpoint() {
    let (site, _, ana, id) = start_with_web_job(json!({})).await;
    let browser = ana.open_in_browser(&site.server, &id).await;
    let own_origin = browser.origin.as_str();
    let sibling_origin = browser.origin.replace("web-", "evil-");
    let other_port = format!("{own_origin}0");
    let sibling_page = format!("{sibling_origin}/a");
    let cases: [(_, &[_], u16); 12] = [
        (Method::POST, &[("origin", own_origin)], 200),
        (Method::POST, &[("origin", "null"), ("sec-fetch-site", "same-origin")], 200),
        (Method::GET, &[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")], 200),
        (Method::GET, &[("referer", &sibling_page), ("upgrade-insecure-requests", "1")], 200),
        (Method::POST, &[("origin", &sibling_origin)], 403),
        (Method::GET, &[("origin", &other_port)], 403),
        (Method::POST, &[("origin", "null")], 403),
        (Method::POST, &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "document")], 403),
        (Method::GET, &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "script")], 403),
        (Method::GET, &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "iframe")], 403),
        (Method::GET, &[("referer", &sibling_page), ("accept", "text/html")], 403),
        (Method::POST, &[("origin", &sibling_origin), ("authorization", "Bearer guess")], 403),
    ];

    for (method, headers, status) in cases {
        let visitor = headers.iter().fold(browser.clone(), |visitor, (name, value)| visitor.with_header(name, value));
        assert_eq!(visitor.request(method, "/", Body::empty()).await.status, status, "{headers:?}");
    }

    assert_eq!(browser.with_header("origin", &sibling_origin).open_websocket("/socket").await.err(), Some(403));
    assert!(browser.with_header("origin", own_origin).open_websocket("/socket").await.is_ok());
    assert_eq!(browser.get("/").await.headers["content-security-policy"], "frame-ancestors 'self'");
}

#[tokio::test]
async fn only_users_who_may_manage_a_task_reach_it_and_open_connections_end_with_that_right() {
    let (site, admin, ana, id) = start_with_web_job(json!({})).await;
    let bo = admin.add_member("bo", "ADMIN", &id).await;
    let eve = admin.add_member("eve", "USER", "default").await;
    let browser = bo.open_in_browser(&site.server, &id).await;
    let anonymous = HttpTestClient::anonymous(&site.server, &browser.origin);
    assert_eq!((anonymous.get("/").await.status, anonymous.open_websocket("/socket").await.err()), (401, Some(401)));
    assert_eq!(anonymous.with_token_of(&eve).get("/").await.status, 404);

    // Lowering bo's level ends his open WebSocket and his unfinished response.
    let mut socket = browser.open_websocket("/socket").await.unwrap();
    socket.send("hello".into()).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), "hello".into());
    let endless_body = Body::new(browser.send(Method::GET, "/drip", Body::empty()).await.into_body());
    admin.grant("bo", "COLLABORATOR", &id).await;
    assert!(with_timeout("the socket to end", socket.next()).await.is_none_or(|message| message.is_err()));
    assert!(with_timeout("the body to break", axum::body::to_bytes(endless_body, usize::MAX)).await.is_err());
    assert_eq!(browser.get("/").await.status, 403);

    // Revoking a token ends the browser session that was opened with it.
    let browser = ana.open_in_browser(&site.server, &id).await;
    let token = ana.call("WhoAmI", json!({})).await["token"]["id"].clone();
    ana.call("RevokeToken", json!({"id": token})).await;
    assert_contains(&browser.get("/").await.text, "revoked");
}

#[tokio::test]
async fn bodies_stream_both_ways_before_either_has_ended() {
    let (site, _, ana, id) = start_with_web_job(json!({})).await;
    let (sender, chunks) = mpsc::unbounded::<std::io::Result<&str>>();
    let response =
        ana.open_in_browser(&site.server, &id).await.send(Method::PUT, "/echo", Body::from_stream(chunks)).await;
    let mut echoes = Body::new(response.into_body()).into_data_stream();

    for word in ["one", "two"] {
        sender.unbounded_send(Ok(word)).unwrap();
        assert_eq!(with_timeout("an echo", echoes.next()).await.unwrap().unwrap(), word);
    }

    drop(sender);
    assert!(with_timeout("the end", echoes.next()).await.is_none());
}

#[tokio::test]
async fn an_unreachable_endpoint_says_why() {
    let (site, _, ana, id) = start_with_web_job(json!({})).await;
    let closed_port = site.closed_port().to_string();

    // Adding the same endpoint twice is harmless.
    for _ in 0..2 {
        let output = site.server.run_yard(&["endpoint", "add", &id, "api", &closed_port]).await.expect_success();
        assert_contains(output, "RUNNING");
    }
    let error = site.server.run_yard(&["endpoint", "add", &id, "api", "1"]).await.expect_failure();
    assert_contains(error, "with other settings");
    assert_contains(site.server.run_yard(&["endpoint", "add", &id, "My API", "1"]).await.expect_failure(), "port.name");

    assert_contains(site.server.run_yard(&["open", &id]).await.expect_failure(), "name one of web, api");
    let error = site.server.run_yard(&["forward", &id]).await.expect_failure();
    assert_contains(error, "has several endpoints; name the port");

    let browser = HttpTestClient::from_link(&site.server, &ana.create_open_link(&id, "api").await).await;
    let page = browser.get("/").await;
    assert!(
        page.status == 502 && page.text.contains(&format!("nothing listens on its port {closed_port}")),
        "{page:?}"
    );

    ana.pause(&id).await;
    ana.wait_for_state(&id, TaskState::Paused).await;
    let refusal = ana.call_expecting_error("CreateOpenLink", json!({"taskId": id, "endpoint": "api"})).await;
    assert_contains(refusal, "FailedPrecondition");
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
    let id = admin.launch("Notebook", json!({"command": stand_in_command()})).await;
    admin.wait_for_log_text(&id, "--ip=127.0.0.1").await;
    let refusal = admin.call_expecting_error("CreateOpenLink", json!({"taskId": id})).await;
    assert!(
        refusal.starts_with("FailedPrecondition") && refusal.contains("is RUNNING; this notebook is not ready"),
        "{refusal}"
    );

    let mock = MockEndpoint::for_task(&admin, &id).await;
    let echoed =
        admin.open_in_browser(&site.server, &id).await.with_header("authorization", "token stale").get("/lab").await;
    let token = admin.log(&id).await.split(' ').next().unwrap().to_owned();
    assert!(
        token.len() == 64 && echoed.contains(&format!("\"token {token}\"")) && !echoed.contains("stale"),
        "{echoed:?}"
    );
    assert!(!admin.call("GetNotebook", json!({"id": id})).await.to_string().contains(&token));

    // The notebook is not ready for as long as its probes fail.
    mock.set_jupyter_lists(Value::Null, Value::Null);
    assert_contains(admin.wait_for_task(&id, "silent", |task| !task.ready).await.message, "with 500");
    mock.set_jupyter_lists(json!([]), json!([]));
    admin.wait_for_task(&id, "ready again", |task| task.ready).await;
}

#[tokio::test]
async fn a_notebook_that_never_answers_fails_with_the_reason() {
    let (site, _) = Site::started_with(json!({"tasks": {"start_deadline": "3s"}})).await;
    let arguments = ["notebook", "start", "--", "sh", "-c", "echo thinking; sleep 300"];
    let silent = site.server.run_yard(&arguments).await.expect_failure();
    assert!(silent.contains("thinking") && silent.contains("did not answer within 3s: nothing listens"), "{silent}");

    let missing = site.server.run_yard(&["notebook", "start", "--set", "env.PATH=/nowhere"]).await.expect_failure();
    assert_contains(missing, "has no jupyter-lab; install JupyterLab");

    let error = site.server.run_yard(&["shell", "start", "--log-dir", "/x"]).await.expect_failure();
    assert_contains(error, "log_dir: a shell takes none");
}

#[tokio::test]
async fn the_gateways_own_port_serves_endpoints_and_no_calls() {
    let mut server = Server::new(json!({}));
    let mock = MockEndpoint::listen_on(0).await;
    let gateway_address = server.address_with_port(8080);
    server.config["gateway"]["listen"] = json!(gateway_address);
    let admin = server.start().await;
    let id = admin.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": mock.port}]})).await;
    admin.wait_for_ready_attempt(&id, 1).await;

    let link = admin.create_open_link(&id, "web").await;
    assert_contains(&link, ".localhost:8080/");
    let visitor = HttpTestClient::anonymous(&server, &link).via_address(&gateway_address).with_token_of(&admin);
    assert_contains(&*visitor.get("/page").await, "/page");
    assert_contains(
        Client::new(&gateway_address, admin.token()).call_expecting_error("WhoAmI", json!({})).await,
        "404",
    );
}
