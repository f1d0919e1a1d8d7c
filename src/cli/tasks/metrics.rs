//! Implements `yard metrics` and `yard checkpoints`, which show what jobs have reported.
//!
//! A job reports metrics and checkpoints by printing report lines such as [`EXAMPLE_REPORT_LINE`]. For a sweep, which
//! is a set of jobs submitted together, `yard metrics` ranks the jobs.

use std::process::ExitCode;

use futures::{StreamExt, TryStreamExt, stream};
use prost_reflect::SerializeOptions;
use serde_json::json;

use super::{sweep, sweep::TaskOrSweep};
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result, all_pages,
        output::{
            chart::{draw_chart, format_metric_value},
            print,
            print::{
                FULL_TIME_FORMAT, abbreviate_id, display_or_blank, format_local_time, format_table,
                sanitize_for_terminal,
            },
        },
    },
    domain::quoted,
    proto::*,
};

const EXAMPLE_REPORT_LINE: &str = r#"YARD_REPORT {"step": 1, "metrics": {"loss": 0.5}}"#;
/// The most metrics that are drawn as charts. A job with more metrics gets only the table.
const MAX_CHARTS: usize = 4;

/// The arguments of `yard metrics`.
#[derive(clap::Args)]
pub struct MetricsArgs {
    /// The id of a job or a sweep, or its first four or more characters
    id: String,
    /// The metric's name [default: for a job, all its metrics; for a sweep, its only metric, or else `loss`]
    name: Option<String>,
    /// For a sweep, rank the job with the highest last value first, instead of the lowest
    #[arg(long)]
    highest: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// Builds the error for a metric that was never reported. The message lists the metrics that were reported.
fn unknown_metric_error<'a>(name: &str, reported_names: impl IntoIterator<Item = &'a String>) -> CliError {
    let reported_names = Vec::from_iter(reported_names.into_iter().map(String::as_str)).join(", ");
    CliError::Message(match reported_names.as_str() {
        "" => format!("no metrics have been reported; a job prints lines such as {EXAMPLE_REPORT_LINE}"),
        _ => format!("there is no metric {}; name one of {reported_names}", quoted(name)),
    })
}

/// Returns a notice of how many of a job's report lines the server refused, or `None` if it refused none.
pub async fn refused_reports_notice(client: &ApiClient, task: &Task) -> Result<Option<String>> {
    if task.kind() != TaskKind::Job || task.attempts.is_empty() {
        return Ok(None);
    }
    let request = ListMetricsRequest { id: task.id.clone(), page_size: 1, ..ListMetricsRequest::default() };
    let reply = client.check_reply(client.jobs().list_metrics(request).await)?;
    let count = reply.refused_reports;
    Ok((count > 0).then(|| {
        format!("Refused reports: {count}. The last refusal: {}.", sanitize_for_terminal(&reply.last_refusal))
    }))
}

/// Fetches the metric `name` of a job, or all the job's metrics, with at most `max_points` points each. A `max_points`
/// of 0 means all points.
async fn fetch_metric_series(
    client: &ApiClient,
    id: &str,
    name: Option<&String>,
    max_points: i32,
) -> Result<Vec<MetricSeries>> {
    let mut jobs = client.jobs();
    let names = Vec::from_iter(name.cloned());
    let pages = all_pages!(
        client,
        jobs.list_metrics(ListMetricsRequest { id: id.to_owned(), names: names, max_points: max_points }),
        series
    );

    // A long series is split across pages.
    let mut merged = Vec::<MetricSeries>::new();
    for part in pages.series {
        match merged.last_mut().filter(|last| last.name == part.name) {
            Some(last) => last.points.extend(part.points),
            None => merged.push(part),
        }
    }
    Ok(merged)
}

/// Returns the metric names of the first job that has reported any.
async fn first_reported_metric_names(client: &ApiClient, jobs: impl Iterator<Item = &Task>) -> Result<Vec<String>> {
    for job in jobs.filter(|job| !job.attempts.is_empty()) {
        let names =
            Vec::from_iter(fetch_metric_series(client, &job.id, None, 1).await?.into_iter().map(|series| series.name));
        if !names.is_empty() {
            return Ok(names);
        }
    }
    Ok(Vec::new())
}

