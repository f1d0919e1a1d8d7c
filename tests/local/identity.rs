//! Callers whom an OpenID Connect provider or a mesh vouches for.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::body::Body;
use http::{Request, Response};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use marshalyard::proto::{WhoAmIRequest, identity_service_client::IdentityServiceClient};
use serde_json::{Value, json};
use tonic::Code;

use crate::{mock::Mock, site::Site, support::*};

#[derive(Clone)]
struct Key(&'static str, EncodingKey);

impl Key {
    fn new(id: &'static str) -> Self {
        Self(
            id,
            EncodingKey::from_ec_der(
                &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_der(),
            ),
        )
    }

    fn public(&self) -> Value {
        let mut public = json!(Jwk::from_encoding_key(&self.1, Algorithm::ES256).unwrap());
        public["kid"] = json!(self.0);
        public
    }
}

struct Provider {
    issuer: String,
    /// With `null` it fails.
    keys: Arc<Mutex<Value>>,
    key: Key,
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

impl Provider {
    async fn start() -> Self {
        let (listener, key) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Key::new("first"));
        let issuer = format!("http://{}/realm/", listener.local_addr().unwrap());
        let keys = Arc::new(Mutex::new(json!([{"kty": "unheard of"}, key.public()])));
        let (discovery, published) = (json!({"issuer": issuer, "jwks_uri": format!("{issuer}keys")}), keys.clone());
        let answer = service_fn(move |request: Request<_>| {
            let (status, page) = match (request.uri().path(), &*published.lock().unwrap()) {
                ("/realm/.well-known/openid-configuration", _) => (200, discovery.clone()),
                ("/realm/keys", keys @ Value::Array(_)) => (200, json!({"keys": keys})),
                _ => (500, Value::Null),
            };
            async move {
                Ok::<_, Infallible>(Response::builder().status(status).body(Body::from(page.to_string())).unwrap())
            }
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), answer.clone()));
            }
        });
        Self { issuer, keys, key }
    }

    fn settings(&self, name: &str) -> Value {
        json!({"name": name, "issuer": self.issuer, "audience": "yard", "user_claim": "email"})
    }

    fn claims(&self, changes: Value) -> Value {
        let mut claims = json!({"iss": self.issuer, "aud": "yard", "email": "ana@example.com", "exp": now() + 600});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        claims
    }

    fn signed(&self, Key(id, key): &Key, changes: Value) -> String {
        let header = Header { kid: Some(id.to_string()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &self.claims(changes), key).unwrap()
    }

    fn token(&self, changes: Value) -> String {
        self.signed(&self.key, changes)
    }
}

async fn trusting() -> (Site, Client, Provider) {
    let provider = Provider::start().await;
    let (site, admin) = Site::started_with(json!({"identity": {"oidc": [provider.settings("corp")]}})).await;
    (site, admin, provider)
}

