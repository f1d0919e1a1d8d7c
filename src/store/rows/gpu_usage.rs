//! Builds the row, called a span, that records which resources one attempt held, and for how long.

use jiff::Timestamp;

use crate::{
    domain::base::{id::VcId, quantity, time},
    proto::{Attempt, Resources, Task},
    store::db::entities::usage_span,
};

/// Builds the span of the task's latest attempt up to `end`. Returns `None` if the attempt held no resources.
/// `seq` becomes the row's key, and is the number of one of the task's events.
pub fn usage_row(seq: i64, task: &Task, vc: VcId, preemptible: bool, end: Timestamp) -> Option<usage_span::Model> {
    let Attempt { replicas, create_time, gpu_type, .. } = task.attempts.last()?;
    let sum_over_replicas = |amount: fn(&Resources) -> Option<u64>| {
        let amounts = replicas.iter().filter_map(|replica| amount(replica.resources.as_ref()?));
        i64::try_from(amounts.fold(0, u64::saturating_add)).unwrap_or(i64::MAX)
    };
    let gpus = sum_over_replicas(|resources| resources.gpus?.try_into().ok());
    let cpu_millis = sum_over_replicas(|resources| quantity::parse_cpu_millis(resources.cpu.as_ref()?).ok());
    let memory_bytes = sum_over_replicas(|resources| quantity::parse_bytes(resources.memory.as_ref()?).ok());
    let start_time = time::from_proto(*create_time)?.as_millisecond();
    let end_time = end.as_millisecond();
    ([gpus, cpu_millis, memory_bytes] != [0; 3] && end_time > start_time).then(|| usage_span::Model {
        seq,
        vc: vc.0,
        vc_name: task.virtual_cluster.clone(),
        owner: task.owner.clone(),
        gpu_type: gpu_type.clone(),
        preemptible,
        gpus,
        start_time,
        end_time,
        cpu_millis,
        memory_bytes,
        labels: task.spec.as_ref().map_or("{}".into(), |spec| serde_json::json!(spec.labels).to_string()),
    })
}
