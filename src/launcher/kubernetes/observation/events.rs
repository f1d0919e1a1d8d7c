//! Summarizes the Kubernetes events about a pod, which show problems that are missing from the pod's status.

use k8s_openapi::api::core::v1::Event;

use super::pod_status::str_or_empty;
use crate::{
    domain::{
        excerpt,
        lifecycle::{Cause, MAX_WARNINGS_PER_REPLICA},
    },
    proto::Reason,
};

/// What the cluster's events add to a pod's status.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PodEventSummary {
    /// Whether the node has begun to pull an image for the pod.
    pub(super) has_started_pull: bool,
    /// The latest problem with the pod's volumes or sandbox.
    pub(super) obstacle: Option<Cause>,
    /// The other distinct warnings, at most `MAX_WARNINGS_PER_REPLICA` of them.
    pub(super) warnings: Vec<String>,
}

impl PodEventSummary {
    /// Adds one event, and returns whether the summary has changed.
    pub fn add_event(&mut self, event: &Event) -> bool {
        let before = self.clone();
        let reason = str_or_empty(&event.reason);
        let message = str_or_empty(&event.message);

        match reason {
            "Pulling" => self.has_started_pull = true,
            "FailedMount" | "FailedAttachVolume" => {
                self.obstacle = Some(Cause::new(Reason::VolumeProblem, format!("has a volume problem: {message}")));
            }
            "FailedCreatePodSandBox" => {
                self.obstacle =
                    Some(Cause::new(Reason::Unspecified, format!("cannot be set up by its node: {message}")));
            }
            // The pod's status reports these problems too.
            "FailedScheduling" | "BackOff" => {}
            "Failed" if message.starts_with("Error: ") => {}
            _ if str_or_empty(&event.type_) == "Warning" && self.warnings.len() < MAX_WARNINGS_PER_REPLICA => {
                let warning = format!("{reason}: {}", excerpt(message, 1000));
                if !self.warnings.contains(&warning) {
                    self.warnings.push(warning);
                }
            }
            _ => {}
        }
        *self != before
    }
}
