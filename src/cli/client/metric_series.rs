//! Fetches the metrics that a job has reported. A job reports them by printing lines such as [`EXAMPLE_REPORT_LINE`].

use crate::{
    cli::{ApiClient, CliError, Result, all_pages},
    domain::quoted,
    proto::{ListMetricsRequest, MetricSeries},
};

const EXAMPLE_REPORT_LINE: &str = r#"YARD_REPORT {"step": 1, "metrics": {"loss": 0.5}}"#;

/// Builds the error for a metric that none of the jobs `ids` has reported. The message lists the metrics of the first
/// job that has any.
pub async fn unknown_metric_error(client: &ApiClient, name: &str, ids: impl Iterator<Item = &String>) -> CliError {
    for id in ids {
        match fetch_metric_series(client, id, None, 1).await {
            Ok(reported) if reported.is_empty() => {}
            Ok(reported) => {
                let names = Vec::from_iter(reported.iter().map(|series| series.name.as_str())).join(", ");
                return CliError::Message(format!("there is no metric {}; name one of {names}", quoted(name)));
            }
            Err(error) => return error,
        }
    }
    CliError::Message(format!("no metrics have been reported; a job prints lines such as {EXAMPLE_REPORT_LINE}"))
}

/// Fetches the metric `name` of a job, or all the job's metrics, with at most `max_points` points each.
pub async fn fetch_metric_series(
    client: &ApiClient,
    id: &str,
    name: Option<&String>,
    max_points: i32,
) -> Result<Vec<MetricSeries>> {
    let mut jobs = client.jobs();
    let names = Vec::from_iter(name.cloned());
    let reply = all_pages!(
        client,
        jobs.list_metrics(ListMetricsRequest { id: id.to_owned(), names: names, max_points: max_points }),
        series
    );
    Ok(reply.series)
}
