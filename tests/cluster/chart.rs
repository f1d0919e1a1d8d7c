//! The chart, installed by Helm, with an image of the binary under test.

use std::{fs, process::Stdio};

use k8s_openapi::api::core::v1::{PersistentVolume, Pod, Secret};
use marshalyard::proto::TaskState;
use serde_json::{Value, json};
use tokio::{net::TcpListener, process::Command, sync::OnceCell};

use crate::{
    postgres::Postgres,
    site::{Site, kubectl, node_command, object_from_json, test_cluster_command},
    support::*,
};

const IMAGE: &str = "test/marshalyard:0.1.0";
const MAKE_IMAGE: &str = r#"chmod 755 . && mkdir -p usr/bin bin && strip -o usr/bin/yard "$0"
    cp /bin/busybox bin && ln -s busybox bin/sh && ln -s busybox bin/cat
    ldd "$0" | grep -o '/[^ ]*' | xargs cp -L --parents -t ."#;

async fn load_image() {
    static LOADED: OnceCell<()> = OnceCell::const_new();
    let load = async || {
        let root = tempfile::tempdir().unwrap();
        FinishedCommand::run(Command::new("sh").args(["-ec", MAKE_IMAGE, YARD_BINARY]).current_dir(&root))
            .await
            .expect_success();
        FinishedCommand::run(&mut test_cluster_command(&["load", IMAGE, root.path().to_str().unwrap()]))
            .await
            .expect_success();
    };
    LOADED.get_or_init(load).await;
}

/// A port here that leads to `target` on the node's network.
async fn way_to(target: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let socket = std::os::fd::OwnedFd::from(socket.into_std().unwrap());
            let mut socat = node_command(&["socat", "-", &format!("TCP:{target},nodelay")]);
            let mut socat =
                socat.stdin(socket.try_clone().unwrap()).stdout(socket).stderr(Stdio::null()).spawn().unwrap();
            tokio::spawn(async move { socat.wait().await });
        }
    });
    address
}

async fn helm(site: &Site, command: &[&str], mut values: Value) -> FinishedCommand {
    let (file, mut images) = (site.server.folder.path().join("values.json"), site.server.config["kubernetes"].clone());
    images.as_object_mut().unwrap().remove("namespace");
    (values["image"], values["config"]["kubernetes"]) = (json!({"repository": "test/marshalyard"}), images);
    values["tasks"]["namespace"] = json!(site.second_namespace());
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = Command::new("helm");
    FinishedCommand::run(
        helm.args(command).args(["yard", "deploy/chart", "--namespace", site.namespace(), "--values"]).arg(file),
    )
    .await
}

async fn get(site: &Site, object: &str, template: &str) -> String {
    kubectl(&["get", object, "--namespace", site.namespace(), "--template", template]).await
}

/// Makes the site's `yard` call the release. Returns the admin, and the way to the gateway's port.
async fn install(site: &mut Site, values: Value) -> (Client, String) {
    load_image().await;
    kubectl(&["label", "namespace", site.namespace(), "pod-security.kubernetes.io/enforce=restricted"]).await;
    helm(site, &["upgrade", "--install", "--wait"], values).await.expect_success();
    let service = get(site, "service/yard", "{{.spec.clusterIP}}").await;
    site.server.set_token(&get(site, "secret/yard-admin", "{{.data.token | base64decode}}").await);
    site.server.address = way_to(format!("{service}:50051")).await;
    let admin = Client::new(&site.server.address, &site.server.token());
    wait_until("the Service", async || admin.try_call("WhoAmI", json!({})).await.is_ok()).await;
    (admin, way_to(format!("{service}:8080")).await)
}

