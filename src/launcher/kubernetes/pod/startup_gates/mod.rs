//! Builds the init containers that hold a program back until its code has arrived and the DNS names of its peers, the
//! attempt's other replicas, resolve.
//!
//! A pod may have no route to the server, so it never asks the server for what it needs to start. Instead, each of
//! these init containers, which are called gates, waits for a file. The server sees in the pod's status which gate is
//! running, and writes the file through an exec session. For example, `await-code` ends once the server has written the
//! code's archive to `/.yard/tools/code`.

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};

use super::{
    helper_container::helper_container, peer_addresses::peer_service_name, pod_security::user_security_context,
    script::minify_script,
};
use crate::{
    domain::{artifacts::code::UNPACKED_MARKER_FILE, spec::replicas::MAX_LISTED_PEERS},
    launcher::{AwaitedDelivery, kubernetes::KubernetesSettings},
    plan::AttemptPlan,
};

/// The start of the termination message of a gate that gave up waiting for a peer's name to resolve.
pub const PEER_ERROR_PREFIX: &str = "yard-peer: ";

const AWAIT_CODE_SCRIPT: &str = include_str!("await_code.sh");
const AWAIT_PEERS_SCRIPT: &str = include_str!("await_peers.sh");
const RECEIVE_FILE_SCRIPT: &str = include_str!("receive_file.sh");

impl AwaitedDelivery {
    /// The name of the init container that waits for this delivery.
    pub(in crate::launcher::kubernetes) fn container_name(self) -> &'static str {
        match self {
            Self::Code => "await-code",
            Self::ResolvePeers | Self::SkipPeerResolution => "await-peers",
        }
    }

    /// The file to which the server writes this delivery.
    fn file_path(self) -> &'static str {
        match self {
            Self::Code => "/.yard/tools/code",
            Self::ResolvePeers => "/dev/shm/.yard-peers",
            Self::SkipPeerResolution => "/dev/shm/.yard-release",
        }
    }
}

/// The init container that waits for the code's archive. It also ends once another replica, or an earlier attempt, has
/// unpacked the code in `code_folder`.
pub fn code_gate_container(plan: &AttemptPlan, image: &str, code_folder: &str, mounts: Vec<VolumeMount>) -> Container {
    let arguments = [AwaitedDelivery::Code.file_path().to_owned(), format!("{code_folder}/{UNPACKED_MARKER_FILE}")];
    helper_container(
        AwaitedDelivery::Code.container_name(),
        image,
        AWAIT_CODE_SCRIPT,
        &arguments,
        mounts,
        user_security_context(&plan.owner),
    )
}

/// The init container that waits for the names of the first [`MAX_LISTED_PEERS`] replicas to resolve, or `None` for a
/// task that has only one replica.
pub fn peer_gate_container(plan: &AttemptPlan, settings: &KubernetesSettings) -> Option<Container> {
    if plan.spec.requested().replicas <= 1 {
        return None;
    }

    let mut arguments = vec![
        AwaitedDelivery::ResolvePeers.file_path().to_owned(),
        AwaitedDelivery::SkipPeerResolution.file_path().to_owned(),
        settings.peer_timeout.as_secs().to_string(),
        peer_service_name(plan.attempt),
    ];
    let mut remaining_peers = MAX_LISTED_PEERS as i32;
    for (role, count) in plan.spec.replicas().roles() {
        let awaited_count = count.min(remaining_peers);
        arguments.extend([role.to_owned(), awaited_count.to_string()]);
        remaining_peers -= awaited_count;
    }

    Some(helper_container(
        AwaitedDelivery::ResolvePeers.container_name(),
        &settings.helper_image,
        AWAIT_PEERS_SCRIPT,
        &arguments,
        Vec::new(),
        user_security_context(&plan.owner),
    ))
}

/// The delivery that `pod` is waiting for, if one of its gates is running.
pub fn awaited_delivery(pod: &Pod) -> Option<AwaitedDelivery> {
    let mut statuses = pod.status.as_ref()?.init_container_statuses.iter().flatten();
    let running = statuses.find(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()))?;
    [AwaitedDelivery::Code, AwaitedDelivery::ResolvePeers]
        .into_iter()
        .find(|delivery| delivery.container_name() == running.name)
}

/// The command that writes its input, which must be `size` bytes long, to the file of `delivery`.
pub fn receive_file_command(delivery: AwaitedDelivery, size: u64) -> Vec<String> {
    let script = minify_script(RECEIVE_FILE_SCRIPT);
    ["sh", "-c", &script, "sh", delivery.file_path(), &size.to_string()].map(str::to_owned).into()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_peer_counts_as_present_with_either_an_ipv4_or_an_ipv6_address() {
        let gate_script = minify_script(AWAIT_PEERS_SCRIPT).replace("/dev/termination-log", "/dev/null");
        for (record_type, is_present) in [("a", true), ("aaaa", true), ("txt", false)] {
            let fake_nslookup = format!(r#"nslookup() {{ [ "$1" = -type={record_type} ] && echo "Name: $2"; }}"#);
            let script = format!("{fake_nslookup}\n{gate_script}");
            let arguments = ["-c", &script, "sh", "/", "/no-such-file", "0", "service", "worker", "2"];
            assert_eq!(Command::new("sh").args(arguments).status().unwrap().success(), is_present, "{record_type}");
        }
    }
}
