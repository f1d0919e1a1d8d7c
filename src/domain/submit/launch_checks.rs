//! Checks a submission against the server's limits, and against what the server's launcher is able to run.
//!
//! These checks are separate from the other checks in `submit`, because they depend on the server's configuration and
//! not on the caller or the virtual cluster.

use std::collections::BTreeSet;

use prost::Message;

use super::NewTask;
use crate::{
    domain::{
        Error, Result,
        base::{
            amount::{ResourceAmount, ResourceDimension},
            error::{AtField, require},
            limits::Limits,
            quantity::format_bytes,
            text::check_single_line,
            time::format_duration,
        },
        quoted,
    },
    proto::{Reason, TaskSpec},
};

/// The maximum length of a request id, which is the idempotency key that a client may send with a request.
const MAX_REQUEST_ID_LENGTH: usize = 128;

pub fn check_request_id(id: &str) -> Result<()> {
    check_single_line(id, MAX_REQUEST_ID_LENGTH).at_field("request_id")
}

pub fn check_spec_size(spec: &TaskSpec, limits: &Limits) -> Result<(), String> {
    let size = spec.encoded_len() as u64;
    let limit = limits.spec_size;
    require(size <= limit, || format!("the spec has {size} bytes, more than the limit of {}", format_bytes(limit)))
}

/// Checks that `owner` has uploaded each of the `code_ids`, which name the code archives that new tasks use.
pub fn check_code_uploaded(owner: &str, code_ids: &BTreeSet<String>, is_uploaded: impl Fn(&str) -> bool) -> Result<()> {
    let Some(code) = code_ids.iter().find(|code| !is_uploaded(code)) else { return Ok(()) };
    Err(Error::refused(format!("{owner} has uploaded no code {code}, or it has expired; upload it again with --code")))
}

impl NewTask {
    /// Checks the number of replicas, the size of the spec and the grace period against the server's limits.
    pub fn check_within_limits(&self, limits: &Limits) -> Result<()> {
        let spec = self.spec.message();
        let replicas = self.demand.requested.replicas;
        let too_many_replicas = || format!("{replicas} replicas are more than the limit of {}", limits.replicas);
        require(replicas <= limits.replicas, too_many_replicas)
            .at_field(format_args!("spec.{}", spec.framework_name().unwrap_or("roles")))?;

        check_spec_size(spec, limits).at_field("spec")?;

        let too_long = || format!("is more than the limit of {}", format_duration(limits.grace_period));
        require(self.spec.grace_period() <= limits.grace_period, too_long).at_field("spec.grace_period")
    }

    /// Refuses a task whose checkpoints would be lost with its replicas. `is_on_storage` tells whether the files at a
    /// path outlive the replicas.
    pub fn check_checkpoints_are_kept(&self, is_on_storage: impl Fn(&str) -> bool) -> Result<()> {
        let Some(folder) = self.spec.message().checkpoint_folder().filter(|folder| !is_on_storage(folder)) else {
            return Ok(());
        };
        let remedy = if self.inputs.home.is_some() {
            "Put it in /job, or on a mount"
        } else {
            "Put it on a mount, or have an admin give the virtual cluster a home storage"
        };
        let problem = format!("{} is on no storage, so the checkpoints would be lost. {remedy}", quoted(&folder));
        Err(Error::invalid("spec.checkpoint_dir", problem))
    }

    /// Refuses a task that needs more than `capacity`, the total resources of the machine on which the local launcher
    /// runs tasks.
    pub fn check_fits_machine(&self, capacity: ResourceAmount) -> Result<()> {
        let needed = self.demand.requested;
        let Some(resource) = needed.first_lacking_resource(capacity) else { return Ok(()) };
        let [needed, available] = [needed, capacity].map(|amount| resource.format_with_unit(amount.get(resource)));
        let remedy = match resource {
            ResourceDimension::Replicas => "raise local.max_replicas in the server's configuration",
            _ => "start the server with --local-gpus",
        };
        let problem = format!("this task could never start: it needs {needed}, and this machine has {available}");
        let message = format!("{problem}. Ask for fewer, or {remedy}");
        Err(Error::Refused { reason: Reason::ExceedsCapacity, message })
    }
}
