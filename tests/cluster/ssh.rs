//! These tests run stock OpenSSH, `scp`, `sftp` and `rsync` against tasks, through the server.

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

/// A user's machine. It has the Host block that `yard ssh-config` prints, and no `YARD_` variables in its environment.
struct Workstation {
    folder: PathBuf,
    /// The SSH host name of the task.
    host: String,
}

impl Workstation {
    /// Waits until the task is ready, and writes the SSH configuration with which `user` reaches it.
    async fn for_task(server: &Server, user: &Client, id: &str) -> Self {
        user.wait_for_task(id, "ready", |task| task.ready).await;
        let config = FinishedCommand::run(server.yard_command(&["ssh-config"]).env("YARD_TOKEN", user.token()))
            .await
            .expect_success();
        fs::write(server.folder.path().join("config"), config + "  BatchMode yes\n").unwrap();
        Self { folder: server.folder.path().into(), host: format!("{}.yard", &id[..8]) }
    }

    /// Builds a shell command in which `ssh` and `scp` use the configuration, and `$h` is the task's host.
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

    /// Asserts that a tree survives a round trip by both of scp's protocols, that `sftp` can change remote files, and
    /// that a failed copy is reported.
    async fn assert_copies_work(&self) {
        let make_tree = r#"mkdir -p 'tree/a b/.c' tree/-d; echo x >'tree/-d/-$(f)\n'; : >tree/empty; chmod 444 tree/-d/*
                      chmod 750 tree/-d; touch -d 2020-01-01 tree/empty; seq 700000 >'tree/a b/.c/*'"#;
        let copy_and_compare = r#"list() { (cd "$1"; find . -printf '%m %TY %p\n' | sort); }
                      for way in -s -O; do scp $way -rp tree $h:tree$way; scp $way -rp $h:tree$way back$way
                      diff -r tree back$way; [ "$(list tree)" = "$(list back$way)" ]; done"#;
        self.run(&format!("{make_tree}\n{copy_and_compare}")).await.expect_success();

        let batch = "mkdir d\nput config d/a\nrename d/a d/b\nln -s b d/l\nget d/l got\nchmod 600 d/b\nls -l d/b\nrm d/*\nrmdir d";
        let listed = self
            .run(&format!("echo '{batch}' | sftp -q -B 100000 -F config -b - $h; cmp config got"))
            .await
            .expect_success();
        assert_contains(listed, "-rw-------");

        for protocol in ["-s", "-O"] {
            assert_contains(self.run(&format!("scp {protocol} $h:missing .")).await.expect_failure(), "No such file");
            assert_contains(self.run(&format!("scp {protocol} config $h:/dev/full")).await.expect_failure(), "scp: ");
        }
    }
}

#[tokio::test]
async fn openssh_logs_in_to_busybox_as_uid_1000_and_copies_100_mb_both_ways() {
    let (site, _, ana) = Site::new().await.start_with_user_ana().await;
    let mut start =
        site.server.yard_command(&["shell", "start", "--set", "env.A=b c", "--", "id -u; pwd; echo $A $PATH; exit 3"]);
    let first = FinishedCommand::run(start.env("YARD_TOKEN", ana.token())).await;
    assert_eq!(
        (first.exit_code, &*first.stdout),
        (Some(3), "1000\n/work\nb c /opt/conda/bin:/usr/bin:/bin\n"),
        "{first:?}"
    );

    let workstation = Workstation::for_task(&site.server, &ana, &ana.list().await[0].id).await;
    workstation
        .run("head -c 100000000 /dev/urandom >big; scp big $h:; scp $h:big back; cmp big back; cmp big homes/ana/big")
        .await
        .expect_success();
    workstation.assert_copies_work().await;
    assert_contains(workstation.run("scp big $h:/etc/big").await.expect_failure(), "Permission denied");
}

#[tokio::test]
async fn ports_on_a_pods_loopback_and_hosts_beyond_it_are_forwarded_from_any_task() {
    let (site, admin) = Site::started().await;
    let serve = "mkdir /tmp/w; cd /tmp/w; echo inside >index.html; httpd -p 127.0.0.1:8000; httpd -p 8001; hostname -i; sleep 300";
    let id = admin.submit(script_spec(serve)).await;
    admin.wait_for_log_text(&id, "\n").await;
    let workstation = Workstation::for_task(&site.server, &admin, &id).await;
    let pod_ip = admin.log(&id).await;

    // The forwarded ports are on this test's own loopback address, so they clash with no other test's.
    let local_ip = site.server.address.split(':').next().unwrap();
    let forwards = format!("-L {local_ip}:7001:localhost:8000 -D {local_ip}:7002 -o ExitOnForwardFailure=yes");
    let _ssh = workstation.command(&format!("exec ssh -F config -N {forwards} main-0.$h")).spawn().unwrap();

    wait_until("the forward", async || workstation.run(&format!("curl -s {local_ip}:7001")).await.stdout == "inside\n")
        .await;
    for target in ["localhost:8000".to_owned(), format!("{}:8001", pod_ip.trim())] {
        let page =
            workstation.run(&format!("curl -s --socks5-hostname {local_ip}:7002 {target}")).await.expect_success();
        assert_eq!(page, "inside\n");
    }
    assert_ne!(
        workstation.run(&format!("curl -s --socks5-hostname {local_ip}:7002 localhost:9")).await.exit_code,
        Some(0)
    );
    assert_contains(workstation.run("ssh other-1.$h true").await.stderr, "has no replica");
}

