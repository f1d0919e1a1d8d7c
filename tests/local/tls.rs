//! Tests the server's TLS, client certificates, and the rotation of certificate files.

use std::fs;

use serde_json::json;

use crate::support::*;

/// A server that speaks TLS, and the authority that issues its certificate and those of its clients.
struct TlsSite {
    server: Server,
    authority: CertificateAuthority,
}

impl TlsSite {
    async fn start(require_client_cert: bool) -> Self {
        let files = json!({
            "cert_file": "own.pem",
            "key_file": "own.pem",
            "client_ca_file": "ca.pem",
            "require_client_cert": require_client_cert,
        });
        let mut site =
            Self { server: Server::new(json!({"tls": files})), authority: CertificateAuthority::named("first") };
        site.install_certificates();
        site.server.start().await;
        site
    }

    /// Writes a file in the server's folder.
    fn write(&self, name: &str, text: &str) {
        fs::write(self.server.folder.path().join(name), text).unwrap();
    }

    /// Writes a new server certificate and the authority's certificate to the files that the server reads.
    fn install_certificates(&self) {
        self.write("own.pem", &self.authority.issue("server", &[self.server.address.split(':').next().unwrap()]));
        self.write("ca.pem", &self.authority.pem());
    }

    /// Runs `yard` over TLS. The command has no credentials unless `env` gives it some.
    async fn yard(&self, arguments: &[&str], env: &[(&str, &str)]) -> FinishedCommand {
        let mut yard = self.server.unconfigured_yard_command(arguments);
        yard.env("YARD_ADDRESS", format!("https://{}", self.server.address)).env("YARD_CA_FILE", "ca.pem");
        FinishedCommand::run(yard.envs(env.iter().copied())).await
    }

    async fn whoami_with_certificate(&self, certificate: &str) -> FinishedCommand {
        self.write("client.pem", certificate);
        self.yard(&["whoami"], &[("YARD_CERT_FILE", "client.pem")]).await
    }
}

#[tokio::test]
async fn a_certificate_names_its_holder_and_a_token_takes_precedence() {
    let site = TlsSite::start(false).await;
    let token = site.server.token();
    assert_eq!(site.yard(&["run", "--", "echo", "hi"], &[("YARD_TOKEN", &token)]).await.expect_success(), "hi\n");
    assert_contains(site.yard(&["whoami"], &[]).await.expect_failure(), "refused the login");
    assert_contains(site.server.run_yard(&["whoami"]).await.expect_failure(), "write https://");

    // The user is named by the certificate's URI, else by its DNS name, else by its common name.
    for (names, user) in [
        (&["b.example", "spiffe://a/b"][..], "cert:spiffe://a/b"),
        (&["b.example"], "cert:b.example"),
        (&[], "cert:admin"),
    ] {
        assert_contains(
            site.whoami_with_certificate(&site.authority.issue("admin", names)).await.expect_success(),
            user,
        );
    }

    let certificate_and_token = [("YARD_CERT_FILE", "client.pem"), ("YARD_TOKEN", &token)];
    assert!(!site.yard(&["whoami"], &certificate_and_token).await.expect_success().contains("cert:"));

    // A saved login finds its certificate from any working folder.
    site.yard(&["login"], &certificate_and_token[..1]).await.expect_success();
    let output = FinishedCommand::run(site.server.unconfigured_yard_command(&["whoami"]).current_dir("/"))
        .await
        .expect_success();
    assert_contains(output, "cert:admin");

    let untrusted = CertificateAuthority::named("other").issue("admin", &[]);
    assert_contains(site.whoami_with_certificate(&untrusted).await.expect_failure(), "cannot reach");
}

#[tokio::test]
async fn rotated_files_are_loaded_and_broken_files_are_not() {
    let mut site = TlsSite::start(true).await;
    let old = site.authority.issue("old", &[]);
    let error = site.yard(&["whoami"], &[("YARD_TOKEN", &site.server.token())]).await.expect_failure();
    assert_contains(error, "cannot reach");

    site.write("own.pem", "half a file");
    wait_until("the server to notice the broken file", async || {
        site.whoami_with_certificate(&old).await.expect_success();
        site.server.log().contains("the TLS files are unusable")
    })
    .await;

    site.authority = CertificateAuthority::named("second");
    site.install_certificates();
    let new = site.authority.issue("new", &[]);
    wait_until("the new files to take effect", async || {
        site.whoami_with_certificate(&new).await.stdout.contains("cert:new")
    })
    .await;
    site.whoami_with_certificate(&old).await.expect_failure();
}

#[tokio::test]
async fn a_client_says_what_is_wrong_with_the_servers_certificate() {
    let site = TlsSite::start(false).await;
    let wait_for_error = async |words| {
        wait_until(words, async || site.yard(&["whoami"], &[]).await.expect_failure().contains(words)).await
    };

    site.write("own.pem", &site.authority.issue_expired());
    wait_for_error("must renew its certificate").await;
    assert_contains(site.server.log(), "tls.cert_file is not valid now");

    site.write("own.pem", &site.authority.certificate_and_key_pem());
    wait_for_error("not the authority's own").await;
}
