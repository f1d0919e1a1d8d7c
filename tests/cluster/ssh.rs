//! Stock OpenSSH, `scp`, `sftp` and `rsync`, through the server.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Stdio};

use marshalyard::proto::TaskState;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use crate::{
    site::{Site, named_image},
    support::*,
};

/// Someone's machine, which has a Host block and no settings of ours in its environment.
struct Desk {
    folder: PathBuf,
    host: String,
}

impl Desk {
    async fn at(server: &Server, user: &Client, id: &str) -> Self {
        user.wait_for_task(id, "ready", |task| task.ready).await;
        let config = FinishedCommand::run(server.yard_command(&["ssh-config"]).env("YARD_TOKEN", user.token()))
            .await
            .expect_success();
        fs::write(server.folder.path().join("config"), config + "  BatchMode yes\n").unwrap();
        Self { folder: server.folder.path().into(), host: format!("{}.yard", &id[..8]) }
    }

    /// `$h` is the task's host.
    fn command(&self, line: &str) -> Command {
        let with_config = r#"ssh() { command ssh -F config "$@"; }; scp() { command scp -F config "$@"; }"#;
        let mut sh = Command::new("sh");
        sh.args(["-ec", &format!("{with_config}\n{line}")])
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("h", &self.host);
        sh.env("HOME", &self.folder).current_dir(&self.folder).stdin(Stdio::null()).kill_on_drop(true);
        sh
    }

    async fn run(&self, line: &str) -> FinishedCommand {
        FinishedCommand::run(&mut self.command(line)).await
    }

    /// A tree goes there and back by both of scp's protocols, and `sftp` changes what is there.
    async fn copies_trees(&self) {
        let make = r#"mkdir -p 'tree/a b/.c' tree/-d; echo x >'tree/-d/-$(f)\n'; : >tree/empty; chmod 444 tree/-d/*
                      chmod 750 tree/-d; touch -d 2020-01-01 tree/empty; seq 700000 >'tree/a b/.c/*'"#;
        let same = r#"list() { (cd "$1"; find . -printf '%m %TY %p\n' | sort); }
                      for way in -s -O; do scp $way -rp tree $h:tree$way; scp $way -rp $h:tree$way back$way
                      diff -r tree back$way; [ "$(list tree)" = "$(list back$way)" ]; done"#;
        self.run(&format!("{make}\n{same}")).await.expect_success();
        let batch = "mkdir d\nput config d/a\nrename d/a d/b\nln -s b d/l\nget d/l got\nchmod 600 d/b\nls -l d/b\nrm d/*\nrmdir d";
        let listed = self
            .run(&format!("echo '{batch}' | sftp -q -B 100000 -F config -b - $h; cmp config got"))
            .await
            .expect_success();
        assert_contains(listed, "-rw-------");
        for way in ["-s", "-O"] {
            assert_contains(self.run(&format!("scp {way} $h:missing .")).await.expect_failure(), "No such file");
            assert_contains(self.run(&format!("scp {way} config $h:/dev/full")).await.expect_failure(), "scp: ");
        }
    }
}

#[tokio::test]
async fn a5_openssh_logs_in_to_busybox_as_uid_1000_and_copies_100_mb_both_ways() {
    let (site, _, ana) = Site::new().await.start_with_user_ana().await;
    let mut start =
        site.server.yard_command(&["shell", "start", "--set", "env.A=b c", "--", "id -u; pwd; echo $A $PATH; exit 3"]);
    let first = FinishedCommand::run(start.env("YARD_TOKEN", ana.token())).await;
    assert_eq!(
        (first.exit_code, &*first.stdout),
        (Some(3), "1000\n/work\nb c /opt/conda/bin:/usr/bin:/bin\n"),
        "{first:?}"
    );

    let desk = Desk::at(&site.server, &ana, &ana.list().await[0].id).await;
    desk.run("head -c 100000000 /dev/urandom >big; scp big $h:; scp $h:big back; cmp big back; cmp big homes/ana/big")
        .await
        .expect_success();
    desk.copies_trees().await;
    assert_contains(desk.run("scp big $h:/etc/big").await.expect_failure(), "Permission denied");
}

#[tokio::test]
async fn ports_on_a_pods_loopback_and_hosts_beyond_it_are_forwarded_from_any_task() {
    let (site, admin) = Site::started().await;
    let serve = "mkdir /tmp/w; cd /tmp/w; echo inside >index.html; httpd -p 127.0.0.1:8000; httpd -p 8001; hostname -i; sleep 300";
    let id = admin.submit(script_spec(serve)).await;
    admin.wait_for_log_text(&id, "\n").await;
    let (desk, pod) = (Desk::at(&site.server, &admin, &id).await, admin.log(&id).await);
    // Ports of an address that is this test's own.
    let here = site.server.address.split(':').next().unwrap();
    let forwards = format!("-L {here}:7001:localhost:8000 -D {here}:7002 -o ExitOnForwardFailure=yes");
    let _ssh = desk.command(&format!("exec ssh -F config -N {forwards} main-0.$h")).spawn().unwrap();
    wait_until("the forward", async || desk.run(&format!("curl -s {here}:7001")).await.stdout == "inside\n").await;
    for target in ["localhost:8000".to_owned(), format!("{}:8001", pod.trim())] {
        assert_eq!(
            desk.run(&format!("curl -s --socks5-hostname {here}:7002 {target}")).await.expect_success(),
            "inside\n"
        );
    }
    assert_ne!(desk.run(&format!("curl -s --socks5-hostname {here}:7002 localhost:9")).await.exit_code, Some(0));
    assert_contains(desk.run("ssh other-1.$h true").await.stderr, "has no replica");
}

