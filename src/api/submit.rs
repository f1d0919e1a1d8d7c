//! Submitting a task of any kind.

use jiff::Timestamp;
use prost::Message;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Permit},
        error::{AtField, require},
        id::TaskId,
        lifecycle,
        quantity::format_bytes,
        spec::check_line,
        submit::{NewTask, Proposal},
        time::format_duration,
    },
    proto::{Reason, Task, TaskKind, TaskSpec},
    store::Submission,
};

impl Api {
    /// The task that `submit` would make, without an id or a state.
    pub(super) fn validate(&self, caller: &Caller, kind: TaskKind, sent: &TaskSpec) -> Result<Task> {
        Ok(lifecycle::outline(kind, caller.user(), &self.resolve(caller, None, kind, sent)?.subject().spec))
    }

    pub(super) async fn submit(
        &self,
        caller: &Caller,
        kind: TaskKind,
        sent: &TaskSpec,
        request_id: &str,
    ) -> Result<Task> {
        let submitted = async {
            check_line(request_id, 128).at("request_id")?;
            let permit = self.resolve(caller, Some(TaskId(uuid::Uuid::new_v4())), kind, sent)?;
            self.store.submit(Submission::new(permit, request_id, sent)).await
        };
        let refusal = match submitted.await {
            Err(error) if error.is_refusal() => error,
            outcome => return outcome,
        };
        // A repeat gets its task even if the rules have changed since, as long as its owner may see that.
        if !request_id.is_empty()
            && check_line(request_id, 128).is_ok()
            && let Some(earlier) = self.store.repeated(caller, request_id, kind, sent).await?
            && let Ok(permit) = caller.may_read(&earlier)
        {
            return self.store.task(&permit).await;
        }
        self.audited(caller.deed_in(caller.vc_named_by(sent), "a new task".into()), Err(refusal)).await
    }

    fn resolve(&self, caller: &Caller, id: Option<TaskId>, kind: TaskKind, sent: &TaskSpec) -> Result<Permit<NewTask>> {
        self.check_size(sent).at("spec")?;
        let permit = caller.may_submit(&Proposal {
            id,
            kind,
            sent,
            image: self.images.helper.as_deref(),
            now: Timestamp::now(),
        })?;
        let NewTask { spec, supplies, .. } = permit.subject();
        self.check_size(spec.message()).at("spec")?;
        let longest = self.limits.grace_period;
        require(spec.grace_period() <= longest, || format!("is more than the limit of {}", format_duration(longest)))
            .at("spec.grace_period")?;
        self.launcher.check(supplies).map_err(Error::refused)?;
        match self.fixed_capacity.as_ref().and_then(|capacity| capacity.excess(spec.need(), "")) {
            Some(excess) => Err(Error::Refused {
                reason: Reason::ExceedsCapacity,
                message: format!(
                    "this task could never start: {excess}. Ask for fewer, or start the server with --local-gpus"
                ),
            }),
            None => Ok(permit),
        }
    }

    pub(super) fn check_size(&self, spec: &TaskSpec) -> Result<(), String> {
        let (size, limit) = (spec.encoded_len() as u64, self.limits.spec_size);
        require(size <= limit, || format!("it has {size} bytes, more than the limit of {}", format_bytes(limit)))
    }
}