#[tokio::test]
async fn rsync_and_copies_work_with_the_images_own_programs() {
    let (site, admin) = Site::started().await;
    let id = admin.submit(json!({"script": "sleep 300", "image": named_image("extras"), "workingDir": "/tmp"})).await;
    let workstation = Workstation::for_task(&site.server, &admin, &id).await;

    workstation.assert_copies_work().await;
    workstation
        .run(
            "rsync -ae 'ssh -F config' tree/ $h:synced; rsync -ae 'ssh -F config' $h:synced/ again; diff -r tree again",
        )
        .await
        .expect_success();
}

#[tokio::test]
async fn a_terminal_has_its_size_and_follows_a_resize() {
    let (site, admin) = Site::started().await;
    let id = admin.launch("Shell", json!({})).await;
    let workstation = Workstation::for_task(&site.server, &admin, &id).await;
    let (mut pty, pts) = pty_process::open().unwrap();
    pty.resize(pty_process::Size::new(33, 101)).unwrap();
    let ssh =
        pty_process::Command::new("ssh").args(["-F", "config", &workstation.host]).current_dir(&workstation.folder);
    let mut ssh = ssh.env("TERM", "vt220").kill_on_drop(true).spawn(pts).unwrap();
    let mut screen = Vec::new();
    let mut wait_for_text = async |pty: &mut pty_process::Pty, text: &str| {
        while !String::from_utf8_lossy(&screen).contains(text) {
            assert!(with_timeout(text, pty.read_buf(&mut screen)).await.unwrap() > 0);
        }
    };

    wait_for_text(&mut pty, "# ").await;
    pty.write_all(b"until [ \"$s\" = '20 60' ]; do s=$(stty size); echo $TERM $s.; sleep 0.1; done\n").await.unwrap();
    wait_for_text(&mut pty, "vt220 33 101.").await;

    pty.resize(pty_process::Size::new(20, 60)).unwrap();
    wait_for_text(&mut pty, "vt220 20 60.").await;
    pty.write_all(b"exit 9\n").await.unwrap();
    assert_eq!(with_timeout("the exit", ssh.wait()).await.unwrap().code(), Some(9));
}

/// Starts a server with the local launcher, and a shell task on it. Returns the server, the admin and the shell's id.
async fn start_local_shell() -> (Server, Client, String) {
    let mut server = Server::new(json!({}));
    let admin = server.start().await;
    let id = server.run_yard(&["shell", "start", "--detach"]).await.expect_success().trim().to_owned();
    admin.wait_for_task(&id, "ready", |task| task.ready).await;
    (server, admin, id)
}

#[tokio::test]
async fn a_shown_command_keeps_working_after_a_restart_and_another_host_key_is_refused() {
    let (mut server, admin, id) = start_local_shell().await;
    let shown_command = server.run_yard(&["ssh", &id[..4], "--show-command"]).await.expect_success();
    assert!(
        !shown_command.contains(admin.token()) && shown_command.contains("StrictHostKeyChecking=yes"),
        "{shown_command}"
    );

    server.crash().await;
    server.start().await;
    let workstation = Workstation::for_task(&server, &admin, &id).await;
    assert_eq!(
        workstation.run(&format!("{} 'echo $YARD_TASK_ID'", shown_command.trim())).await.expect_success().trim(),
        id
    );
    workstation.assert_copies_work().await;

    let other_key = marshalyard::domain::tenancy::ssh::key_from_seed(&[9; 32]).public_key().to_string();
    workstation
        .run(&format!("echo 'marshalyard {other_key}' | tee .config/marshalyard/ssh/*/known_hosts"))
        .await
        .expect_success();
    assert_contains(workstation.run("ssh $h true").await.stderr, "Host key verification failed");
    assert_contains(server.run_yard(&["ssh", &id]).await.expect_failure(), "has another SSH host key");
}

