//! These tests install and render the Helm chart.

use std::fs;

use k8s_openapi::api::core::v1::{Pod, Secret};
use marshalyard::proto::TaskState;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    helm::{IMAGE, add_sqlite_volume, helm, install, read_object},
    monitoring::prometheus_command,
    postgres::Postgres,
    site::{Site, kubectl},
    support::*,
};

/// Runs `script` in a pod whose `YARD_TOKEN` is a service account token for `audience`. Returns the pod's output.
async fn run_in_pod(site: &Site, audience: &str, script: &str) -> String {
    let token = json!({"serviceAccountToken": {"audience": audience, "path": "token"}});
    let container = json!({
        "name": "caller", "image": IMAGE, "volumeMounts": [{"name": "token", "mountPath": "/token"}],
        "command": ["sh", "-c", format!("export YARD_ADDRESS=yard:50051 YARD_TOKEN=$(cat /token/token); {script}")],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let spec = json!({
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": "token", "projected": {"sources": [token]}}],
        "securityContext": {"runAsUser": 1000, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
    });
    site.create::<Pod>(json!({"metadata": {"name": audience}, "spec": spec})).await;

    let phase = async || site.pods.get(audience).await.unwrap().status.unwrap().phase.unwrap();
    wait_until("the pod to end", async || ["Succeeded", "Failed"].contains(&&*phase().await)).await;
    site.pods.logs(audience, &Default::default()).await.unwrap()
}

#[tokio::test]
async fn two_replicas_on_postgresql_serve_every_kind_outlast_a_rolling_restart_and_leave_no_pod_behind() {
    let mut site = Site::new().await;
    let postgres = Postgres::start_for_pods().await;
    site.create::<Secret>(json!({"metadata": {"name": "database"}, "stringData": {"url": postgres.url()}})).await;
    let (admin, gateway) = install(&mut site, json!({"replicas": 2, "database": {"secretName": "database"}})).await;
    let report = site.server.run_yard(&["doctor"]).await.expect_success();
    assert!(report.contains("Servers: 2.") && report.contains("has all the rights that it needs"), "{report}");

    // Start a job, a notebook and a shell.
    let job = admin
        .submit(json!({"script": format!("echo before; {WAIT_FOR_GATE}; echo after"), "pytorch": {"nodes": 2}}))
        .await;
    let notebook = admin.launch("Notebook", json!({})).await;
    let shell = admin.launch("Shell", json!({})).await;
    for id in [&job, &notebook, &shell] {
        let task = admin.wait_for_task(id, "ready", |task| task.ready).await;
        assert_eq!(task.attempts[0].namespace, site.second_namespace());
    }
    let grpc_address = std::mem::replace(&mut site.server.address, gateway);
    let lab = admin.open_in_browser(&site.server, &notebook).await;
    site.server.address = grpc_address;

    // A pod can log in with its service account's token, but only if the token is meant for this server.
    let group = format!("k8s:{}", site.namespace());
    site.server.run_yard(&["acl", "grant", "user", "--group", &group, "--vc", "default"]).await.expect_success();
    let (right_audience, wrong_audience) = tokio::join!(
        run_in_pod(&site, "marshalyard", "yard run -- sh -c 'echo I am $YARD_OWNER'"),
        run_in_pod(&site, "other", "yard whoami")
    );
    assert_contains(right_audience, &format!("I am {group}:default\n"));
    assert_contains(wrong_audience, "not for this server's audience");

    // Jobs keep running, one after another, throughout a rolling restart.
    let pods_before = site.replicas().await;
    let restarted = std::cell::Cell::new(false);
    let restart = async {
        for step in ["restart", "status"] {
            kubectl(&["rollout", step, "deployment/yard", "--namespace", site.namespace()]).await;
        }
        wait_until("the old pods to go", async || {
            site.replicas().await.iter().filter(|pod| pods_before.contains(pod)).count() == 2
        })
        .await;
        restarted.set(true);
    };
    let run_jobs = async {
        while !restarted.get() {
            let run = site.server.run_yard(&["run", "--", "sh", "-c", "echo a; sleep 1; echo b"]).await;
            assert_eq!(run.expect_success(), "a\nb\n");
        }
    };
    tokio::join!(restart, run_jobs);

    // The tasks from before the restart still work.
    assert_eq!(lab.get("/api/kernels").await.json(), json!([]));
    assert_eq!(site.server.run_yard(&["ssh", &shell, "--", "echo", "inside"]).await.expect_success(), "inside\n");
    for replica in ["worker-0", "worker-1"] {
        site.server.run_yard(&["exec", &job, "--replica", replica, "touch", "gate"]).await;
    }
    admin.wait_for_state(&job, TaskState::Succeeded).await;
    assert_eq!(admin.log(&job).await, "before\nbefore\nafter\nafter\n");
    assert!(admin.list().await.iter().all(|task| task.attempt_number() == 1 && task.state() != TaskState::Failed));

    // The documented steps for uninstalling leave nothing in the tasks' namespace.
    let steps = doc_code_blocks("docs/admins/deployment.md", "sh")
        .into_iter()
        .find(|block| block.contains("helm uninstall"))
        .unwrap();
    let steps = steps.replace("--namespace yard ", &format!("--namespace {} ", site.namespace()));
    FinishedCommand::run(Command::new("sh").args(["-ec", &steps.replace("yard-tasks", &site.second_namespace())]))
        .await
        .expect_success();
    let list_remaining =
        ["get", "pods,services,networkpolicies", "--output", "name", "--namespace", &site.second_namespace()];
    wait_until("the tasks' objects to go", async || kubectl(&list_remaining).await.is_empty()).await;
}

/// In this test the Kubernetes API server is the real OpenID Connect provider, with TLS and RSA keys.
#[tokio::test]
async fn one_replica_keeps_sqlite_and_its_token_across_an_upgrade_and_trusts_a_real_provider() {
    let mut site = Site::new().await;
    let folder = add_sqlite_volume(&site, 65532).await;
    let (admin, _) = install(&mut site, json!({})).await;
    assert_eq!(admin.run_and_get_log(script_spec("echo kept")).await, "kept\n");
    assert!(folder.join("yard.db").exists());

    // The server fetches the provider's discovery document and keys without credentials.
    let allow_discovery =
        ["--clusterrole", "system:service-account-issuer-discovery", "--group", "system:unauthenticated"];
    kubectl(&[&["create", "clusterrolebinding", site.namespace()], &allow_discovery[..]].concat()).await;
    let ca_file = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
    let provider =
        json!({"name": "api", "issuer": "https://kubernetes.default.svc", "audience": "by-oidc", "ca_file": ca_file});
    let ingress =
        json!({"grpc": {"host": "yard.example"}, "gateway": {"domain": "apps.example", "tlsSecretName": "apps"}});
    let (upgraded_admin, _) =
        install(&mut site, json!({"config": {"identity": {"oidc": [provider]}}, "ingress": ingress})).await;
    assert_eq!((upgraded_admin.token(), upgraded_admin.list().await.len()), (admin.token(), 1));
    let user = format!("oidc:api:system:serviceaccount:{}:default", site.namespace());
    assert_contains(run_in_pod(&site, "by-oidc", "yard whoami").await, &user);
    kubectl(&["delete", "clusterrolebinding", site.namespace()]).await;

    let first_path = "{{(index (index .spec.rules 0).http.paths 0).path}}";
    assert_eq!(read_object(&site, "ingress/yard-websockets", first_path).await, "/stream");
    assert_eq!(read_object(&site, "ingress/yard-gateway", "{{(index .spec.rules 0).host}}").await, "*.apps.example");
    let id = upgraded_admin.submit(json!({"script": "sleep 300", "ports": [{"name": "web", "port": 80}]})).await;
    upgraded_admin.wait_for_ready_attempt(&id, 1).await;
    assert_contains(upgraded_admin.create_open_link(&id, "web").await, &format!("https://web-{id}.apps.example/"));
}

#[tokio::test]
async fn values_that_cannot_work_are_refused_by_name() {
    let site = Site::new().await;
    for (values, expected_message) in [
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
        (json!({"monitoring": {"alerts": true}}), "needs monitoring.podMonitor"),
        (json!({"database": {"copyFromSqlite": true}}), "needs database.secretName and one replica"),
        (json!({"service": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}}), "needs the service.type LoadBalancer"),
        (json!({"tasks": {"podSecurity": {"enforce": "strict"}}}), "restricted"),
    ] {
        assert_contains(helm(&site, &["template"], values).await.expect_failure(), expected_message);
    }
    helm(&site, &["template"], json!({"config": null})).await.expect_success();
}

#[tokio::test]
async fn the_charts_alerts_select_its_own_servers_and_link_to_the_runbooks() {
    let site = Site::new_without_pods().await;
    let monitoring = json!({
        "podMonitor": true, "alerts": true, "dashboard": true,
        "labels": {"release": "stack"}, "docsUrl": "https://git.example.com/docs/",
    });
    let arguments = ["template", "--show-only", "templates/monitoring.yaml"];
    let mut command = Command::new("helm");
    command.args(arguments).args(["yard", "deploy/chart", "--namespace", "ops", "--set-json"]);
    let rendered = FinishedCommand::run(command.arg(format!("monitoring={monitoring}"))).await.expect_success();

    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
    let object = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
    assert!(objects.iter().all(|object| object["metadata"]["labels"]["release"] == "stack"));
    assert_eq!(object("PodMonitor")["spec"]["podMetricsEndpoints"][0]["port"], "telemetry");
    let dashboard = fs::read_to_string("deploy/chart/monitoring/dashboard.json").unwrap();
    assert_eq!(object("ConfigMap")["data"]["marshalyard.json"], dashboard);

    let rules = &object("PrometheusRule")["spec"];
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        assert_contains(rule["expr"].as_str().unwrap(), r#"job="ops/yard""#);
        assert_contains(rule["annotations"]["runbook_url"].to_string(), "git.example.com/docs/admins/runbooks.md#");
    }
    let file = site.server.folder.path().join("rules.json");
    fs::write(&file, rules.to_string()).unwrap();
    FinishedCommand::run(prometheus_command("promtool").args(["check", "rules"]).arg(file)).await.expect_success();
}

#[tokio::test]
async fn with_linkerds_header_the_chart_turns_protocol_detection_off() {
    let site = Site::new().await;
    let with_header = |header| json!({"config": {"identity": {"mesh": {"header": header, "peers": ["self"]}}}});

    let with_linkerd = helm(&site, &["template"], with_header("l5d-client-id")).await.expect_success();
    assert_contains(with_linkerd, "port: grpc\n  proxyProtocol: gRPC");

    let with_other_mesh = helm(&site, &["template"], with_header("x-forwarded-client-cert")).await.expect_success();
    assert!(!with_other_mesh.contains("linkerd"));
}
