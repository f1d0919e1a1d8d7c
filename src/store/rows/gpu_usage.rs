//! Builds the row, called a span, that records the GPU time of one attempt.

use jiff::Timestamp;

use crate::{
    domain::base::{id::VcId, time},
    proto::{Attempt, Task},
    store::db::entities::gpu_usage_span,
};

/// Builds the span of the task's latest attempt up to `end`. Returns `None` if the attempt used no GPU time. `seq`
/// becomes the row's key, and is the number of one of the task's events.
pub fn gpu_usage_row(
    seq: i64,
    task: &Task,
    vc: VcId,
    preemptible: bool,
    end: Timestamp,
) -> Option<gpu_usage_span::Model> {
    let Attempt { replicas, create_time, gpu_type, .. } = task.attempts.last()?;
    let gpus = replicas
        .iter()
        .filter_map(|replica| replica.resources.as_ref())
        .map(|resources| i64::from(resources.gpus()))
        .sum();
    let start_time = time::from_proto(*create_time)?.as_millisecond();
    let end_time = end.as_millisecond();
    (gpus > 0 && end_time > start_time).then(|| gpu_usage_span::Model {
        seq,
        vc: vc.0,
        vc_name: task.virtual_cluster.clone(),
        owner: task.owner.clone(),
        gpu_type: gpu_type.clone(),
        preemptible,
        gpus,
        start_time,
        end_time,
    })
}
