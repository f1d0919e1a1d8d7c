//! Makes a pod meet its namespace's LimitRanges and ResourceQuotas.
//!
//! A pod is first created as it is defined: its program has no CPU limit unless the spec gives one, and its helper
//! containers request nothing. Only if the API refuses that pod does the launcher read the namespace's policy, and try
//! again with the smallest change that meets the policy. For example, under a LimitRange with a minimum of 100m CPU,
//! each helper container requests 100m.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Container, LimitRange, LimitRangeItem, Pod, ResourceQuota, ResourceQuotaStatus},
    apimachinery::pkg::api::resource,
};
use kube::{Api, ResourceExt, api::ListParams};

use super::ClusterClient;
use crate::{
    domain::base::quantity::{Quantity, format_bytes},
    launcher::kubernetes::pod::MAIN_CONTAINER,
};

/// The CPU limit that a container gets if the policy demands a limit and neither the container nor a LimitRange gives
/// one. It is lowered to the policy's maximum, and then raised to the container's request.
const FALLBACK_CPU_LIMIT_MILLIS: u64 = 1000;

/// On a pod that was changed to meet the policy, this annotation says how.
pub const RESOURCE_CHANGE_ANNOTATION: &str = "marshalyard.io/resource-policy";

type QuantityMap = BTreeMap<String, resource::Quantity>;

/// The LimitRanges and ResourceQuotas of one namespace.
#[derive(Default)]
pub struct ResourcePolicy {
    limit_ranges: Vec<LimitRangeItem>,
    quotas: Vec<ResourceQuota>,
}

/// What a policy demands of each container for one resource. CPU is in millicores, and memory in bytes.
struct ContainerBounds {
    min: u64,
    max: u64,
    default_request: Option<u64>,
    default_limit: Option<u64>,
    /// The largest ratio of limit to request, in thousandths.
    max_ratio: Option<u64>,
    /// The least that the pod's containers must request together.
    pod_min: u64,
    /// Whether the policy makes every container have a limit.
    needs_limit: bool,
}

/// Reads the quantity of the resource `name`, in millicores for CPU and in whole units for anything else.
fn get_amount(quantities: &Option<QuantityMap>, name: &str) -> Option<u64> {
    let quantity = Quantity::parse(&quantities.as_ref()?.get(name)?.0)?;
    Some(if name.ends_with("cpu") { quantity.millis() } else { quantity.units() })
}

/// Sets the quantity of the resource `name`, in the units of `get_amount`. An entry that has this value already keeps
/// its spelling.
fn set_amount(quantities: &mut Option<QuantityMap>, name: &str, value: u64) {
    if get_amount(quantities, name) != Some(value) {
        let text = if name == "cpu" { format!("{value}m") } else { value.to_string() };
        quantities.get_or_insert_default().insert(name.to_owned(), resource::Quantity(text));
    }
}

impl ClusterClient {
    pub async fn read_resource_policy(&self, namespace: &str) -> kube::Result<ResourcePolicy> {
        let ranges = Api::<LimitRange>::namespaced(self.client.clone(), namespace);
        let quotas = Api::<ResourceQuota>::namespaced(self.client.clone(), namespace);
        let all = ListParams::default();
        let (ranges, quotas) =
            tokio::try_join!(self.call_with_timeout(ranges.list(&all)), self.call_with_timeout(quotas.list(&all)))?;

        let limit_ranges = ranges.into_iter().filter_map(|range| range.spec).flat_map(|spec| spec.limits).collect();
        Ok(ResourcePolicy { limit_ranges, quotas: quotas.items })
    }
}

impl ResourcePolicy {
    /// Combines all LimitRanges and ResourceQuotas into the strictest bounds for the resource `name`.
    fn container_bounds(&self, name: &str) -> ContainerBounds {
        let of_type = |kind: &'static str| self.limit_ranges.iter().filter(move |limit| limit.type_ == kind);
        let ratio = |limit: &LimitRangeItem| Quantity::parse(&limit.max_limit_request_ratio.as_ref()?.get(name)?.0);
        let is_capped = |limit: &LimitRangeItem| get_amount(&limit.max, name).is_some() || ratio(limit).is_some();
        let counts_limits = |quota: &ResourceQuota| {
            quota.spec.as_ref().is_some_and(|spec| get_amount(&spec.hard, &format!("limits.{name}")).is_some())
        };

        let default_limit = of_type("Container").find_map(|limit| get_amount(&limit.default, name));
        ContainerBounds {
            min: of_type("Container").filter_map(|limit| get_amount(&limit.min, name)).max().unwrap_or(0),
            max: of_type("Container").filter_map(|limit| get_amount(&limit.max, name)).min().unwrap_or(u64::MAX),
            default_request: of_type("Container").find_map(|limit| get_amount(&limit.default_request, name)),
            default_limit,
            max_ratio: of_type("Container").filter_map(ratio).map(Quantity::millis).min(),
            pod_min: of_type("Pod").filter_map(|limit| get_amount(&limit.min, name)).max().unwrap_or(0),
            needs_limit: default_limit.is_some()
                || self.limit_ranges.iter().any(is_capped)
                || self.quotas.iter().any(counts_limits),
        }
    }