#[tokio::test]
async fn a_group_from_a_claim_gives_access_until_a_newer_token_lacks_it() {
    let (site, admin, provider) = trusting().await;
    site.server
        .run_yard(&["acl", "grant", "user", "--group", "oidc:corp:vision", "--vc", "default"])
        .await
        .expect_success();
    let ana = admin.with_token(&provider.token(json!({"groups": ["vision"], "iat": now() - 60, "aud": ["x", "yard"]})));
    futures::future::join_all([1, 2, 3].map(|_| ana.call("WhoAmI", json!({})))).await;
    assert_eq!(ana.run_and_get_log(script_spec("echo $YARD_OWNER")).await, "oidc:corp:ana@example.com\n");
    let open =
        ana.open_stream("WatchEvents", json!({"taskId": ana.submit(script_spec("sleep 300")).await})).await.unwrap();

    let later = admin.with_token(&provider.token(json!({"groups": [], "iat": now() - 30})));
    later.call("WhoAmI", json!({})).await;
    // It brings no news, but outdates one that has not been seen yet.
    let latest = admin.with_token(&provider.token(json!({"groups": [], "iat": now() - 10})));
    let between = admin.with_token(&provider.token(json!({"groups": ["vision"], "iat": now() - 20})));
    for client in [&latest, &between, &ana] {
        assert_contains(
            client.call_expecting_error("SubmitJob", json!({"spec": script_spec("true")})).await,
            "PermissionDenied",
        );
    }
    assert_eq!(collect_stream(Ok(tonic::Response::new(open))).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(admin.audit_lines(json!({})).await.iter().filter(|record| record.contains("Enrol")).count(), 2);

    site.server.run_yard(&["user", "disable", "oidc:corp:ana@example.com"]).await.expect_success();
    assert_contains(later.call_expecting_error("WhoAmI", json!({})).await, "disabled");
}

#[tokio::test]
async fn a_token_without_the_groups_claim_locks_no_other_session_out() {
    let (site, admin, provider) = trusting().await;
    site.server
        .run_yard(&["acl", "grant", "user", "--group", "oidc:corp:vision", "--vc", "default"])
        .await
        .expect_success();
    let ana = admin.with_token(&provider.token(json!({"groups": ["vision"], "iat": now() - 60})));
    ana.call("WhoAmI", json!({})).await;
    admin.with_token(&provider.token(json!({"iat": now() - 30}))).call("WhoAmI", json!({})).await;
    ana.run_and_get_log(script_spec("true")).await;
}

#[tokio::test]
async fn cookies_and_a_providers_groups_lapse_after_the_last_valid_token() {
    let provider = Provider::start().await;
    let identity = json!({"oidc": [provider.settings("corp")], "session_lifetime": "4s"});
    let (site, admin) = Site::started_with(json!({"identity": identity})).await;
    let name = "oidc:corp:ana@example.com";
    admin.grant(name, "USER", "default").await;
    let ana = admin.with_token(&provider.token(json!({})));
    let mock = Mock::on(0).await;
    let id = ana.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": mock.port}]})).await;
    ana.wait_for_task(&id, "ready", |task| task.ready).await;
    let browser = HttpTestClient::from_link(&site.server, &ana.create_open_link(&id, "web").await).await;
    admin.with_token(&provider.token(json!({"groups": ["vision"], "exp": now() + 4}))).call("WhoAmI", json!({})).await;
    assert_eq!(browser.get("/").await.status, 200);
    let groups = async || admin.call("GetUser", json!({"name": name})).await["user"]["claimedGroups"].take();
    assert_eq!(groups().await, json!(["oidc:corp:vision"]));

    wait_until("the cookie to lapse", async || browser.get("/").await.status == 401).await;
    wait_until("the groups to lapse", async || groups().await.is_null()).await;
    admin.with_token(&provider.token(json!({"groups": ["vision"], "iat": now() - 60}))).call("WhoAmI", json!({})).await;
    assert_eq!(groups().await, json!(["oidc:corp:vision"]));
}

#[tokio::test]
async fn a_name_of_no_configured_provider_is_refused_and_not_stored() {
    let ((site, admin, _provider), (bare, _)) = tokio::join!(trusting(), Site::started());
    let stored = async || (admin.call("ListAces", json!({})).await, admin.call("ListUsers", json!({})).await);
    let before = stored().await;
    for (site, words) in [(&site, "one of these providers: corp"), (&bare, "add it to `identity.oidc`")] {
        for name in ["oidc:ana@example.com", "oidc:crop:ana", "oidc:corp:"] {
            for kind in ["--user", "--group"] {
                assert_contains(
                    site.server.run_yard(&["acl", "grant", "user", kind, name]).await.expect_failure(),
                    words,
                );
            }
            assert_contains(site.server.run_yard(&["user", "create", name]).await.expect_failure(), words);
        }
    }
    assert_eq!(stored().await, before);
    site.server.run_yard(&["user", "create", "oidc:corp:ana"]).await.expect_success();
}

#[tokio::test]
async fn a_token_is_refused_with_what_is_wrong_with_it() {
    let (_site, admin, provider) = trusting().await;
    let secret = EncodingKey::from_secret(provider.key.public().to_string().as_bytes()).unwrap();
    let payload = provider.token(json!({})).split('.').nth(1).unwrap().to_owned();
    for (token, why) in [
        (provider.token(json!({"exp": now() - 100})), "has expired"),
        (provider.token(json!({"exp": null})), "lacks a usable expiry"),
        (provider.token(json!({"nbf": now() + 500})), "not valid yet"),
        (provider.token(json!({"aud": "other"})), "another audience"),
        (provider.token(json!({"aud": null})), "lacks a usable expiry or audience"),
        (provider.token(json!({"iss": "http://127.0.0.1:1"})), "does not trust that token's issuer"),
        (provider.token(json!({"email": null})), "lacks the claim"),
        (provider.token(json!({"email": "a\nb"})), "not one line"),
        (provider.token(json!({"email_verified": false})), "not verified"),
        (provider.signed(&Key::new("first"), json!({})), "none of its issuer's keys"),
        (
            jsonwebtoken::encode(&Header::default(), &provider.claims(json!({})), &secret).unwrap(),
            "none of its issuer's",
        ),
        (format!("eyJhbGciOiJub25lIn0.{payload}."), "none of its issuer's keys"),
    ] {
        let refusal = admin.with_token(&token).call_expecting_error("WhoAmI", json!({})).await;
        assert!(refusal.starts_with("Unauthenticated") && refusal.contains(why), "{why}: {refusal}");
    }
    assert_eq!(admin.call("ListUsers", json!({})).await["users"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_stream_ends_when_its_token_does() {
    let (_site, admin, provider) = trusting().await;
    let brief = admin.with_token(&provider.token(json!({"exp": now() - 27})));
    assert_contains(brief.call_expecting_error("WatchEvents", json!({})).await, "Unauthenticated");
}

#[tokio::test]
async fn keys_rotate_and_those_that_are_known_work_while_the_provider_is_down() {
    let (provider, second) = (Provider::start().await, Key::new("second"));
    let mut settings = provider.settings("corp");
    settings["key_lifetime"] = json!("1ms");
    let (_site, admin) = Site::started_with(json!({"identity": {"oidc": [settings]}})).await;
    let [old, new] = [&provider.key, &second].map(|key| admin.with_token(&provider.signed(key, json!({}))));
    let code =
        async |client: &Client| client.try_call("WhoAmI", json!({})).await.map_or_else(|it| it.code(), |_| Code::Ok);
    assert_eq!([code(&old).await, code(&new).await], [Code::Ok, Code::Unauthenticated]);

    *provider.keys.lock().unwrap() = Value::Null;
    wait_until("the failure to show", async || code(&new).await == Code::Unavailable).await;
    assert_eq!(code(&old).await, Code::Ok);

    *provider.keys.lock().unwrap() = json!([second.public()]);
    wait_until("the withdrawal to show", async || code(&old).await != Code::Ok).await;
    assert_eq!([code(&old).await, code(&new).await], [Code::Unauthenticated, Code::Ok]);
}

#[tokio::test]
async fn no_source_speaks_for_anothers_names() {
    let (first, second) = (Provider::start().await, Provider::start().await);
    let (site, admin) =
        Site::started_with(json!({"identity": {"oidc": [first.settings("a"), second.settings("b")]}})).await;
    for (provider, name) in [(&first, "oidc:a:admin"), (&second, "oidc:b:admin")] {
        let caller = admin.with_token(&provider.token(json!({"email": "admin"})));
        let who = caller.call("WhoAmI", json!({})).await;
        assert_eq!((who["user"]["name"].as_str(), who.get("aces")), (Some(name), None));
        assert_contains(caller.call_expecting_error("CreateToken", json!({})).await, "from another system");
    }
    assert_contains(
        admin.with_token(&first.signed(&second.key, json!({}))).call_expecting_error("WhoAmI", json!({})).await,
        "keys",
    );
    assert_contains(
        admin.call_expecting_error("CreateGroup", json!({"group": {"name": "k8s:a"}})).await,
        "another system",
    );
    let mint = ["mint-admin-token", "--config", "config.json", "--user", "cert:a"];
    assert_contains(
        FinishedCommand::run(&mut site.server.unconfigured_yard_command(&mint)).await.expect_failure(),
        "from another system",
    );
    let forged = json!({"user": {"name": "oidc:a:admin", "claimedGroups": ["admins"]}});
    assert_eq!(admin.call("UpdateUser", forged).await["user"].get("claimedGroups"), None);
}

#[tokio::test]
async fn the_gateway_takes_a_providers_token_and_passes_none_on() {
    let ((site, admin, provider), mock) = (trusting().await, Mock::on(0).await);
    admin.grant("oidc:corp:ana@example.com", "USER", "default").await;
    let ana = admin.with_token(&provider.token(json!({})));
    let id = ana.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": mock.port}]})).await;
    ana.wait_for_ready_attempt(&id, 1).await;
    let link = ana.create_open_link(&id, "web").await;
    assert!(
        !HttpTestClient::anonymous(&site.server, &link).with_token_of(&ana).get("/").await.contains("authorization")
    );
    let expired = admin.with_token(&provider.token(json!({"exp": now() - 100})));
    assert_eq!(HttpTestClient::from_link(&site.server, &link).await.with_token_of(&expired).get("/").await.status, 401);
}

#[tokio::test]
async fn a_meshs_header_is_believed_only_if_configured_and_only_from_its_peers() {
    let (istio, linkerd) = ("x-forwarded-client-cert", "l5d-client-id");
    let headers =
        [(istio, "URI=spiffe://forged,By=x;Hash=1;URI=spiffe://c/ns/a/sa/b"), (linkerd, "b.a.serviceaccount")];
    for (mesh, expected) in [
        (Value::Null, None),
        (json!({"header": istio, "peers": ["10.0.0.0/8", "self"]}), None),
        (json!({"header": istio, "peers": ["127.0.0.0/8"]}), Some("mesh:spiffe://c/ns/a/sa/b")),
        (json!({"header": linkerd, "peers": ["127.0.0.0/8"]}), Some("mesh:b.a.serviceaccount")),
    ] {
        let (_site, admin) = Site::started_with(json!({"identity": {"mesh": mesh}})).await;
        let who = async |token: Option<&str>| {
            let (mut request, bearer) =
                (tonic::Request::new(WhoAmIRequest {}), token.map(|token| format!("Bearer {token}")));
            for (name, value) in headers.into_iter().chain(bearer.as_deref().map(|bearer| ("authorization", bearer))) {
                request.metadata_mut().insert(name, value.parse().unwrap());
            }
            let reply = IdentityServiceClient::new(admin.channel.clone()).who_am_i(request).await;
            reply.ok().map(|reply| reply.into_inner().user.unwrap().name)
        };
        assert_eq!(who(None).await.as_deref(), expected);
        assert_eq!((who(Some(admin.token())).await.as_deref(), who(Some("wrong")).await), (Some("admin"), None));
    }
}