#[tokio::test]
async fn rsync_and_copies_work_with_the_images_own_programs() {
    let (site, admin) = Site::started().await;
    let id = admin.submit(json!({"script": "sleep 300", "image": named_image("extras"), "workingDir": "/tmp"})).await;
    let desk = Desk::at(&site.server, &admin, &id).await;
    desk.copies_trees().await;
    desk.run(
        "rsync -ae 'ssh -F config' tree/ $h:synced; rsync -ae 'ssh -F config' $h:synced/ again; diff -r tree again",
    )
    .await
    .expect_success();
}

#[tokio::test]
async fn a_terminal_has_its_size_and_follows_a_resize() {
    let (site, admin) = Site::started().await;
    let id = admin.launch("Shell", json!({})).await;
    let desk = Desk::at(&site.server, &admin, &id).await;
    let (mut pty, pts) = pty_process::open().unwrap();
    pty.resize(pty_process::Size::new(33, 101)).unwrap();
    let ssh = pty_process::Command::new("ssh").args(["-F", "config", &desk.host]).current_dir(&desk.folder);
    let (mut ssh, mut shown) = (ssh.env("TERM", "vt220").kill_on_drop(true).spawn(pts).unwrap(), Vec::new());
    let mut shows = async |pty: &mut pty_process::Pty, text: &str| {
        while !String::from_utf8_lossy(&shown).contains(text) {
            assert!(with_timeout(text, pty.read_buf(&mut shown)).await.unwrap() > 0);
        }
    };
    shows(&mut pty, "# ").await;
    pty.write_all(b"until [ \"$(stty size)\" = '20 60' ]; do echo $TERM $(stty size).; sleep 0.1; done; exit 9\n")
        .await
        .unwrap();
    shows(&mut pty, "vt220 33 101.").await;
    pty.resize(pty_process::Size::new(20, 60)).unwrap();
    assert_eq!(with_timeout("the exit", ssh.wait()).await.unwrap().code(), Some(9));
}

/// A server with the local launcher, and a shell on it.
async fn local_shell() -> (Server, Client, String) {
    let mut server = Server::new(json!({}));
    let admin = server.start().await;
    let id = server.run_yard(&["shell", "start", "--detach"]).await.expect_success().trim().to_owned();
    admin.wait_for_task(&id, "ready", |task| task.ready).await;
    (server, admin, id)
}

#[tokio::test]
async fn a_shown_command_keeps_working_after_a_restart_and_another_host_key_is_refused() {
    let (mut server, admin, id) = local_shell().await;
    let shown = server.run_yard(&["ssh", &id[..4], "--show-command"]).await.expect_success();
    assert!(!shown.contains(admin.token()) && shown.contains("StrictHostKeyChecking=yes"), "{shown}");
    server.crash().await;
    server.start().await;
    let desk = Desk::at(&server, &admin, &id).await;
    assert_eq!(desk.run(&format!("{} 'echo $YARD_TASK_ID'", shown.trim())).await.expect_success().trim(), id);
    desk.copies_trees().await;

    let other = marshalyard::domain::tenancy::ssh::key_from_seed(&[9; 32]).public_key().to_string();
    desk.run(&format!("echo 'marshalyard {other}' | tee .config/marshalyard/ssh/*/known_hosts")).await.expect_success();
    assert_contains(desk.run("ssh $h true").await.stderr, "Host key verification failed");
    assert_contains(server.run_yard(&["ssh", &id]).await.expect_failure(), "has another SSH host key");
}

#[tokio::test]
async fn an_upload_that_fails_is_not_padded_so_that_resuming_it_mends_it() {
    let mut server = Server::new(json!({}));
    let mut limited = Command::new("sh");
    let serve = server.serve_command(&server.address);
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 16384; exec \"$@\"", "sh", YARD_BINARY])
        .args(serve.as_std().get_args());
    limited.current_dir(server.folder.path()).stdout(Stdio::piped()).kill_on_drop(true);
    server.start_with_command(limited).await;
    let admin = Client::new(&server.address, &server.token());
    let id = admin.launch("Shell", json!({})).await;
    let desk = Desk::at(&server, &admin, &id).await;
    // Its last block is the one that fails.
    assert_contains(desk.run("head -c 9000000 /dev/urandom >big; scp big $h:").await.expect_failure(), "scp: ");
    assert!(fs::metadata(server.data_dir().join("work").join(&id).join("big")).unwrap().len() < 9_000_000);

    server.crash().await;
    server.start().await;
    desk.run("echo reput big | sftp -F config -b - $h; cmp big data/work/*/big").await.expect_success();
}