    /// Returns `pod` with the requests and limits that the policy demands. A request is never lowered.
    pub fn adjusted_pod(&self, pod: &Pod) -> Pod {
        let mut pod = pod.clone();
        let spec = pod.spec.get_or_insert_default();
        for name in ["cpu", "memory"] {
            let bounds = self.container_bounds(name);
            for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
                bounds.adjust_container(container, name);
            }
        }

        if let Some(program) = spec.containers.iter().find(|container| container.name == MAIN_CONTAINER) {
            let change = describe_resources(program);
            pod.annotations_mut().insert(RESOURCE_CHANGE_ANNOTATION.into(), change);
        }
        pod
    }

    /// Returns a message that names a quota with too little left for all of `pods` together, or `None` if they fit.
    /// Each pod comes with its number of copies.
    ///
    /// A dry run cannot show such a shortage, because the API judges one pod at a time. Quotas with scopes are left to
    /// the API.
    pub fn quota_shortage(&self, pods: &[(Pod, u64)]) -> Option<String> {
        let (quota, key) = self.exceeded_quota(pods, |status, key| get_amount(&status.used, key).unwrap_or(0))?;
        Some(format!("{quota} has too little of {key} left for all of the replicas"))
    }

    /// Returns a message that names a quota too small for `pods` even if nothing else ran, or `None` if there is no
    /// such quota.
    pub fn hard_limit_excess(&self, pods: &[(Pod, u64)]) -> Option<String> {
        let (quota, key) = self.exceeded_quota(pods, |_, _| 0)?;
        Some(format!("{quota} allows less of {key} in total than the task and its helper containers need"))
    }

    /// Finds a quota entry that has no room for `pods` on top of the amount that `used` returns for the entry. Returns
    /// the quota's name and the entry's key.
    fn exceeded_quota(
        &self,
        pods: &[(Pod, u64)],
        used: impl Fn(&ResourceQuotaStatus, &str) -> u64,
    ) -> Option<(String, &str)> {
        let is_unscoped = |quota: &&ResourceQuota| {
            quota.spec.as_ref().is_some_and(|spec| spec.scopes.is_none() && spec.scope_selector.is_none())
        };

        self.quotas.iter().filter(is_unscoped).find_map(|quota| {
            let status = quota.status.as_ref()?;
            let is_exceeded = |key: &&String| {
                let needed =
                    pods.iter().map(|(pod, copies)| quota_usage(pod, key).saturating_mul(*copies)).sum::<u64>();
                needed > 0
                    && used(status, key).saturating_add(needed) > get_amount(&status.hard, key).unwrap_or(u64::MAX)
            };
            let key = status.hard.as_ref()?.keys().find(is_exceeded)?;
            Some((quota.name_any(), key.as_str()))
        })
    }
}

impl ContainerBounds {
    /// Brings `container`'s request and limit for the resource `name` within these bounds, as far as that is possible
    /// without lowering the request.
    fn adjust_container(&self, container: &mut Container, name: &str) {
        let is_program = container.name == MAIN_CONTAINER;
        let resources = container.resources.get_or_insert_default();
        let own_limit = get_amount(&resources.limits, name);
        let min_request = if is_program { self.min.max(self.pod_min) } else { self.min };
        let mut request = get_amount(&resources.requests, name).or(self.default_request).unwrap_or(0).max(min_request);

        // Only CPU has a fallback. A memory limit that nobody chose would get the program killed, so it is better that
        // the API refuses the pod.
        let fallback = (name == "cpu" && self.needs_limit).then_some(FALLBACK_CPU_LIMIT_MILLIS);
        if let Some(limit) = own_limit.or(self.default_limit).or(fallback) {
            let limit = limit.min(self.max).max(request);
            let min_request_for_ratio = |ratio: u64| (u128::from(limit) * 1000).div_ceil(ratio.max(1000).into()) as u64;
            request = request.max(self.max_ratio.map_or(0, min_request_for_ratio));
            set_amount(&mut resources.limits, name, limit);
        }
        set_amount(&mut resources.requests, name, request);
    }
}