#[tokio::test]
async fn a_failed_upload_is_not_padded_so_resuming_it_completes_the_file() {
    let mut server = Server::new(json!({}));
    // The server runs with a limit on the size of the files that it writes. The upload exceeds that limit.
    let mut limited = Command::new("sh");
    let serve = server.serve_command(&server.address);
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 16384; exec \"$@\"", "sh", YARD_BINARY])
        .args(serve.as_std().get_args());
    limited.current_dir(server.folder.path()).stdout(Stdio::piped()).kill_on_drop(true);
    server.start_with_command(limited).await;
    let admin = Client::new(&server.address, &server.token());
    let id = admin.launch("Shell", json!({})).await;
    let workstation = Workstation::for_task(&server, &admin, &id).await;

    // The limit is 8 MiB and the file is only a little larger, so the write fails near the end of the upload.
    assert_contains(workstation.run("head -c 9000000 /dev/urandom >big; scp big $h:").await.expect_failure(), "scp: ");
    assert!(fs::metadata(server.data_dir().join("work").join(&id).join("big")).unwrap().len() < 9_000_000);

    server.crash().await;
    server.start().await;
    workstation.run("echo reput big | sftp -F config -b - $h; cmp big data/work/*/big").await.expect_success();
}

#[tokio::test]
async fn a_key_is_made_by_the_client_or_given_once_by_the_server_and_no_other_logs_in() {
    let (server, admin, _) = start_local_shell().await;
    let request = json!({"requestId": "r", "passphrase": "open sesame"});
    let first = admin.call("LaunchShell", request.clone()).await;
    let repeated = admin.call("LaunchShell", request).await;
    let id = first["shell"]["task"]["id"].as_str().unwrap();
    let private_key = first["privateKey"].as_str().unwrap();

    // The private key is returned only once. Neither the key nor its passphrase is stored or logged.
    assert_eq!((repeated["shell"]["task"]["id"].as_str(), repeated.get("privateKey")), (Some(id), None));
    let stored = ["yard.db", "yard.db-wal"].map(|file| fs::read(server.data_dir().join(file)).unwrap()).concat();
    let stored = String::from_utf8_lossy(&stored).into_owned() + &server.log();
    assert!(!stored.contains("sesame") && !stored.contains(private_key.lines().nth(4).unwrap()));

    // The key logs in only once it has been decrypted with the passphrase.
    let workstation = Workstation::for_task(&server, &admin, id).await;
    fs::write(workstation.folder.join("given"), private_key).unwrap();
    fs::set_permissions(workstation.folder.join("given"), fs::Permissions::from_mode(0o600)).unwrap();
    let login_with_only =
        |key: &str| format!("grep -v IdentityFile config >bare; command ssh -F bare -i {key} $h echo in");
    assert_contains(workstation.run(&login_with_only("given")).await.stderr, "Permission denied (publickey)");
    let decrypt_and_log_in =
        format!("ssh-keygen -qp -P 'open sesame' -N '' -f given >&2; {}", login_with_only("given"));
    assert_eq!(workstation.run(&decrypt_and_log_in).await.expect_success(), "in\n");

    // A key of the user's own logs in only once its public half has been added.
    for kind in ["rsa", "ecdsa"] {
        let generate_and_log_in = format!("ssh-keygen -qt {kind} -N '' -f {kind}; {}", login_with_only(kind));
        assert_contains(workstation.run(&generate_and_log_in).await.stderr, "denied");
        assert_contains(server.run_yard(&["ssh-key", "add", kind]).await.expect_failure(), "send the public half");
        server.run_yard(&["ssh-key", "add", &format!("{kind}.pub")]).await.expect_success();
        assert_eq!(workstation.run(&login_with_only(kind)).await.expect_success(), "in\n");
    }

    // `yard ssh-config --passphrase` encrypts the client's key.
    fs::write(workstation.folder.join("phrase"), "own words\n").unwrap();
    let mut protect = server.yard_command(&["ssh-config", "--passphrase"]);
    FinishedCommand::run(protect.stdin(fs::File::open(workstation.folder.join("phrase")).unwrap()))
        .await
        .expect_success();
    let key = ".config/marshalyard/ssh/id_ed25519";
    assert_ne!(workstation.run(&format!("ssh-keygen -yf {key} -P ''")).await.exit_code, Some(0));
    let public_key = workstation.run(&format!("ssh-keygen -yf {key} -P 'own words'")).await.expect_success();
    assert_contains(admin.call("ListSshKeys", json!({})).await.to_string(), public_key.trim());

    server.run_yard(&["kill", id]).await.expect_success();
    admin.wait_for_state(id, TaskState::Killed).await;
    assert_contains(server.run_yard(&["ssh", id]).await.expect_failure(), "is KILLED");
}

#[tokio::test]
async fn the_installed_block_and_yard_ssh_work_whatever_the_users_own_settings_are() {
    let (site, admin) = Site::started().await;
    let id = admin.wait_for_task(&admin.launch("Shell", json!({})).await, "ready", |task| task.ready).await.id;
    let file = site.server.folder.path().join(".ssh/config");
    let own_settings = "Port 2200\nHost *\n  HostName %h.invalid\n  PubkeyAuthentication no\n  RequestTTY force\n  \
        HostKeyAlgorithms rsa-sha2-512\n  PubkeyAcceptedKeyTypes rsa-sha2-512\n  ProxyCommand false";
    marshalyard::private_file::write(&file, own_settings).unwrap();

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
