//! These tests take the Helm chart from a pilot to production, and install it with the values of a security review.

use k8s_openapi::api::core::v1::Secret;
use marshalyard::proto::TaskState;
use serde_json::{Value, json};

use crate::{
    helm::{IMAGE, add_sqlite_volume, helm, install, read_object},
    postgres::Postgres,
    site::{Site, kubectl},
    support::*,
};

async fn read_setup_job_log(site: &Site) -> String {
    kubectl(&["logs", "job/yard-setup", "--namespace", site.namespace()]).await
}

#[tokio::test]
async fn a_pilot_moves_to_two_servers_on_postgresql_and_gets_its_setup_from_files_while_a_job_runs() {
    let mut site = Site::new().await;
    add_sqlite_volume(&site, 65532).await;
    let (admin, _) = install(&mut site, json!({})).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    ana.call("SetSecret", json!({"name": "word", "value": "kept"})).await;
    let count = "n=0; until [ -e gate ]; do n=$((n + 1)); echo $n; sleep 0.5; done";
    let job = ana.submit(script_spec(count)).await;
    ana.wait_for_log_text(&job, "1\n").await;
    let log_follower = site.server.yard_command(&["logs", "-f", &job]).spawn().unwrap();
    let exported = site.server.run_yard(&["export"]).await.expect_success();

    let postgres = Postgres::start_for_pods().await;
    site.create::<Secret>(json!({"metadata": {"name": "database"}, "stringData": {"url": postgres.url()}})).await;
    install(&mut site, json!({"database": {"secretName": "database", "copyFromSqlite": true}})).await;
    assert_eq!(site.server.run_yard(&["export"]).await.expect_success(), exported);

    let values_with_team = |team: Value| {
        let files = json!({"exported": exported, "team": {"virtual_clusters": [team]}});
        json!({"replicas": 2, "database": {"secretName": "database"}, "setup": {"files": files, "prune": true}})
    };
    let (admin, _) = install(&mut site, values_with_team(json!({"name": "vision"}))).await;
    assert_eq!(read_setup_job_log(&site).await, "+ virtual cluster vision\nMade 1 change.\n");
    let refused = helm(&site, &["upgrade"], values_with_team(json!({"name": "speech", "qota": {}}))).await;
    assert_contains(refused.stderr, "yard-setup");
    assert_contains(read_setup_job_log(&site).await, "team.yaml:3");

    let has_two_servers = async || site.server.run_yard(&["doctor"]).await.stdout.contains("Servers: 2.");
    wait_until("the pilot's server to go", has_two_servers).await;
    site.server.run_yard(&["doctor"]).await.expect_success();
    let ana = admin.with_token(ana.token());
    assert_eq!(ana.run_and_get_log(json!({"script": "echo $WORD", "secretEnv": {"WORD": "word"}})).await, "kept\n");

    site.server.run_yard(&["exec", &job, "touch", "gate"]).await;
    assert_eq!(admin.wait_for_state(&job, TaskState::Succeeded).await.attempts.len(), 1);
    let log = FinishedCommand::wait_for(log_follower).await.expect_success();
    assert!(log.lines().eq((1..=log.lines().count()).map(|number| number.to_string())), "{log}");
}

#[tokio::test]
async fn the_server_runs_tasks_with_no_cluster_wide_right_under_any_uid_and_applies_its_setup_over_tls() {
    // OpenShift would choose such a uid.
    const UID: u32 = 1_000_680_000;
    let mut site = Site::new().await;
    add_sqlite_volume(&site, UID).await;
    let sidecar = json!({
        "name": "sidecar", "image": IMAGE, "command": ["sh", "-c", "trap exit TERM; busybox sleep 3000 & wait"],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let mut values = json!({
        "rbac": {"clusterWide": false},
        "serviceAccount": {"name": "reviewed", "annotations": {"example.com/role": "yard"}},
        "podSecurityContext": {"runAsUser": UID, "runAsGroup": 0, "fsGroup": UID},
        "extraContainers": [sidecar],
        "tasks": {"podSecurity": {"enforce": "baseline"}, "egress": {"restricted": true}},
        "serverNetworkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    });
    let (admin, _) = install(&mut site, values.clone()).await;

    let bindings = kubectl(&["get", "clusterrolebindings", "--output", "name"]).await;
    assert!(!bindings.contains(site.namespace()), "{bindings}");
    assert_contains(read_object(&site, "serviceaccount/reviewed", "{{.metadata.annotations}}").await, "role:yard");
    let task_namespace = format!("namespace/{}", site.second_namespace());
    assert_contains(read_object(&site, &task_namespace, "{{.metadata.labels}}").await, "enforce:baseline");
    assert_eq!(admin.run_and_get_log(json!({"script": "echo up", "pytorch": {"nodes": 2}})).await, "up\nup\n");
    assert_contains(site.server.run_yard(&["doctor"]).await.expect_success(), "has all the rights that it needs");
    let server_log = kubectl(&["logs", "deployment/yard", "--container=server", "--namespace", site.namespace()]).await;
    assert!(!server_log.to_lowercase().contains("forbidden"), "{server_log}");

    let authority = CertificateAuthority::named("company");
    let certificate = authority.issue("yard", &[&format!("yard.{}.svc", site.namespace())]);
    let files = json!({"tls.crt": certificate, "tls.key": certificate, "ca.crt": authority.pem()});
    site.create::<Secret>(json!({"metadata": {"name": "tls"}, "stringData": files})).await;
    values["tls"] = json!({"secretName": "tls"});
    values["setup"] = json!({"files": {"groups": "groups: [{name: lab}]"}});
    helm(&site, &["upgrade", "--wait"], values).await.expect_success();
    assert_eq!(read_setup_job_log(&site).await, "+ group lab\nMade 1 change.\n");
}

#[tokio::test]
async fn the_usual_values_reach_their_objects_and_openshift_gets_no_fixed_uid() {
    let site = Site::new().await;
    let values = json!({
        "rbac": {"create": false},
        "priorityClassName": "platform",
        "extraInitContainers": [{"name": "proxy", "image": IMAGE, "restartPolicy": "Always"}],
        "service": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.0/8"]},
    });
    let rendered = helm(&site, &["template", "--api-versions", "security.openshift.io/v1"], values).await;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered.expect_success()).unwrap();
    let spec_of = |kind: &str| &objects.iter().find(|object| object["kind"] == kind).unwrap()["spec"];

    assert!(objects.iter().all(|object| !object["kind"].to_string().contains("Role")));
    assert_eq!(spec_of("Service")["loadBalancerSourceRanges"], json!(["10.0.0.0/8"]));
    let pod = &spec_of("Deployment")["template"]["spec"];
    assert_eq!([&pod["priorityClassName"], &pod["initContainers"][0]["name"]], ["platform", "proxy"]);
    assert_eq!(pod["securityContext"]["runAsNonRoot"], true);
    assert!(["runAsUser", "runAsGroup", "fsGroup"].iter().all(|field| pod["securityContext"][field].is_null()));
}
