//! The server's own TLS, client certificates, and their rotation.

use std::fs;

use serde_json::json;

use crate::support::*;

struct Site {
    server: Server,
    authority: CertificateAuthority,
}

impl Site {
    async fn start(require_client_cert: bool) -> Self {
        let files = json!({"cert_file": "own.pem", "key_file": "own.pem", "client_ca_file": "ca.pem", "require_client_cert": require_client_cert});
        let mut site =
            Self { server: Server::new(json!({"tls": files})), authority: CertificateAuthority::named("first") };
        site.install();
        site.server.start().await;
        site
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.server.folder.path().join(name), text).unwrap();
    }

    fn install(&self) {
        self.write("own.pem", &self.authority.issue("server", &[self.server.address.split(':').next().unwrap()]));
        self.write("ca.pem", &self.authority.pem());
    }

    /// With no token, unless `env` has one.
    async fn yard(&self, arguments: &[&str], env: &[(&str, &str)]) -> FinishedCommand {
        let mut yard = self.server.unconfigured_yard_command(arguments);
        yard.env("YARD_ADDRESS", format!("https://{}", self.server.address)).env("YARD_CA_FILE", "ca.pem");
        FinishedCommand::run(yard.envs(env.iter().copied())).await
    }

    async fn as_holder_of(&self, certificate: &str) -> FinishedCommand {
        self.write("client.pem", certificate);
        self.yard(&["whoami"], &[("YARD_CERT_FILE", "client.pem")]).await
    }
}

#[tokio::test]
async fn a_certificate_names_its_holder_and_a_token_comes_before_it() {
    let site = Site::start(false).await;
    let token = site.server.token();
    assert_eq!(site.yard(&["run", "--", "echo", "hi"], &[("YARD_TOKEN", &token)]).await.expect_success(), "hi\n");
    assert_contains(site.yard(&["whoami"], &[]).await.expect_failure(), "did not let us in");
    assert_contains(site.server.run_yard(&["whoami"]).await.expect_failure(), "write https://");
    for (names, user) in [
        (&["b.example", "spiffe://a/b"][..], "cert:spiffe://a/b"),
        (&["b.example"], "cert:b.example"),
        (&[], "cert:admin"),
    ] {
        assert_contains(site.as_holder_of(&site.authority.issue("admin", names)).await.expect_success(), user);
    }
    let both = [("YARD_CERT_FILE", "client.pem"), ("YARD_TOKEN", &token)];
    assert!(!site.yard(&["whoami"], &both).await.expect_success().contains("cert:"));

    site.yard(&["login"], &both[..1]).await.expect_success();
    assert_contains(
        FinishedCommand::run(site.server.unconfigured_yard_command(&["whoami"]).current_dir("/"))
            .await
            .expect_success(),
        "cert:admin",
    );
    assert_contains(
        site.as_holder_of(&CertificateAuthority::named("other").issue("admin", &[])).await.expect_failure(),
        "cannot reach",
    );
}

#[tokio::test]
async fn rotated_files_are_taken_up_and_broken_ones_are_not() {
    let mut site = Site::start(true).await;
    let old = site.authority.issue("old", &[]);
    assert_contains(
        site.yard(&["whoami"], &[("YARD_TOKEN", &site.server.token())]).await.expect_failure(),
        "cannot reach",
    );

    site.write("own.pem", "half a file");
    wait_until("the server to look", async || {
        site.as_holder_of(&old).await.expect_success();
        site.server.log().contains("the TLS files are unusable")
    })
    .await;

    site.authority = CertificateAuthority::named("second");
    site.install();
    let new = site.authority.issue("new", &[]);
    wait_until("the new files to count", async || site.as_holder_of(&new).await.stdout.contains("cert:new")).await;
    site.as_holder_of(&old).await.expect_failure();
}

#[tokio::test]
async fn a_client_says_what_is_wrong_with_the_servers_certificate() {
    let site = Site::start(false).await;
    let told = async |words| {
        wait_until(words, async || site.yard(&["whoami"], &[]).await.expect_failure().contains(words)).await
    };
    site.write("own.pem", &site.authority.issue_expired());
    told("must renew its certificate").await;
    assert_contains(site.server.log(), "tls.cert_file is not valid now");
    site.write("own.pem", &site.authority.certificate_and_key_pem());
    told("not the authority's own").await;
}
