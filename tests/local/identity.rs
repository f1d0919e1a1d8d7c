//! Tests callers who are authenticated by an OpenID Connect provider or by a service mesh.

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

use crate::{mock_endpoint::MockEndpoint, site::Site, support::*};

/// An ES256 key that signs tokens, with the key id that the tokens name.
#[derive(Clone)]
struct SigningKey {
    id: &'static str,
    private_key: EncodingKey,
}

impl SigningKey {
    fn new(id: &'static str) -> Self {
        let key_pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Self { id, private_key: EncodingKey::from_ec_der(&key_pair.serialize_der()) }
    }

    fn public_jwk(&self) -> Value {
        let mut jwk = json!(Jwk::from_encoding_key(&self.private_key, Algorithm::ES256).unwrap());
        jwk["kid"] = json!(self.id);
        jwk
    }
}

/// An OpenID Connect provider in the test process. It serves its discovery document and its public keys.
struct MockProvider {
    issuer: String,
    /// The published keys. A `null` makes requests for the keys fail with status 500.
    keys: Arc<Mutex<Value>>,
    /// The key that `token` signs with.
    key: SigningKey,
}

fn unix_now() -> i64 {
    jiff::Timestamp::now().as_second()
}

impl MockProvider {
    async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let key = SigningKey::new("first");
        let issuer = format!("http://{}/realm/", listener.local_addr().unwrap());

        // The server must skip a key of a type that it does not know.
        let keys = Arc::new(Mutex::new(json!([{"kty": "unheard of"}, key.public_jwk()])));

        let discovery = json!({"issuer": issuer, "jwks_uri": format!("{issuer}keys")});
        let published = keys.clone();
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

    /// Returns the entry of `identity.oidc` that makes a server trust this provider under `name`.
    fn settings(&self, name: &str) -> Value {
        json!({"name": name, "issuer": self.issuer, "audience": "yard", "user_claim": "email"})
    }

    /// Returns valid claims for `ana@example.com` with `changes` applied. A `null` in `changes` removes the claim.
    fn claims(&self, changes: Value) -> Value {
        let mut claims =
            json!({"iss": self.issuer, "aud": "yard", "email": "ana@example.com", "exp": unix_now() + 600});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        claims
    }

