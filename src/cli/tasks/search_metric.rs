//! Warns of a search whose `metric` no trial has reported. The name is then probably misspelt, and the search has
//! neither ranked nor stopped any trial.

use crate::{
    cli::{ApiClient, CliError, Result, all_pages, client::metric_series::unknown_metric_error, output::print},
    proto::{ListTrialsRequest, Sweep},
};

/// Prints the warning for a sweep that has ended, if the sweep is such a search. A failed check prints nothing, because
/// it must not change the outcome of waiting for the sweep.
pub async fn warn_if_no_trial_reported_metric(client: &ApiClient, sweep: &Sweep) {
    if sweep.succeeded > 0
        && let Ok(Some(problem)) = find_unreported_metric(client, sweep).await
    {
        let problem = print::sanitize_for_terminal(&problem.to_string());
        print::stderr_line(format_args!("warning: no trial reported search.metric: {problem}"));
    }
}

/// Returns the error that names the metrics which were reported instead of the search's metric.
async fn find_unreported_metric(client: &ApiClient, sweep: &Sweep) -> Result<Option<CliError>> {
    let newest_job = client.newest_job_of_sweep(&sweep.id).await?;
    let Some(metric) = newest_job.and_then(|job| job.spec?.search?.metric) else { return Ok(None) };

    let mut jobs = client.jobs();
    let trials = all_pages!(
        client,
        jobs.list_trials(ListTrialsRequest { sweep_id: sweep.id.clone(), metric: metric.clone() }),
        trials
    )
    .trials;
    if trials.iter().any(|trial| trial.last_point.is_some()) {
        return Ok(None);
    }
    Ok(Some(unknown_metric_error(client, &metric, trials.iter().map(|trial| &trial.id)).await))
}
