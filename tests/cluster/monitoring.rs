//! These tests check the server's metrics, the alert rules and the Grafana dashboard with a real Prometheus.

use std::{fs, process::Stdio};

use marshalyard::proto::TaskState;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::{
    site::{Site, required_env},
    support::*,
};

const ALERT_RULES: &str = "deploy/chart/monitoring/alerts.yaml";
const DASHBOARD: &str = "deploy/chart/monitoring/dashboard.json";

/// A command for one of the programs that come with Prometheus.
pub fn prometheus_command(program: &str) -> Command {
    Command::new(format!("{}/{program}", required_env("YARD_TEST_APPS")))
}

/// A Prometheus that scrapes one server, and evaluates the alert rules without their delays.
struct Prometheus {
    api: HttpTestClient,
    _process: Child,
}

impl Prometheus {
    async fn start_for(server: &Server) -> Self {
        let folder = server.folder.path();
        let rules = fs::read_to_string(ALERT_RULES).unwrap();
        let rules = Vec::from_iter(rules.lines().filter(|line| !line.trim_start().starts_with("for:")));
        fs::write(folder.join("rules.yaml"), rules.join("\n")).unwrap();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [
                {"job_name": "marshalyard", "static_configs": [{"targets": [server.address_with_port(9090)]}]},
            ],
        });
        fs::write(folder.join("prometheus.yml"), config.to_string()).unwrap();

        let address = server.address_with_port(9091);
        let mut command = prometheus_command("prometheus");
        command.args(["--config.file", "prometheus.yml", "--storage.tsdb.path", "tsdb"]);
        command.args(["--web.listen-address", &address]);
        let process = command.current_dir(folder).stderr(Stdio::null()).kill_on_drop(true).spawn();
        let process = process.expect("prometheus is not installed; use tests/cluster/run");
        wait_until("Prometheus to listen", async || tokio::net::TcpStream::connect(&address).await.is_ok()).await;

        let api = HttpTestClient::anonymous(server, &format!("http://{address}")).via_address(&address);
        wait_until("Prometheus to be ready", async || {
            api.request(http::Method::GET, "/-/ready", "").await.status == 200
        })
        .await;
        Self { api, _process: process }
    }

    /// Waits until `query` returns a series.
    async fn wait_for_series(&self, query: &str) {
        let url = reqwest::Url::parse_with_params("http://prometheus/", [("query", query)]).unwrap();
        let path = format!("/api/v1/query?{}", url.query().unwrap());
        wait_until(query, async || !self.api.get(&path).await.json()["data"]["result"][0].is_null()).await;
    }
}

#[tokio::test]
async fn every_query_of_the_dashboard_has_data_and_an_alert_fires_when_the_server_stops() {
    let mut site = Site::new_without_pods().await;
    site.server.config["local"] = json!({"gpus": 2});
    site.server.config["telemetry"]["listen"] = json!(site.server.address_with_port(9090));
    let admin = site.server.start().await;
    let prometheus = Prometheus::start_for(&site.server).await;
    prometheus.wait_for_series("yard_database_up == 1").await;

    admin.update_vc(json!({"name": "default", "quota": {"gpus": {"any": 2}}}), "").await;
    admin.run_and_get_log(script_spec("echo hello")).await;
    let job = json!({"script": "sleep 300", "resources": {"gpus": 2}});
    admin.wait_for_state(&admin.submit(job.clone()).await, TaskState::Running).await;
    admin.submit(job).await;

    let dashboard: Value = serde_json::from_str(&fs::read_to_string(DASHBOARD).unwrap()).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let query = target["expr"].as_str().unwrap().replace("$job", "marshalyard").replace("$__rate_interval", "5m");
        prometheus.wait_for_series(&query).await;
    }

    // A rule that selects a metric which the server lacks would never fire.
    let metric_name = regex_lite::Regex::new(r"yard_\w+").unwrap();
    for name in metric_name.find_iter(&fs::read_to_string(ALERT_RULES).unwrap()) {
        prometheus.wait_for_series(name.as_str()).await;
    }

    let page = site.server.folder.path().join("metrics.txt");
    fs::write(&page, site.server.metrics_page().await).unwrap();
    let mut lint = prometheus_command("promtool");
    lint.args(["check", "metrics"]).stdin(fs::File::open(page).unwrap());
    let linted = lint.output().await.unwrap();
    assert!(linted.status.success(), "{}", String::from_utf8_lossy(&linted.stderr));

    prometheus.wait_for_series("absent(ALERTS{severity='critical'})").await;
    site.server.crash().await;
    prometheus.wait_for_series("ALERTS{alertname='MarshalyardDown', alertstate='firing'}").await;
}

#[tokio::test]
async fn the_alert_rules_pass_their_unit_tests_and_each_has_a_runbook() {
    let unit_tests = ["test", "rules", "tests/cluster/alert_rules_test.yaml"];
    FinishedCommand::run(prometheus_command("promtool").args(unit_tests)).await.expect_success();

    let rules: Value = serde_saphyr::from_str(&fs::read_to_string(ALERT_RULES).unwrap()).unwrap();
    let runbooks = fs::read_to_string("docs/admins/runbooks.md").unwrap();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let name = rule["alert"].as_str().unwrap();
        assert_eq!(rule["annotations"]["runbook_url"], format!("docs/admins/runbooks.md#{}", name.to_lowercase()));
        assert_contains(&runbooks, &format!("\n## {name}\n"));
    }
}