    fn token_signed_by(&self, SigningKey { id, private_key }: &SigningKey, changes: Value) -> String {
        let header = Header { kid: Some(id.to_string()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &self.claims(changes), private_key).unwrap()
    }

    /// Returns a token that has `self.claims(changes)` and the provider's own signature.
    fn token(&self, changes: Value) -> String {
        self.token_signed_by(&self.key, changes)
    }
}

/// Starts a mock provider, and a server that trusts it under the name `corp`.
async fn start_with_provider() -> (Site, Client, MockProvider) {
    let provider = MockProvider::start().await;
    let (site, admin) = Site::started_with(json!({"identity": {"oidc": [provider.settings("corp")]}})).await;
    (site, admin, provider)
}

#[tokio::test]
async fn a_group_from_a_claim_gives_access_until_a_newer_token_lacks_it() {
    let (site, admin, provider) = start_with_provider().await;
    let grant = ["acl", "grant", "user", "--group", "oidc:corp:vision", "--vc", "default"];
    site.server.run_yard(&grant).await.expect_success();
    let ana =
        admin.with_token(&provider.token(json!({"groups": ["vision"], "iat": unix_now() - 60, "aud": ["x", "yard"]})));
    futures::future::join_all([1, 2, 3].map(|_| ana.call("WhoAmI", json!({})))).await;
    assert_eq!(ana.run_and_get_log(script_spec("echo $YARD_OWNER")).await, "oidc:corp:ana@example.com\n");
    let stream =
        ana.open_stream("WatchEvents", json!({"taskId": ana.submit(script_spec("sleep 300")).await})).await.unwrap();

    let later = admin.with_token(&provider.token(json!({"groups": [], "iat": unix_now() - 30})));
    later.call("WhoAmI", json!({})).await;

    // `latest` lists the same groups as `later`. The server must still record its issue time, so that the older token
    // `between`, which it sees only afterwards, cannot bring the group back.
    let latest = admin.with_token(&provider.token(json!({"groups": [], "iat": unix_now() - 10})));
    let between = admin.with_token(&provider.token(json!({"groups": ["vision"], "iat": unix_now() - 20})));
    for client in [&latest, &between, &ana] {
        let refusal = client.call_expecting_error("SubmitJob", json!({"spec": script_spec("true")})).await;
        assert_contains(refusal, "PermissionDenied");
    }
    assert_eq!(collect_stream(Ok(tonic::Response::new(stream))).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(admin.audit_lines(json!({})).await.iter().filter(|record| record.contains("Enrol")).count(), 2);

    site.server.run_yard(&["user", "disable", "oidc:corp:ana@example.com"]).await.expect_success();
    assert_contains(later.call_expecting_error("WhoAmI", json!({})).await, "disabled");
}

#[tokio::test]
async fn a_token_without_the_groups_claim_locks_no_other_session_out() {
    let (site, admin, provider) = start_with_provider().await;
    let grant = ["acl", "grant", "user", "--group", "oidc:corp:vision", "--vc", "default"];
    site.server.run_yard(&grant).await.expect_success();
    let ana = admin.with_token(&provider.token(json!({"groups": ["vision"], "iat": unix_now() - 60})));
    ana.call("WhoAmI", json!({})).await;

    admin.with_token(&provider.token(json!({"iat": unix_now() - 30}))).call("WhoAmI", json!({})).await;

    ana.run_and_get_log(script_spec("true")).await;
}

#[tokio::test]
async fn cookies_and_a_providers_groups_lapse_after_the_last_valid_token() {
    let provider = MockProvider::start().await;
    let identity = json!({"oidc": [provider.settings("corp")], "session_lifetime": "4s"});
    let (site, admin) = Site::started_with(json!({"identity": identity})).await;
    let name = "oidc:corp:ana@example.com";
    admin.grant(name, "USER", "default").await;
    let ana = admin.with_token(&provider.token(json!({})));
    let mock = MockEndpoint::listen_on(0).await;
    let id = ana.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": mock.port}]})).await;
    ana.wait_for_task(&id, "ready", |task| task.ready).await;
    let browser = HttpTestClient::from_link(&site.server, &ana.create_open_link(&id, "web").await).await;

    admin
        .with_token(&provider.token(json!({"groups": ["vision"], "exp": unix_now() + 4})))
        .call("WhoAmI", json!({}))
        .await;
    assert_eq!(browser.get("/").await.status, 200);
    let groups = async || admin.call("GetUser", json!({"name": name})).await["user"]["claimedGroups"].take();
    assert_eq!(groups().await, json!(["oidc:corp:vision"]));

    wait_until("the cookie to lapse", async || browser.get("/").await.status == 401).await;
    wait_until("the groups to lapse", async || groups().await.is_null()).await;

    // Once the groups have lapsed, a valid token brings them back even if it was issued earlier.
    admin
        .with_token(&provider.token(json!({"groups": ["vision"], "iat": unix_now() - 60})))
        .call("WhoAmI", json!({}))
        .await;
    assert_eq!(groups().await, json!(["oidc:corp:vision"]));
}

#[tokio::test]
async fn a_name_of_no_configured_provider_is_refused_and_not_stored() {
    let ((site, admin, _provider), (site_without_provider, _)) = tokio::join!(start_with_provider(), Site::started());
    let stored = async || {
        let users = without_last_seen_times(admin.call("ListUsers", json!({})).await);
        (admin.call("ListAces", json!({})).await, users)
    };
    let before = stored().await;

    for (site, words) in
        [(&site, "one of these providers: corp"), (&site_without_provider, "add it to `identity.oidc`")]
    {
        for name in ["oidc:ana@example.com", "oidc:crop:ana", "oidc:corp:"] {
            for kind in ["--user", "--group"] {
                let error = site.server.run_yard(&["acl", "grant", "user", kind, name]).await.expect_failure();
                assert_contains(error, words);
            }
            assert_contains(site.server.run_yard(&["user", "create", name]).await.expect_failure(), words);
        }
    }

    assert_eq!(stored().await, before);
    site.server.run_yard(&["user", "create", "oidc:corp:ana"]).await.expect_success();
}

#[tokio::test]
async fn a_token_is_refused_with_what_is_wrong_with_it() {
    let (_site, admin, provider) = start_with_provider().await;

    // Two forgeries need these: an HMAC token whose secret is the public key, and a token with the algorithm `none`.
    let secret = EncodingKey::from_secret(provider.key.public_jwk().to_string().as_bytes()).unwrap();
    let payload = provider.token(json!({})).split('.').nth(1).unwrap().to_owned();

    for (token, expected) in [
        (provider.token(json!({"exp": unix_now() - 100})), "has expired"),
        (provider.token(json!({"exp": null})), "lacks a usable expiry"),
        (provider.token(json!({"nbf": unix_now() + 500})), "not valid yet"),
        (provider.token(json!({"aud": "other"})), "another audience"),
        (provider.token(json!({"aud": null})), "lacks a usable expiry or audience"),
        (provider.token(json!({"iss": "http://127.0.0.1:1"})), "does not trust that token's issuer"),
        (provider.token(json!({"email": null})), "lacks the claim"),
        (provider.token(json!({"email": "a\nb"})), "not one line"),
        (provider.token(json!({"email_verified": false})), "not verified"),
        (provider.token_signed_by(&SigningKey::new("first"), json!({})), "none of its issuer's keys"),
        (
            jsonwebtoken::encode(&Header::default(), &provider.claims(json!({})), &secret).unwrap(),
            "none of its issuer's",
        ),
        (format!("eyJhbGciOiJub25lIn0.{payload}."), "none of its issuer's keys"),
    ] {
        let refusal = admin.with_token(&token).call_expecting_error("WhoAmI", json!({})).await;
        assert!(refusal.starts_with("Unauthenticated") && refusal.contains(expected), "{expected}: {refusal}");
    }

    assert_eq!(admin.call("ListUsers", json!({})).await["users"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_stream_ends_when_its_token_does() {
    let (_site, admin, provider) = start_with_provider().await;
    let expiring = admin.with_token(&provider.token(json!({"exp": unix_now() - 27})));
    assert_contains(expiring.call_expecting_error("WatchEvents", json!({})).await, "Unauthenticated");
}

#[tokio::test]
async fn keys_rotate_and_cached_keys_work_while_the_provider_is_down() {
    let provider = MockProvider::start().await;
    let second_key = SigningKey::new("second");
    let mut settings = provider.settings("corp");
    settings["key_lifetime"] = json!("1ms");
    let (_site, admin) = Site::started_with(json!({"identity": {"oidc": [settings]}})).await;
    let [old, new] =
        [&provider.key, &second_key].map(|key| admin.with_token(&provider.token_signed_by(key, json!({}))));
    let code = async |client: &Client| {
        client.try_call("WhoAmI", json!({})).await.map_or_else(|status| status.code(), |_| Code::Ok)
    };

    assert_eq!([code(&old).await, code(&new).await], [Code::Ok, Code::Unauthenticated]);

    *provider.keys.lock().unwrap() = Value::Null;
    wait_until("the failure to show", async || code(&new).await == Code::Unavailable).await;
    assert_eq!(code(&old).await, Code::Ok);

    *provider.keys.lock().unwrap() = json!([second_key.public_jwk()]);
    wait_until("the withdrawal to show", async || code(&old).await != Code::Ok).await;
    assert_eq!([code(&old).await, code(&new).await], [Code::Unauthenticated, Code::Ok]);
}

#[tokio::test]
async fn no_identity_source_can_claim_the_names_of_another() {
    let first = MockProvider::start().await;
    let second = MockProvider::start().await;
    let (site, admin) =
        Site::started_with(json!({"identity": {"oidc": [first.settings("a"), second.settings("b")]}})).await;

    for (provider, name) in [(&first, "oidc:a:admin"), (&second, "oidc:b:admin")] {
        let caller = admin.with_token(&provider.token(json!({"email": "admin"})));
        let identity = caller.call("WhoAmI", json!({})).await;
        assert_eq!((identity["user"]["name"].as_str(), identity.get("aces")), (Some(name), None));
        assert_contains(caller.call_expecting_error("CreateToken", json!({})).await, "from another system");
    }

    let wrongly_signed = admin.with_token(&first.token_signed_by(&second.key, json!({})));
    assert_contains(wrongly_signed.call_expecting_error("WhoAmI", json!({})).await, "keys");

    let refusal = admin.call_expecting_error("CreateGroup", json!({"group": {"name": "k8s:a"}})).await;
    assert_contains(refusal, "another system");

    let mint = ["mint-admin-token", "--config", "config.json", "--user", "cert:a"];
    let error = FinishedCommand::run(&mut site.server.unconfigured_yard_command(&mint)).await.expect_failure();
    assert_contains(error, "from another system");

    let forged = json!({"user": {"name": "oidc:a:admin", "claimedGroups": ["admins"]}});
    assert_eq!(admin.call("UpdateUser", forged).await["user"].get("claimedGroups"), None);
}

#[tokio::test]
async fn the_gateway_takes_a_providers_token_and_passes_none_on() {
    let (site, admin, provider) = start_with_provider().await;
    let mock = MockEndpoint::listen_on(0).await;
    admin.grant("oidc:corp:ana@example.com", "USER", "default").await;
    let ana = admin.with_token(&provider.token(json!({})));
    let id = ana.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": mock.port}]})).await;
    ana.wait_for_ready_attempt(&id, 1).await;
    let link = ana.create_open_link(&id, "web").await;

    let echoed = HttpTestClient::anonymous(&site.server, &link).with_token_of(&ana).get("/").await;
    assert!(!echoed.contains("authorization"));

    let expired = admin.with_token(&provider.token(json!({"exp": unix_now() - 100})));
    assert_eq!(HttpTestClient::from_link(&site.server, &link).await.with_token_of(&expired).get("/").await.status, 401);
}

#[tokio::test]
async fn a_meshs_header_is_believed_only_if_configured_and_only_from_its_peers() {
    let istio = "x-forwarded-client-cert";
    let linkerd = "l5d-client-id";
    let headers =
        [(istio, "URI=spiffe://forged,By=x;Hash=1;URI=spiffe://c/ns/a/sa/b"), (linkerd, "b.a.serviceaccount")];
    for (mesh, expected) in [
        (Value::Null, None),
        (json!({"header": istio, "peers": ["10.0.0.0/8", "self"]}), None),
        (json!({"header": istio, "peers": ["127.0.0.0/8"]}), Some("mesh:spiffe://c/ns/a/sa/b")),
        (json!({"header": linkerd, "peers": ["127.0.0.0/8"]}), Some("mesh:b.a.serviceaccount")),
    ] {
        let (_site, admin) = Site::started_with(json!({"identity": {"mesh": mesh}})).await;
        let authenticated_name = async |token: Option<&str>| {
            let mut request = tonic::Request::new(WhoAmIRequest {});
            let bearer = token.map(|token| format!("Bearer {token}"));
            for (name, value) in headers.into_iter().chain(bearer.as_deref().map(|bearer| ("authorization", bearer))) {
                request.metadata_mut().insert(name, value.parse().unwrap());
            }
            let reply = IdentityServiceClient::new(admin.channel.clone()).who_am_i(request).await;
            reply.ok().map(|reply| reply.into_inner().user.unwrap().name)
        };

        assert_eq!(authenticated_name(None).await.as_deref(), expected);
        assert_eq!(
            (authenticated_name(Some(admin.token())).await.as_deref(), authenticated_name(Some("wrong")).await),
            (Some("admin"), None)
        );
    }
}
