//! This module runs Mailpit, a real SMTP server that keeps what it receives, and tests the email that is sent to it.

use std::{fs, process::Stdio};

use marshalyard::proto::TaskState;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::{
    site::{Site, required_env},
    support::*,
};

/// Mailpit on a server's own loopback address. It demands STARTTLS and a password.
pub struct Mailpit {
    api: HttpTestClient,
    _process: Child,
}

impl Mailpit {
    /// Starts Mailpit, and configures `server`, which has not started yet, to send its email there.
    pub async fn start_for(server: &mut Server) -> Self {
        let [smtp_address, api_address] = [1025, 8025].map(|port| server.address_with_port(port));
        let host = smtp_address.split(':').next().unwrap();
        let authority = CertificateAuthority::named("Mail");
        let folder = server.folder.path();
        for (name, contents) in [
            ("mail-ca.pem", authority.pem()),
            ("mail.pem", authority.issue("mail", &[host])),
            ("mail-users", "yard:open-sesame".into()),
            ("mail-password", "open-sesame\n".into()),
        ] {
            fs::write(folder.join(name), contents).unwrap();
        }

        let mut command = Command::new(format!("{}/mailpit", required_env("YARD_TEST_APPS")));
        command.args(["--disable-version-check", "--smtp-disable-rdns", "--database", "mail.db"]);
        command.args(["--smtp", &smtp_address, "--listen", &api_address, "--smtp-auth-file", "mail-users"]);
        command.args(["--smtp-tls-cert", "mail.pem", "--smtp-tls-key", "mail.pem", "--smtp-require-starttls"]);
        let process = command.current_dir(folder).stdout(Stdio::null()).kill_on_drop(true).spawn();
        let process = process.expect("mailpit is not installed; use tests/cluster/run");
        for address in [&smtp_address, &api_address] {
            wait_until("Mailpit to listen", async || tokio::net::TcpStream::connect(address).await.is_ok()).await;
        }

        server.env.push(("SSL_CERT_FILE", folder.join("mail-ca.pem").to_str().unwrap().into()));
        server.config["notifications"]["email"] = json!({
            "host": host,
            "port": 1025,
            "from": "Marshalyard <yard@example.com>",
            "username": "yard",
            "password_file": "mail-password",
        });
        let api = HttpTestClient::anonymous(server, &format!("http://{api_address}")).via_address(&api_address);
        Self { api, _process: process }
    }

    /// Waits for an email whose subject contains `text`, and returns it as Mailpit has parsed it.
    pub async fn wait_for_email(&self, text: &str) -> Value {
        let mut id = None;
        let has_arrived = async || {
            let messages =
                self.api.get("/api/v1/messages").await.json()["messages"].as_array().cloned().unwrap_or_default();
            let found = messages.iter().find(|message| message["Subject"].as_str().unwrap().contains(text));
            id = found.map(|message| message["ID"].as_str().unwrap().to_owned());
            id.is_some()
        };
        wait_until(&format!("an email about {text:?}"), has_arrived).await;
        self.api.get(&format!("/api/v1/message/{}", id.unwrap())).await.json()
    }
}

#[tokio::test]
async fn a_user_whose_name_is_an_address_gets_email_without_any_set_up_and_a_name_stays_text() {
    let mut site = Site::new_without_pods().await;
    let mailpit = Mailpit::start_for(&mut site.server).await;
    let admin = site.server.start().await;
    let ana = admin.add_member("ana@example.com", "ADMIN", "").await;

    let script = r"printf 'größe\n.\r\nBcc: eve@example.com\n'; false";
    let id = ana.submit(json!({"name": "=?utf-8?q?paid?= ü", "script": script, "notify": {"to": ["email"]}})).await;
    ana.wait_for_state(&id, TaskState::Failed).await;
    let email = mailpit.wait_for_email("has failed").await;
    assert_contains(email["Subject"].as_str().unwrap().replace('\u{2060}', ""), "job =?utf-8?q?paid?= ü (");
    assert_eq!((&email["To"][0]["Address"], &email["Bcc"]), (&json!("ana@example.com"), &json!([])));
    let text = email["Text"].as_str().unwrap().replace('\r', "");
    assert_contains(&text, &format!("exited with code 1. See its log.\n\nhttp://{}/tasks/{id}\n", site.server.address));
    assert_contains(&text, "    größe\n    .\n    Bcc: eve@example.com\n");
    let delivery = &ana.call("ListDeliveries", json!({})).await["deliveries"][0];
    assert_eq!(email["MessageID"], format!("{}@example.com", delivery["id"].as_str().unwrap()));

    let add = async |address| site.server.run_yard(&["notify", "add", "work", "--email", address]).await;
    assert_contains(add("ana@example.org").await.expect_failure(), "sends email only to example.com");
    assert_contains(add("ana@example.com\nBcc: eve@example.com").await.expect_failure(), "is not an email address");
    add("root@example.com").await.expect_success();
    site.server.run_yard(&["notify", "test", "work"]).await.expect_success();
    assert_eq!(mailpit.wait_for_email("This channel works").await["To"][0]["Address"], "root@example.com");
}
