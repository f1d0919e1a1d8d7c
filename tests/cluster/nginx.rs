//! This test puts a real nginx, with the example configuration in `deploy/nginx`, in front of a server.

use std::{fs, process::Stdio};

use marshalyard::proto::TaskState;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use crate::{
    site::{Site, required_env},
    support::*,
};

const NGINX_PORT: u16 = 8443;

/// The configuration around the example. nginx runs as a single process, and keeps its files in the current folder.
const MAIN_CONFIGURATION: &str = "daemon off; master_process off; pid nginx.pid; events {}
    http {
        access_log off; client_body_temp_path body; proxy_temp_path proxy;
        fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
        include example.conf;
    }";

/// Starts nginx for a running server, and writes the certificate of nginx's authority to `ca.crt`.
async fn start_nginx(server: &Server) -> Child {
    let folder = server.folder.path();
    let address = server.address_with_port(NGINX_PORT);
    let authority = CertificateAuthority::named("company");
    let names = ["yard.example.com", "*.yard-apps.example.net", address.split(':').next().unwrap()];
    fs::write(folder.join("ca.crt"), authority.pem()).unwrap();
    fs::write(folder.join("tls.pem"), authority.issue("nginx", &names)).unwrap();

    let example = fs::read_to_string("deploy/nginx/marshalyard.conf").unwrap();
    let example = example
        .replace("listen 443", &format!("listen {address}"))
        .replace("127.0.0.1:50051", &server.address)
        .replace("127.0.0.1:8080", &server.address_with_port(8080))
        .replace("/etc/nginx/tls/tls.crt", "tls.pem")
        .replace("/etc/nginx/tls/tls.key", "tls.pem");
    fs::write(folder.join("example.conf"), example).unwrap();
    fs::write(folder.join("nginx.conf"), MAIN_CONFIGURATION).unwrap();

    let mut command = Command::new(required_env("YARD_TEST_APPS") + "/nginx");
    let process = command.args(["-c", "nginx.conf", "-p"]).arg(folder).stdin(Stdio::null()).kill_on_drop(true).spawn();
    let process = process.expect("nginx is not installed; use tests/cluster/run");
    wait_until("nginx to listen", async || TcpStream::connect(&address).await.is_ok()).await;
    process
}

/// Builds a curl command that sends every request to nginx, whatever the URL's host.
fn curl_command(server: &Server, arguments: &[&str]) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--noproxy", "*", "--silent", "--cacert", "ca.crt", "--connect-to"]);
    curl.arg(format!("::{}", server.address_with_port(NGINX_PORT))).args(arguments);
    curl.current_dir(&server.folder).stdout(Stdio::piped()).kill_on_drop(true);
    curl
}

#[tokio::test]
async fn uploads_streams_sessions_websockets_and_endpoints_work_through_the_example() {
    let mut site = Site::new().await;
    site.server.config["identity"] = json!({"trusted_proxies": ["127.0.0.1"]});
    let gateway_address = site.server.address_with_port(8080);
    site.server.config["gateway"] =
        json!({"listen": gateway_address, "apps_domain": "yard-apps.example.net", "https": true, "public_port": 443});
    let admin = site.server.start().await;
    let server = &site.server;
    let _nginx = start_nginx(server).await;
    let yard_command = |arguments: &[&str]| {
        let mut command = server.yard_command(arguments);
        command.env("YARD_ADDRESS", format!("https://{}", server.address_with_port(NGINX_PORT)));
        command.env("YARD_CA_FILE", "ca.crt");
        command
    };
    let yard = async |arguments: &[&str]| FinishedCommand::run(&mut yard_command(arguments)).await.expect_success();

    // The upload is larger than nginx's default limit of 1 MiB, even when it is compressed.
    let code = server.folder.path().join("code");
    fs::create_dir(&code).unwrap();
    fs::write(code.join("noise"), Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20))).unwrap();
    let script = format!("wc -c <noise | tee index.html; httpd -p 8000; {WAIT_FOR_GATE}; echo done");
    let id = yard(&["run", "--detach", "--code", "code", "--", "sh", "-c", &script]).await.trim().to_owned();
    admin.wait_for_log_text(&id, "3145728").await;
    let log_follower = yard_command(&["logs", "-f", &id]).spawn().unwrap();

    yard(&["endpoint", "add", &id, "web", "8000"]).await;
    let link = yard(&["open", &id, "web", "--print"]).await;
    let mut open_link = curl_command(server, &["--location", "--cookie-jar", "cookies", link.trim()]);
    wait_until("the endpoint", async || FinishedCommand::run(&mut open_link).await.stdout == "3145728\n").await;

    let dashboard = FinishedCommand::run(&mut curl_command(server, &["https://yard.example.com/"])).await;
    assert_contains(dashboard.expect_success(), "<title>Marshalyard");
    let mut handshake = curl_command(server, &["--http1.1", "--dump-header", "-", "--no-buffer"]);
    for header in ["Connection: upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: AAAA"]
    {
        handshake.args(["--header", header]);
    }
    let mut websocket =
        handshake.arg("https://yard.example.com/stream/marshalyard.v1.TaskService/Exec").spawn().unwrap();
    let mut header_lines = BufReader::new(websocket.stdout.take().unwrap()).lines();
    assert_contains(with_timeout("a handshake", header_lines.next_line()).await.unwrap().unwrap(), "101");

    // The audit log has the address that nginx saw, and not the address that the client claims.
    let mut create_token = curl_command(server, &["--interface", "127.0.0.77", "--data-binary", "@empty-message"]);
    fs::write(server.folder.path().join("empty-message"), [0; 5]).unwrap();
    let authorization = format!("Authorization: Bearer {}", admin.token());
    for header in [&authorization, "Content-Type: application/grpc-web+proto", "X-Forwarded-For: 192.0.2.1"] {
        create_token.args(["--header", header]);
    }
    create_token.args(["--output", "reply", "https://yard.example.com/marshalyard.v1.IdentityService/CreateToken"]);
    FinishedCommand::run(&mut create_token).await.expect_success();
    let record = admin.call("ListAuditRecords", json!({})).await["records"][0].take();
    assert_eq!([&record["action"], &record["address"]], ["CreateToken", "127.0.0.77"]);

    assert_eq!(yard(&["exec", &id, "echo", "inside"]).await, "inside\n");
    // The job may end, and take this command with it, before the command has reported its status.
    FinishedCommand::run(&mut yard_command(&["exec", &id, "touch", "/code/gate"])).await;
    assert_eq!(FinishedCommand::wait_for(log_follower).await.expect_success(), "3145728\ndone\n");
    admin.wait_for_state(&id, TaskState::Succeeded).await;
}
