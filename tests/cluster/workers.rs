//! This module boots extra nodes for the test cluster, each with a real kubelet. A taint keeps other tests' pods off
//! them.

use std::sync::atomic::{AtomicU8, Ordering};

use k8s_openapi::api::core::v1::Node;
use kube::{Api, api::PostParams};
use serde_json::{Value, json};

use crate::{
    site::{Site, kubectl, object_from_json, test_cluster_command},
    support::*,
};

/// The key of the label and of the taint that reserve a node for one test.
const POOL_KEY: &str = "test-pool";
/// The number of the next node to boot. Tests share this counter, so that their nodes' names differ.
static NEXT_NUMBER: AtomicU8 = AtomicU8::new(1);

/// The nodes of one test. They are powered off and deleted when this value is dropped.
pub struct WorkerNodes {
    /// The value of the nodes' `POOL_KEY` label.
    pool: String,
    numbers: Vec<u8>,
    /// The images that each node gets besides busybox.
    images: Vec<&'static str>,
}

fn node_name(number: u8) -> String {
    format!("test-node-{number}")
}

impl WorkerNodes {
    /// Boots `count` nodes that have busybox and `images`, and lets the virtual cluster `default` use them.
    pub async fn boot(site: &Site, admin: &Client, count: u8, images: &[&'static str]) -> Self {
        let first = NEXT_NUMBER.fetch_add(count, Ordering::Relaxed);
        let workers = Self {
            pool: site.namespace().to_owned(),
            numbers: Vec::from_iter(first..first + count),
            images: images.into(),
        };

        for name in workers.names() {
            // The Node object is created before its kubelet starts, so that the node is never without the taint.
            let node = json!({
                "metadata": {"name": name, "labels": {POOL_KEY: workers.pool}},
                "spec": {"taints": [{"key": POOL_KEY, "effect": "NoSchedule"}]},
            });
            Api::<Node>::all(site.cluster.clone())
                .create(&PostParams::default(), &object_from_json(node))
                .await
                .unwrap();
            workers.power_on(&name).await;
        }

        for name in workers.names() {
            let taints = async || kubectl(&["get", "node", &name, "-o", "jsonpath={.spec.taints[*].key}"]).await;
            wait_until("Kubernetes to lift its taints", async || taints().await.trim() == POOL_KEY).await;
        }

        let defaults =
            json!({"nodeSelector": {POOL_KEY: workers.pool}, "tolerations": [{"key": POOL_KEY, "operator": "Exists"}]});
        admin.update_vc(json!({"name": "default", "defaults": {"job": defaults}}), "").await;
        workers
    }

    /// Labels the nodes with their racks, in the order of `names`. The label's key is `example.com/rack`.
    pub async fn put_in_racks(&self, racks: &[&str]) {
        for (node, rack) in self.names().iter().zip(racks) {
            kubectl(&["label", "node", node, &format!("example.com/rack={rack}")]).await;
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.numbers.iter().copied().map(node_name).collect()
    }

    /// Returns a resource request so large that only one replica fits on each node.
    pub fn whole_node(&self) -> Value {
        let cores = std::thread::available_parallelism().unwrap().get();
        json!({"cpu": format!("{}m", cores * 500 + 100)})
    }

    /// Runs `test-cluster node ACTION` for one node.
    async fn run_node_action(&self, action: &str, node: &str, arguments: &[&str]) {
        let mut command = test_cluster_command(&["node", action, node.rsplit('-').next().unwrap()]);
        FinishedCommand::run(command.args(arguments).env("TEST_CLUSTER_NO_GPUS", "1")).await.expect_success();
    }

    pub async fn power_on(&self, node: &str) {
        self.run_node_action("up", node, &self.images).await;
    }

    pub async fn power_off(&self, node: &str) {
        self.run_node_action("off", node, &[]).await;
    }

    /// Cuts the node off from the network, while its pods keep running.
    pub async fn unplug(&self, node: &str) {
        self.run_node_action("cut", node, &[]).await;
    }

    /// Connects a node to the network again after `unplug`.
    pub async fn plug_in(&self, node: &str) {
        self.run_node_action("join", node, &[]).await;
    }

    /// Drains the node as a cluster upgrade does, and then lets it take pods again.
    pub async fn drain(&self, node: &str) {
        kubectl(&["drain", node, "--delete-emptydir-data"]).await;
        kubectl(&["uncordon", node]).await;
    }
}

impl Drop for WorkerNodes {
    fn drop(&mut self) {
        for number in &self.numbers {
            let _ = test_cluster_command(&["node", "off", &number.to_string()]).into_std().output();
            let _ = std::process::Command::new("kubectl").args(["delete", "node", &node_name(*number)]).output();
            let _ = test_cluster_command(&["node", "erase", &number.to_string()]).into_std().output();
        }
    }
}