/// What a pod prints that runs `script` with a token for `audience` in `YARD_TOKEN`.
async fn from_a_pod(site: &Site, audience: &str, script: &str) -> String {
    let token = json!({"serviceAccountToken": {"audience": audience, "path": "token"}});
    let container = json!({
        "name": "caller", "image": IMAGE, "volumeMounts": [{"name": "token", "mountPath": "/token"}],
        "command": ["sh", "-c", format!("export YARD_ADDRESS=yard:50051 YARD_TOKEN=$(cat /token/token); {script}")],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let spec = json!({
        "restartPolicy": "Never", "containers": [container], "volumes": [{"name": "token", "projected": {"sources": [token]}}],
        "securityContext": {"runAsUser": 1000, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
    });
    site.create::<Pod>(json!({"metadata": {"name": audience}, "spec": spec})).await;
    let phase = async || site.pods.get(audience).await.unwrap().status.unwrap().phase.unwrap();
    wait_until("the pod to end", async || ["Succeeded", "Failed"].contains(&&*phase().await)).await;
    site.pods.logs(audience, &Default::default()).await.unwrap()
}

#[tokio::test]
async fn two_replicas_on_postgresql_serve_every_kind_outlast_a_rolling_restart_and_leave_no_pod_behind() {
    let (mut site, postgres) = (Site::new().await, Postgres::for_pods().await);
    site.create::<Secret>(json!({"metadata": {"name": "database"}, "stringData": {"url": postgres.url()}})).await;
    let (admin, gateway) = install(&mut site, json!({"replicas": 2, "database": {"secretName": "database"}})).await;
    let said = site.server.run_yard(&["doctor"]).await.expect_success();
    assert!(said.contains("Servers: 2.") && said.contains("has all that it needs"), "{said}");

    let job = admin
        .submit(json!({"script": format!("echo before; {WAIT_FOR_GATE}; echo after"), "pytorch": {"nodes": 2}}))
        .await;
    let (notebook, shell) = (admin.launch("Notebook", json!({})).await, admin.launch("Shell", json!({})).await);
    for id in [&job, &notebook, &shell] {
        assert_eq!(
            admin.wait_for_task(id, "ready", |task| task.ready).await.attempts[0].namespace,
            site.second_namespace()
        );
    }
    let grpc = std::mem::replace(&mut site.server.address, gateway);
    let lab = admin.open_in_browser(&site.server, &notebook).await;
    site.server.address = grpc;

    let group = format!("k8s:{}", site.namespace());
    site.server.run_yard(&["acl", "grant", "user", "--group", &group, "--vc", "default"]).await.expect_success();
    let (ours, theirs) = tokio::join!(
        from_a_pod(&site, "marshalyard", "yard run -- sh -c 'echo I am $YARD_OWNER'"),
        from_a_pod(&site, "other", "yard whoami")
    );
    assert_contains(ours, &format!("I am {group}:default\n"));
    assert_contains(theirs, "not for this server's audience");

    let (before, restarted) = (site.replicas().await, std::cell::Cell::new(false));
    let restart = async {
        for step in ["restart", "status"] {
            kubectl(&["rollout", step, "deployment/yard", "--namespace", site.namespace()]).await;
        }
        wait_until("the old pods to go", async || {
            site.replicas().await.iter().filter(|pod| before.contains(pod)).count() == 2
        })
        .await;
        restarted.set(true);
    };
    let meanwhile = async {
        while !restarted.get() {
            assert_eq!(
                site.server.run_yard(&["run", "--", "sh", "-c", "echo a; sleep 1; echo b"]).await.expect_success(),
                "a\nb\n"
            );
        }
    };
    tokio::join!(restart, meanwhile);
    assert_eq!(lab.get("/api/kernels").await.json(), json!([]));
    assert_eq!(site.server.run_yard(&["ssh", &shell, "--", "echo", "inside"]).await.expect_success(), "inside\n");
    for replica in ["worker-0", "worker-1"] {
        site.server.run_yard(&["exec", &job, "--replica", replica, "touch", "gate"]).await;
    }
    admin.wait_for_state(&job, TaskState::Succeeded).await;
    assert_eq!(admin.log(&job).await, "before\nbefore\nafter\nafter\n");
    assert!(admin.list().await.iter().all(|task| task.attempt_number() == 1 && task.state() != TaskState::Failed));

    let steps = doc_code_blocks("docs/admins/deployment.md", "sh")
        .into_iter()
        .find(|block| block.contains("helm uninstall"))
        .unwrap();
    let steps = steps.replace("--namespace yard ", &format!("--namespace {} ", site.namespace()));
    FinishedCommand::run(Command::new("sh").args(["-ec", &steps.replace("yard-tasks", &site.second_namespace())]))
        .await
        .expect_success();
    let left = ["get", "pods,services,networkpolicies", "--output", "name", "--namespace", &site.second_namespace()];
    wait_until("its pods to go", async || kubectl(&left).await.is_empty()).await;
}

/// The API server is an OpenID Connect provider too, with TLS and RSA keys.
#[tokio::test]
async fn one_replica_keeps_sqlite_and_its_token_across_an_upgrade_and_trusts_a_real_provider() {
    let mut site = Site::new().await;
    let folder = site.server.folder.path().join("volume");
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::chown(&folder, Some(65532), None).unwrap();
    let claim = json!({"name": "yard", "namespace": site.namespace()});
    let volume = json!({"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": folder}, "claimRef": claim});
    let volume = object_from_json(json!({"metadata": {"name": site.namespace()}, "spec": volume}));
    kube::Api::<PersistentVolume>::all(site.cluster.clone()).create(&Default::default(), &volume).await.unwrap();
    let (admin, _) = install(&mut site, json!({})).await;
    assert_eq!(admin.run_and_get_log(script_spec("echo kept")).await, "kept\n");
    assert!(folder.join("yard.db").exists());

    let public = ["--clusterrole", "system:service-account-issuer-discovery", "--group", "system:unauthenticated"];
    kubectl(&[&["create", "clusterrolebinding", site.namespace()], &public[..]].concat()).await;
    let ca_file = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
    let provider =
        json!({"name": "api", "issuer": "https://kubernetes.default.svc", "audience": "by-oidc", "ca_file": ca_file});
    let ingress =
        json!({"grpc": {"host": "yard.example"}, "gateway": {"domain": "apps.example", "tlsSecretName": "apps"}});
    let (again, _) =
        install(&mut site, json!({"config": {"identity": {"oidc": [provider]}}, "ingress": ingress})).await;
    assert_eq!((again.token(), again.list().await.len()), (admin.token(), 1));
    let user = format!("oidc:api:system:serviceaccount:{}:default", site.namespace());
    assert_contains(from_a_pod(&site, "by-oidc", "yard whoami").await, &user);
    kubectl(&["delete", "clusterrolebinding", site.namespace()]).await;

    assert_eq!(get(&site, "ingress/yard-gateway", "{{(index .spec.rules 0).host}}").await, "*.apps.example");
    let id = again.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": 80}]})).await;
    again.wait_for_ready_attempt(&id, 1).await;
    assert_contains(again.create_open_link(&id, "web").await, &format!("https://web-{id}.apps.example/"));
}

#[tokio::test]
async fn values_that_cannot_work_are_refused_by_name() {
    let site = Site::new().await;
    for (values, words) in [
        (json!({"replicas": 2}), "give database.secretName"),
        (json!({"tasks": {"otherNamespaces": [site.namespace()]}}), "where the server's own Secrets are"),
        (json!({"tls": {"clientCertificates": true}}), "needs tls.secretName"),
        (json!({"tls": {"secretName": "a"}, "ingress": {"gateway": {"domain": "a.example"}}}), "needs a tlsSecretName"),
        (json!({"replicaCount": 2}), "replicaCount"),
        (json!({"config": {"listen": "0.0.0.0:1"}}), "config.listen is the chart's"),
        (json!({"config": {"gateway": {"listen": "0.0.0.0:1"}}}), "config.gateway.listen follows"),
        (json!({"config": {"database_url": "postgres://a:b@c/d"}}), "give database.secretName"),
        (json!({"service": {"grpcPort": 8080}}), "must differ"),
        (json!({"service": {"type": "loadbalancer"}}), "LoadBalancer"),
        (json!({"database": {"size": "20GB"}}), "size"),
        (json!({"podLabels": {"injected": true}}), "injected"),
        (json!({"ingress": {"grpc": {"host": "https://a.example"}}}), "host"),
    ] {
        assert_contains(helm(&site, &["template"], values).await.expect_failure(), words);
    }
    helm(&site, &["template"], json!({"config": null})).await.expect_success();
}

#[tokio::test]
async fn with_linkerds_header_the_chart_turns_protocol_detection_off() {
    let site = Site::new().await;
    let with_header = |header| json!({"config": {"identity": {"mesh": {"header": header, "peers": ["self"]}}}});
    assert_contains(
        helm(&site, &["template"], with_header("l5d-client-id")).await.expect_success(),
        "port: grpc\n  proxyProtocol: gRPC",
    );
    assert!(
        !helm(&site, &["template"], with_header("x-forwarded-client-cert")).await.expect_success().contains("linkerd")
    );
}