impl MetricsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        match sweep::find_task_or_sweep(client, &self.id).await? {
            TaskOrSweep::Task(job) => {
                refused_reports_notice(client, &job).await?.iter().for_each(print::stderr_line);
                self.print_job_metrics(client, &job.id).await
            }
            TaskOrSweep::Sweep(sweep) => self.print_sweep_ranking(client, sweep.id).await,
        }
    }

    async fn print_job_metrics(&self, client: &ApiClient, id: &str) -> Result<ExitCode> {
        let columns = usize::from(console::Term::stdout().size().1).clamp(40, 120) - 14;
        // Each character of a chart has two columns of dots, and so shows two points.
        let max_points = if self.global_flags.is_json() { 0 } else { 2 * columns as i32 };
        let series = fetch_metric_series(client, id, self.name.as_ref(), max_points).await?;
        if series.is_empty() && (self.name.is_some() || !self.global_flags.is_json()) {
            let reported = fetch_metric_series(client, id, None, 1).await?;
            let name = self.name.as_deref().unwrap_or_default();
            return Err(unknown_metric_error(name, reported.iter().map(|series| &series.name)));
        }

        let reply = ListMetricsResponse { series, ..ListMetricsResponse::default() };
        self.global_flags.print_reply(&reply, |reply| format_charts_and_table(&reply.series, columns))
    }

    /// Returns the name of the metric to rank by: the name that the user gave, or else the name of the jobs' only
    /// metric, or else `loss`.
    async fn ranking_metric_name(&self, client: &ApiClient, jobs: &[Task]) -> Result<String> {
        if let Some(name) = &self.name {
            return Ok(name.clone());
        }
        match first_reported_metric_names(client, jobs.iter()).await?.as_slice() {
            [only_name] => Ok(only_name.clone()),
            _ => Ok("loss".into()),
        }
    }

    /// Prints the jobs of a sweep, ranked by the last value of one metric.
    async fn print_sweep_ranking(&self, client: &ApiClient, sweep_id: String) -> Result<ExitCode> {
        let mut service = client.jobs();
        let filter = Some(TaskFilter { sweep_id, ..TaskFilter::default() });
        let newest_first = all_pages!(client, service.list_jobs(ListJobsRequest { filter: filter }), jobs).jobs;
        let jobs = Vec::from_iter(newest_first.into_iter().rev().filter_map(|job| job.task));

        let name = &self.ranking_metric_name(client, &jobs).await?;
        let with_series =
            async |job: Task| fetch_metric_series(client, &job.id, Some(name), 1).await.map(|series| (job, series));
        let series_by_job: Vec<_> = stream::iter(jobs).map(with_series).buffered(4).try_collect().await?;
        if series_by_job.iter().all(|(_, series)| series.is_empty()) {
            let reported_names = first_reported_metric_names(client, series_by_job.iter().map(|(job, _)| job)).await?;
            return Err(unknown_metric_error(name, &reported_names));
        }

        let last_point = |series: &[MetricSeries]| series.first().and_then(|series| series.points.last().copied());
        let mut ranking = Vec::from_iter(series_by_job.iter().map(|(job, series)| (job, last_point(series))));
        self.sort_best_first(&mut ranking);
        if self.global_flags.is_json() {
            print_ranking_as_json(&ranking)?;
        } else {
            self.print_ranking_as_text(name, &ranking)?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Sorts jobs by their last value, in three groups: the jobs that have a value and have succeeded, then the other
    /// jobs that have a value, and last the jobs with no value. Within each group, NaN comes after all numbers.
    fn sort_best_first(&self, ranking: &mut [JobWithLastPoint]) {
        let sort_key = |(job, point): &JobWithLastPoint| {
            let number = point
                .map(|point| if self.highest { -point.value } else { point.value })
                .filter(|value| !value.is_nan());
            let group = (point.is_none(), !has_succeeded(job), number.is_none());
            (group, number.unwrap_or(0.0))
        };
        ranking.sort_by(|left, right| {
            let (left_group, left_number) = sort_key(left);
            let (right_group, right_number) = sort_key(right);
            left_group.cmp(&right_group).then(left_number.total_cmp(&right_number))
        });
    }

    /// Prints the ranking as a table, and names the best job. Only a job that has succeeded gets a rank.
    fn print_ranking_as_text(&self, name: &str, ranking: &[JobWithLastPoint]) -> std::io::Result<()> {
        let row = |(index, &(job, point)): (usize, &JobWithLastPoint)| {
            let rank = match point {
                Some(_) if has_succeeded(job) => (index + 1).to_string(),
                Some(_) => "-".into(),
                None => String::new(),
            };
            let step = display_or_blank(point.map(|point| point.step));
            let [value, low, high] =
                point.map(|point| [point.value, point.low, point.high].map(format_metric_value)).unwrap_or_default();
            [rank, abbreviate_id(&job.id).into(), job.name.clone(), job.state().as_str().into(), step, value, low, high]
        };
        let header = ["RANK", "ID", "NAME", "STATE", "STEP", "LAST", "LOW", "HIGH"];
        print::stdout_line(format_table(header, ranking.iter().enumerate().map(row)))?;

        if let Some((job, Some(point))) = ranking.first()
            && has_succeeded(job)
            && !point.value.is_nan()
        {
            let direction = if self.highest { "highest" } else { "lowest" };
            let best = format!(
                "Best: {} ({}), with the {direction} last {name}, {}.",
                job.name,
                abbreviate_id(&job.id),
                format_metric_value(point.value)
            );
            print::stdout_line(format_args!("\n{}", sanitize_for_terminal(&best)))?;
        }
        if ranking.iter().any(|(job, point)| point.is_some() && !has_succeeded(job)) {
            print::stderr_line(
                "A job with - for its rank has not succeeded, so its value is not final and cannot be the best.",
            );
        }
        Ok(())
    }
}

/// A job of a sweep, with the last point that it reported for the ranking's metric.
type JobWithLastPoint<'a> = (&'a Task, Option<MetricPoint>);

