//! This loop stops a running trial of a search once the trial has lost a comparison with the other trials.
//! `domain::artifacts::early_stopping` has the rule.
//!
//! Each comparison is stored before the trial is stopped, and is never made again. So a server that restarts in between
//! comes to the same decision, however many trials have reached the rung since.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{
    control::{Controller, RetryBackoff},
    domain::{Result, artifacts::early_stopping::EarlyStoppingRule, base::id::TaskId, lifecycle::TaskChange},
    proto::Task,
};

/// The least time between two looks at a trial's reports, which bounds the cost of a trial that prints all the time.
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The most time between two looks. A report that comes through ReportProgress adds nothing to the trial's log.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Compares the trial whenever its log has grown, and stops the trial if it loses. Runs until it is dropped, or until
/// it has stopped the trial.
pub async fn run(control: Arc<Controller>, id: TaskId) {
    let mut retry = RetryBackoff::default();
    while let Err(error) = stop_trial_once_it_loses(&control, id).await {
        sleep(retry.delay_after_failure("compare a trial with the others", &error)).await;
    }
}

async fn stop_trial_once_it_loses(control: &Controller, id: TaskId) -> Result<()> {
    let mut log_appends = control.store.subscribe_to_log(id);
    let task = control.store.get_task(id).await?;
    loop {
        if let Some(message) = compare_trial(control, &task).await? {
            return control.store.apply_change(id, TaskChange::StopEarly { message }).await.map(drop);
        }
        sleep(MIN_CHECK_INTERVAL).await;
        let _ = timeout(MAX_CHECK_INTERVAL, log_appends.notified()).await;
    }
}

/// Compares the task at each rung that it has reached, if it is a trial with early stopping. Returns the message for
/// the owner if the trial has lost.
pub async fn compare_trial(control: &Controller, task: &Task) -> Result<Option<String>> {
    let Some(rule) = EarlyStoppingRule::for_trial(task) else { return Ok(None) };
    let (Ok(trial), Ok(sweep)) = (task.id.parse(), task.sweep_id.parse()) else { return Ok(None) };

    let mut result = control.store.last_rung_result(trial).await?;
    loop {
        if let Some(lost) = result.filter(|result| !rule.passes(result)) {
            return Ok(Some(rule.explain_stop(&lost)));
        }
        let Some(step) = rule.next_rung(result.as_ref()) else { return Ok(None) };
        result = control.store.record_rung_result(trial, task.rerun_of.parse().ok(), sweep, &rule, step).await?;
        if result.is_none() {
            return Ok(None);
        }
    }
}
