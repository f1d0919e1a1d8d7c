//! These tests reach PostgreSQL as production does: by a URL with several hosts, over TLS, and through PgBouncer.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use marshalyard::proto::TaskState;
use serde_json::json;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use crate::{
    postgres::Postgres,
    site::{Site, required_env},
    support::*,
};

/// Runs a server on the database at `url`, and returns the error with which the server refuses to start.
async fn refusal_to_start(server: &mut Server, url: &str) -> String {
    server.config["database_url"] = json!(url);
    FinishedCommand::run(&mut server.serve_command("127.0.0.1:0")).await.expect_failure()
}

#[tokio::test]
async fn with_several_hosts_the_server_finds_the_primary_and_follows_a_failover() {
    let mut primary = Postgres::start_on_loopback().await;
    let standby = primary.start_synchronous_standby().await;
    let mut server = Server::new(json!({}));
    assert_contains(refusal_to_start(&mut server, &standby.url()).await, "read-only");

    let hosts = format!("{},{}", standby.address(), primary.address());
    server.config["database_url"] =
        json!(format!("postgres://postgres@{hosts}/postgres?target_session_attrs=read-write"));
    let admin = server.start().await;
    let job = admin.submit(script_spec(&format!("echo before; {WAIT_FOR_GATE}; echo after"))).await;
    admin.wait_for_log_text(&job, "before").await;

    primary.crash().await;
    standby.run_sql("SELECT pg_promote()").await;
    server.open_local_gate(&job);
    wait_until("the server to find the new primary", async || admin.try_get(&job).await.is_ok()).await;
    assert_eq!(server.run_yard(&["logs", "-f", &job]).await.expect_success(), "before\nafter\n");
    assert_eq!(admin.wait_for_state(&job, TaskState::Succeeded).await.attempts.len(), 1);
    assert_eq!(admin.run_and_get_log(script_spec("echo later")).await, "later\n");
}

#[tokio::test]
async fn the_databases_certificate_is_checked_against_a_private_authority() {
    let mut postgres = Postgres::start_on_loopback().await;
    let authority = CertificateAuthority::named("company");
    let address = postgres.address();
    postgres.require_tls(&authority.issue("database", &[address.split(':').next().unwrap()])).await;

    let mut server = Server::new(json!({}));
    fs::write(server.folder.path().join("company.crt"), authority.pem()).unwrap();
    fs::write(server.folder.path().join("other.crt"), CertificateAuthority::named("other").pem()).unwrap();
    let url_trusting = |file| format!("{}?sslmode=verify-full&sslrootcert={file}", postgres.url());

    assert_contains(refusal_to_start(&mut server, &url_trusting("other.crt")).await, "UnknownIssuer");
    assert_contains(refusal_to_start(&mut server, &url_trusting("absent.crt")).await, "`sslrootcert`");
    server.config["database_url"] = json!(url_trusting("company.crt"));
    assert_eq!(server.start().await.run_and_get_log(script_spec("echo private")).await, "private\n");
}

/// A PgBouncer in front of a site's database, which it offers under one name for each pool mode.
struct PgBouncer {
    address: String,
    _process: Child,
    _folder: tempfile::TempDir,
}

impl PgBouncer {
    async fn start(site: &Site) -> Self {
        let database = site.database_url.parse::<reqwest::Url>().unwrap();
        let (host, port, name) = (database.host_str().unwrap(), database.port().unwrap(), &database.path()[1..]);
        let target = format!("host={host} port={port} dbname={name} user={}", database.username());
        let address = site.server.address_with_port(6432);
        let settings = format!(
            "[databases]\nsession = {target} pool_mode=session\ntransaction = {target} pool_mode=transaction\n\
             [pgbouncer]\nlisten_addr = {}\nlisten_port = 6432\nunix_socket_dir =\nauth_type = any\n\
             default_pool_size = 40\n",
            address.split(':').next().unwrap()
        );
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();

        let mut command = Command::new(required_env("YARD_TEST_APPS") + "/pgbouncer");
        command.args(["--user", "postgres", "pgbouncer.ini"]).current_dir(&folder);
        let process = command.stderr(Stdio::null()).kill_on_drop(true).spawn();
        let process = process.expect("pgbouncer is not installed; use tests/cluster/run");
        wait_until("PgBouncer to listen", async || TcpStream::connect(&address).await.is_ok()).await;
        Self { address, _process: process, _folder: folder }
    }

    fn url(&self, pool_mode: &str) -> String {
        format!("postgres://yard@{}/{pool_mode}", self.address)
    }
}

#[tokio::test]
async fn servers_fail_over_behind_pgbouncer_in_session_mode_and_refuse_transaction_mode() {
    let mut site = Site::new().await;
    let pgbouncer = PgBouncer::start(&site).await;
    let refusal = refusal_to_start(&mut site.server, &pgbouncer.url("transaction")).await;
    assert_contains(refusal, "it is behind a pooler in transaction mode");

    site.server.config["database_url"] = json!(pgbouncer.url("session"));
    let job = site.server.start().await.submit(script_spec(&format!("{WAIT_FOR_GATE}; echo pooled"))).await;
    let mut second_server = site.server.new_peer_server();
    let second_client = second_server.start().await;
    let task = second_client.wait_for_ready_attempt(&job, 1).await;

    site.server.crash().await;
    site.open_gate(&task).await;
    assert_eq!(second_server.run_yard(&["logs", "-f", &job]).await.expect_success(), "pooled\n");
    assert_eq!(second_client.get(&job).await.attempts.len(), 1);
}