fn has_succeeded(job: &Task) -> bool {
    job.state() == TaskState::Succeeded
}

fn print_ranking_as_json(ranking: &[JobWithLastPoint]) -> std::io::Result<()> {
    for (job, point) in ranking {
        let point = point.map(|point| to_json(&point, &SerializeOptions::new())).transpose()?;
        let line = json!({"id": job.id, "name": job.name, "state": job.state().as_str_name(), "last": point});
        print::stdout_line(line)?;
    }
    Ok(())
}

/// Formats a chart of each metric, unless there are more than [`MAX_CHARTS`], and then a table of all the metrics.
fn format_charts_and_table(all_series: &[MetricSeries], columns: usize) -> String {
    let mut text = String::new();
    if all_series.len() <= MAX_CHARTS {
        for series in all_series {
            text +=
                &format!("{}\n{}\n\n", sanitize_for_terminal(&series.name), draw_chart(&series.points, columns, 12));
        }
    }
    let header = ["NAME", "STEP", "LAST", "LOW", "HIGH", "POINTS", "REDUCE"];
    text + &format_table(header, all_series.iter().map(series_row))
}

fn series_row(series: &MetricSeries) -> [String; 7] {
    let last = series.points.last().copied().unwrap_or_default();
    let low = series.points.iter().map(|point| point.low).fold(f64::NAN, f64::min);
    let high = series.points.iter().map(|point| point.high).fold(f64::NAN, f64::max);
    [
        series.name.clone(),
        last.step.to_string(),
        format_metric_value(last.value),
        format_metric_value(low),
        format_metric_value(high),
        series.total_points.to_string(),
        series.reduce.clone(),
    ]
}

/// The arguments of `yard checkpoints`.
#[derive(clap::Args)]
pub struct CheckpointsArgs {
    /// The job's id, or its first four or more characters
    id: String,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl CheckpointsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut jobs = client.jobs();
        let reply =
            all_pages!(client, jobs.list_checkpoints(ListCheckpointsRequest { id: self.id.clone() }), checkpoints);
        if reply.checkpoints.is_empty() && !self.global_flags.is_json() {
            print::stderr_line(
                "No checkpoint is reported. The job's checkpoint_dir is listed only before a retry or a resume.",
            );
        }

        let row = |checkpoint: &Checkpoint| {
            let status = if checkpoint.reported { "reported" } else { "unreported" };
            [
                display_or_blank(checkpoint.step),
                checkpoint.attempt.to_string(),
                status.into(),
                format_local_time(checkpoint.time, FULL_TIME_FORMAT),
                checkpoint.path.clone(),
            ]
        };
        self.global_flags.print_reply(&reply, |reply| {
            format_table(["STEP", "ATTEMPT", "STATUS", "TIME", "PATH"], reply.checkpoints.iter().map(row))
        })
    }
}