#[tokio::test]
async fn a_key_is_made_by_the_client_or_given_once_by_the_server_and_no_other_logs_in() {
    let (server, admin, _) = local_shell().await;
    let request = json!({"requestId": "r", "passphrase": "open sesame"});
    let (first, again) = (admin.call("LaunchShell", request.clone()).await, admin.call("LaunchShell", request).await);
    let (id, private) = (first["shell"]["task"]["id"].as_str().unwrap(), first["privateKey"].as_str().unwrap());
    assert_eq!((again["shell"]["task"]["id"].as_str(), again.get("privateKey")), (Some(id), None));
    let stored = ["yard.db", "yard.db-wal"].map(|file| fs::read(server.data_dir().join(file)).unwrap()).concat();
    let stored = String::from_utf8_lossy(&stored).into_owned() + &server.log();
    assert!(!stored.contains("sesame") && !stored.contains(private.lines().nth(4).unwrap()));

    let desk = Desk::at(&server, &admin, id).await;
    fs::write(desk.folder.join("given"), private).unwrap();
    fs::set_permissions(desk.folder.join("given"), fs::Permissions::from_mode(0o600)).unwrap();
    let only = |key: &str| format!("grep -v IdentityFile config >bare; command ssh -F bare -i {key} $h echo in");
    assert_contains(desk.run(&only("given")).await.stderr, "Permission denied (publickey)");
    assert_eq!(
        desk.run(&format!("ssh-keygen -qp -P 'open sesame' -N '' -f given >&2; {}", only("given")))
            .await
            .expect_success(),
        "in\n"
    );
    for kind in ["rsa", "ecdsa"] {
        assert_contains(
            desk.run(&format!("ssh-keygen -qt {kind} -N '' -f {kind}; {}", only(kind))).await.stderr,
            "denied",
        );
        assert_contains(server.run_yard(&["ssh-key", "add", kind]).await.expect_failure(), "send the public half");
        server.run_yard(&["ssh-key", "add", &format!("{kind}.pub")]).await.expect_success();
        assert_eq!(desk.run(&only(kind)).await.expect_success(), "in\n");
    }

    fs::write(desk.folder.join("phrase"), "own words\n").unwrap();
    let mut protect = server.yard_command(&["ssh-config", "--passphrase"]);
    FinishedCommand::run(protect.stdin(fs::File::open(desk.folder.join("phrase")).unwrap())).await.expect_success();
    let key = ".config/marshalyard/ssh/id_ed25519";
    assert_ne!(desk.run(&format!("ssh-keygen -yf {key} -P ''")).await.exit_code, Some(0));
    let public = desk.run(&format!("ssh-keygen -yf {key} -P 'own words'")).await.expect_success();
    assert_contains(admin.call("ListSshKeys", json!({})).await.to_string(), public.trim());

    server.run_yard(&["kill", id]).await.expect_success();
    admin.wait_for_state(id, TaskState::Killed).await;
    assert_contains(server.run_yard(&["ssh", id]).await.expect_failure(), "is KILLED");
}

#[tokio::test]
async fn the_installed_block_and_yard_ssh_work_whatever_the_users_own_settings_are() {
    let (site, admin) = Site::started().await;
    let id = admin.wait_for_task(&admin.launch("Shell", json!({})).await, "ready", |task| task.ready).await.id;
    let file = site.server.folder.path().join(".ssh/config");
    let own = "Port 2200\nHost *\n  HostName %h.invalid\n  PubkeyAuthentication no\n  RequestTTY force\n  \
        HostKeyAlgorithms rsa-sha2-512\n  PubkeyAcceptedKeyTypes rsa-sha2-512\n  ProxyCommand false";
    marshalyard::private_file::write(&file, own).unwrap();
    for _ in 0..2 {
        site.server.run_yard(&["ssh-config", "--install"]).await.expect_success();
    }
    let ssh = async |arguments: &[&str]| {
        FinishedCommand::run(Command::new("ssh").arg("-F").arg(&file).args(arguments)).await.expect_success()
    };
    assert_eq!(ssh(&[&format!("{id}.yard"), "echo in"]).await, "in\n");
    let other_host = ssh(&["-G", "other"]).await;
    assert!(other_host.contains("port 2200\n") && other_host.contains("proxycommand false\n"), "{other_host}");
    assert_contains(site.server.run_yard(&["ssh", &id, "--show-command"]).await.expect_success(), "ssh -F /dev/null ");
    assert_eq!(site.server.run_yard(&["ssh", &id, "--", "echo in"]).await.expect_success(), "in\n");
}
