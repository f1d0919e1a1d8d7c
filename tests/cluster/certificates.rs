//! This test makes certificates with the OpenSSL commands in the docs, and uses them for mutual TLS.

use serde_json::json;
use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn the_documented_certificates_work_also_with_a_byte_order_mark() {
    let tls = json!({"cert_file": "tls.crt", "key_file": "tls.key", "client_ca_file": "ca.crt"});
    let mut server = Server::new(json!({"tls": tls}));
    let folder = server.folder.path().to_owned();
    let bash = async |script: &str| {
        FinishedCommand::run(Command::new("bash").args(["-ec", script]).current_dir(&folder)).await
    };

    let recipe =
        doc_code_blocks("docs/admins/security.md", "sh").into_iter().find(|block| block.contains("openssl")).unwrap();
    bash(&recipe.replace("127.0.0.1", server.address.split(':').next().unwrap())).await.expect_success();
    // Add a byte order mark and CRLF line ends, as a Windows editor would.
    bash(r"sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' tls.* ana.* ca.crt").await.expect_success();
    server.start().await;

    let mut yard = server.unconfigured_yard_command(&["whoami"]);
    yard.env("YARD_ADDRESS", format!("https://{}", server.address));
    yard.envs([("YARD_CA_FILE", "ca.crt"), ("YARD_CERT_FILE", "ana.crt"), ("YARD_KEY_FILE", "ana.key")]);
    assert_contains(FinishedCommand::run(&mut yard).await.expect_success(), "cert:ana.example");
}