/// Returns a message for the task's owner that says what CPU and memory the container `program` has after
/// `ResourcePolicy::adjusted_pod`.
fn describe_resources(program: &Container) -> String {
    let resources = program.resources.clone().unwrap_or_default();
    let describe = |quantities: &Option<QuantityMap>| {
        let cpu = get_amount(quantities, "cpu").map_or("none".into(), |millis| format!("{millis}m"));
        let memory = get_amount(quantities, "memory").map_or("none".into(), format_bytes);
        format!("CPU {cpu} and memory {memory}")
    };
    format!(
        "To meet its namespace's LimitRanges and ResourceQuotas, the program has the requests {}, and the limits {}.",
        describe(&resources.requests),
        describe(&resources.limits)
    )
}

/// How much `pod` counts towards the entry `key` of a ResourceQuota.
fn quota_usage(pod: &Pod, key: &str) -> u64 {
    let Some(spec) = &pod.spec else { return 0 };
    if matches!(key, "pods" | "count/pods") {
        return 1;
    }
    let container_usage = |container: &Container| {
        let resources = container.resources.as_ref()?;
        match key.strip_prefix("limits.") {
            Some(name) => get_amount(&resources.limits, name),
            None => get_amount(&resources.requests, key.strip_prefix("requests.").unwrap_or(key)),
        }
    };
    // Ordinary containers run together, while init containers run one at a time.
    let ordinary_total: u64 = spec.containers.iter().filter_map(container_usage).sum();
    spec.init_containers.iter().flatten().filter_map(container_usage).fold(ordinary_total, u64::max)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod_with(resources: Value) -> Pod {
        serde_json::from_value(json!({"spec": {"containers": [{"name": MAIN_CONTAINER, "resources": resources}]}}))
            .unwrap()
    }

    #[test]
    fn a_containers_cpu_changes_only_as_far_as_the_policy_demands() {
        let two_cores = json!({"requests": {"cpu": "2"}});
        let helper = json!({"requests": {"cpu": "0"}, "limits": {"cpu": "500m"}});
        let cases = [
            (json!({}), &two_cores, (2000, None)),
            (json!({"min": {"cpu": "100m"}}), &helper, (100, Some(500))),
            (json!({"min": {"cpu": "1"}}), &helper, (1000, Some(1000))),
            (json!({"max": {"cpu": "200m"}}), &helper, (0, Some(200))),
            (json!({"default": {"cpu": "500m"}}), &two_cores, (2000, Some(2000))),
            (json!({"default": {"cpu": "4"}}), &two_cores, (2000, Some(4000))),
            (json!({"maxLimitRequestRatio": {"cpu": "2"}}), &helper, (250, Some(500))),
            // The request is above the maximum and stays, so the API refuses the pod and says why.
            (json!({"max": {"cpu": "1"}}), &two_cores, (2000, Some(2000))),
        ];
        for (mut limit, resources, expected) in cases {
            limit["type"] = json!("Container");
            let policy =
                ResourcePolicy { limit_ranges: vec![serde_json::from_value(limit.clone()).unwrap()], quotas: vec![] };
            let adjusted =
                policy.adjusted_pod(&pod_with(resources.clone())).spec.unwrap().containers.remove(0).resources.unwrap();
            assert_eq!(
                (get_amount(&adjusted.requests, "cpu").unwrap(), get_amount(&adjusted.limits, "cpu")),
                expected,
                "{limit}"
            );
        }
    }

    #[test]
    fn a_quota_is_short_if_the_replicas_do_not_fit_together() {
        let status = json!({"hard": {"requests.cpu": "5"}, "used": {"requests.cpu": "1"}});
        let quota =
            serde_json::from_value(json!({"metadata": {"name": "team"}, "spec": {}, "status": status})).unwrap();
        let policy = ResourcePolicy { limit_ranges: vec![], quotas: vec![quota] };
        let shortage = |copies| policy.quota_shortage(&[(pod_with(json!({"requests": {"cpu": "2"}})), copies)]);
        assert_eq!(shortage(2), None);
        assert_eq!(shortage(3).unwrap(), "team has too little of requests.cpu left for all of the replicas");
    }
}
