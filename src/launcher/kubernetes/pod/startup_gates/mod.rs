//! Init containers that hold a program back: until the server has pushed its code, and until its peers' names resolve.

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{helper_container, user_security_context};
use crate::{
    domain::{artifacts::code::UNPACKED_MARKER_FILE, spec::replicas::MAX_LISTED_PEERS},
    launcher::{
        AwaitedDelivery, LaunchError, ReplicaHandle,
        kubernetes::{KubernetesSettings, api::ClusterClient, network::peer_service::peer_service_name},
        session::{SessionInputStream, SessionOutput, SessionTarget},
    },
    plan::AttemptPlan,
};

/// How a termination message starts when a peer's name never resolved.
pub const PEER_ERROR_PREFIX: &str = "yard-peer: ";

/// Takes two files, and waits for either.
const AWAIT_CODE_SCRIPT: &str = r#"trap 'exit 1' TERM
until [ -e "$1" ] || [ -e "$2" ]; do sleep 0.05; done"#;

/// Takes the files of `Want::Peers` and `Want::Release`, its seconds, the Service, and pairs of a role and a count.
/// It asks for no name too early, since DNS servers remember for a while that there is none.
const AWAIT_PEERS_SCRIPT: &str = r#"trap 'exit 1' TERM
release=$2 end=$(($(date +%s) + $3))
domain=$4.$(awk '$1 == "search" { print $2 }' /etc/resolv.conf)
until [ -e "$1" ] || [ -e "$release" ] || [ "$(date +%s)" -ge "$end" ]; do sleep 0.1; done
sleep 0.2
shift 4
resolves() { nslookup -type="$1" "$2" 2>/dev/null | grep -q '^Name:'; }
while [ $# -gt 0 ]; do
  for index in $(seq 0 $(($2 - 1))); do
    until [ -e "$release" ] || resolves a "$1-$index.$domain" || resolves aaaa "$1-$index.$domain"; do
      [ "$(date +%s)" -lt "$end" ] || { printf 'yard-peer: %s' "$1-$index.$domain" >/dev/termination-log; exit 1; }
      sleep 0.2
    done
  done
  shift 2
done"#;

/// Takes a file and its size. A connection that breaks looks like the end of the input.
const RECEIVE_FILE_SCRIPT: &str = r#"cat >"$1.$$" && [ "$(stat -c %s "$1.$$")" = "$2" ] && exec mv "$1.$$" "$1"
rm -f "$1.$$"
exit 1"#;

impl AwaitedDelivery {
    fn container_name(self) -> &'static str {
        match self {
            Self::Code => "await-code",
            Self::ResolvePeers | Self::SkipPeerResolution => "await-peers",
        }
    }

    fn file_path(self) -> &'static str {
        match self {
            Self::Code => "/.yard/tools/code",
            Self::ResolvePeers => "/dev/shm/.yard-peers",
            Self::SkipPeerResolution => "/dev/shm/.yard-release",
        }
    }
}

/// It also ends once another replica, or an earlier attempt, has unpacked the code in `folder`.
pub fn code_gate_container(plan: &AttemptPlan, image: &str, folder: &str, mounts: Value) -> Value {
    helper_container(
        AwaitedDelivery::Code.container_name(),
        image,
        AWAIT_CODE_SCRIPT,
        &[AwaitedDelivery::Code.file_path(), &format!("{folder}/{UNPACKED_MARKER_FILE}")],
        mounts,
        user_security_context(&plan.owner),
    )
}

pub fn peer_gate_container(plan: &AttemptPlan, settings: &KubernetesSettings) -> Option<Value> {
    let mut arguments = vec![
        AwaitedDelivery::ResolvePeers.file_path().to_owned(),
        AwaitedDelivery::SkipPeerResolution.file_path().to_owned(),
        settings.peer_timeout.as_secs().to_string(),
        peer_service_name(plan.attempt),
    ];
    let mut left = MAX_LISTED_PEERS as i32;
    for (role, count) in plan.spec.replicas().roles() {
        arguments.extend([role.to_owned(), count.min(left).to_string()]);
        left -= count.min(left);
    }
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    let gate = || {
        helper_container(
            AwaitedDelivery::ResolvePeers.container_name(),
            &settings.helper_image,
            AWAIT_PEERS_SCRIPT,
            &arguments,
            json!([]),
            user_security_context(&plan.owner),
        )
    };
    (plan.spec.requested().replicas > 1).then(gate)
}

pub fn awaited_delivery(pod: &Pod) -> Option<AwaitedDelivery> {
    let mut statuses = pod.status.as_ref()?.init_container_statuses.iter().flatten();
    let running = statuses.find(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()))?;
    [AwaitedDelivery::Code, AwaitedDelivery::ResolvePeers]
        .into_iter()
        .find(|want| want.container_name() == running.name)
}

impl ClusterClient {
    pub async fn deliver_to_gate(
        &self,
        replica: &ReplicaHandle,
        want: AwaitedDelivery,
        size: u64,
        bytes: SessionInputStream,
    ) -> Result<(), LaunchError> {
        let argv =
            ["sh", "-c", RECEIVE_FILE_SCRIPT, "sh", want.file_path(), &size.to_string()].map(str::to_owned).into();
        let mut outflows = self
            .open_session(replica, want.container_name(), SessionTarget::Command { argv, terminal: None }, bytes)
            .await?;
        let mut complaint = String::new();
        while let Some(outflow) = outflows.try_next().await? {
            match outflow {
                SessionOutput::Exit(0) => return Ok(()),
                SessionOutput::Stderr(text) if complaint.is_empty() => {
                    complaint = String::from_utf8_lossy(&text).into_owned()
                }
                _ => {}
            }
        }
        Err(LaunchError::Transient(format!("its pod did not take all of it. {}", complaint.trim())))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_peer_counts_as_present_with_either_an_ipv4_or_an_ipv6_address() {
        for (record_type, is_present) in [("a", true), ("aaaa", true), ("txt", false)] {
            let nslookup = format!(r#"nslookup() {{ [ "$1" = -type={record_type} ] && echo "Name: $2"; }}"#);
            let script = format!("{nslookup}\n{}", AWAIT_PEERS_SCRIPT.replace("/dev/termination-log", "/dev/null"));
            let arguments = ["-c", &script, "sh", "/", "/no-such-file", "0", "service", "worker", "2"];
            assert_eq!(Command::new("sh").args(arguments).status().unwrap().success(), is_present, "{record_type}");
        }
    }
}
