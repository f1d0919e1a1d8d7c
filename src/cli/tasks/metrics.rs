//! `yard metrics` and `yard checkpoints`.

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
/// Without a name, more than these are only listed.
const MAX_CHARTS: usize = 4;

#[derive(clap::Args)]
pub struct MetricsArgs {
    /// The id of a job or a sweep, or its first four or more characters
    id: String,
    /// The metric [default: for a job, all; for a sweep, its only one, or else `loss`]
    name: Option<String>,
    /// For a sweep: the highest last value is the best, and not the lowest
    #[arg(long)]
    highest: bool,
    #[command(flatten)]
    pub common: GlobalFlags,
}

fn unknown_metric_error<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> CliError {
    let known = Vec::from_iter(known.into_iter().map(String::as_str)).join(", ");
    CliError::Message(match known.as_str() {
        "" => format!("no metrics have been reported; a job prints lines such as {EXAMPLE_REPORT_LINE}"),
        _ => format!("there is no metric {}; name one of {known}", quoted(name)),
    })
}

/// A sentence about the job's refused reports, if it has any.
pub async fn refused_reports_notice(client: &ApiClient, task: &Task) -> Result<Option<String>> {
    if task.kind() != TaskKind::Job || task.attempts.is_empty() {
        return Ok(None);
    }
    let request = ListMetricsRequest { id: task.id.clone(), page_size: 1, ..ListMetricsRequest::default() };
    let reply = client.check_reply(client.jobs().list_metrics(request).await)?;
    let count = reply.refused_reports;
    Ok((count > 0)
        .then(|| format!("Refused reports: {count}. The last: {}.", sanitize_for_terminal(&reply.last_refusal))))
}

/// With `max_points` of 0, all points.
async fn fetch_metric_series(
    client: &ApiClient,
    id: &str,
    names: Option<&String>,
    max_points: i32,
) -> Result<Vec<MetricSeries>> {
    let (mut jobs, names) = (client.jobs(), Vec::from_iter(names.cloned()));
    let pages = all_pages!(
        client,
        jobs.list_metrics(ListMetricsRequest { id: id.to_owned(), names: names, max_points: max_points }),
        series
    );
    let mut whole = Vec::<MetricSeries>::new();
    for part in pages.series {
        match whole.last_mut().filter(|last| last.name == part.name) {
            Some(last) => last.points.extend(part.points),
            None => whole.push(part),
        }
    }
    Ok(whole)
}

/// Those of the first job that has any.
async fn first_reported_metric_names(client: &ApiClient, jobs: impl Iterator<Item = &Task>) -> Result<Vec<String>> {
    for job in jobs.filter(|job| !job.attempts.is_empty()) {
        let names = Vec::from_iter(fetch_metric_series(client, &job.id, None, 1).await?.into_iter().map(|it| it.name));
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
        let found = fetch_metric_series(
            client,
            id,
            self.name.as_ref(),
            if self.common.is_json() { 0 } else { 2 * columns as i32 },
        )
        .await?;
        if found.is_empty() && (self.name.is_some() || !self.common.is_json()) {
            let known = fetch_metric_series(client, id, None, 1).await?;
            return Err(unknown_metric_error(
                self.name.as_deref().unwrap_or_default(),
                known.iter().map(|it| &it.name),
            ));
        }
        self.common.print_reply(
            &ListMetricsResponse { series: found, ..ListMetricsResponse::default() },
            |ListMetricsResponse { series, .. }| {
                let drawn = series.iter().filter(|_| series.len() <= MAX_CHARTS);
                let curves = String::from_iter(drawn.map(|it| {
                    format!("{}\n{}\n\n", sanitize_for_terminal(&it.name), draw_chart(&it.points, columns, 12))
                }));
                let row = |it: &MetricSeries| {
                    let last = it.points.last().copied().unwrap_or_default();
                    let (low, high) = it
                        .points
                        .iter()
                        .fold((f64::NAN, f64::NAN), |(low, high), point| (low.min(point.low), high.max(point.high)));
                    [
                        it.name.clone(),
                        last.step.to_string(),
                        format_metric_value(last.value),
                        format_metric_value(low),
                        format_metric_value(high),
                        it.total_points.to_string(),
                        it.reduce.clone(),
                    ]
                };
                curves
                    + &format_table(["NAME", "STEP", "LAST", "LOW", "HIGH", "POINTS", "REDUCE"], series.iter().map(row))
            },
        )
    }

    async fn ranking_metric_name(&self, client: &ApiClient, jobs: &[Task]) -> Result<String> {
        let Some(name) = &self.name else {
            let only = <[String; 1]>::try_from(first_reported_metric_names(client, jobs.iter()).await?);
            return Ok(only.map_or("loss".into(), |[only]| only));
        };
        Ok(name.clone())
    }

    /// By each job's last value. Only a job that has succeeded has a rank, and the others follow those. NaN comes after
    /// all numbers, and a job with no value last.
    async fn print_sweep_ranking(&self, client: &ApiClient, sweep_id: String) -> Result<ExitCode> {
        let (mut jobs, filter) = (client.jobs(), Some(TaskFilter { sweep_id, ..TaskFilter::default() }));
        let listed = all_pages!(client, jobs.list_jobs(ListJobsRequest { filter: filter }), jobs).jobs;
        let listed = Vec::from_iter(listed.into_iter().rev().filter_map(|job| job.task));
        let name = &self.ranking_metric_name(client, &listed).await?;
        let with_series =
            async |job: Task| fetch_metric_series(client, &job.id, Some(name), 1).await.map(|series| (job, series));
        let all: Vec<_> = stream::iter(listed).map(with_series).buffered(4).try_collect().await?;
        if all.iter().all(|(_, series)| series.is_empty()) {
            return Err(unknown_metric_error(
                name,
                &first_reported_metric_names(client, all.iter().map(|(job, _)| job)).await?,
            ));
        }
        let last = |series: &[MetricSeries]| series.first().and_then(|it| it.points.last().copied());
        let mut ranked = Vec::from_iter(all.iter().map(|(job, series)| (job, last(series))));
        let key = |point: Option<MetricPoint>| {
            let value = point
                .map(|point| if self.highest { -point.value } else { point.value })
                .filter(|value| !value.is_nan());
            ((point.is_none(), value.is_none()), value.unwrap_or(0.0))
        };
        ranked.sort_by(|a, b| key(a.1).0.cmp(&key(b.1).0).then(key(a.1).1.total_cmp(&key(b.1).1)));
        let has_succeeded = |job: &Task| job.state() == TaskState::Succeeded;
        ranked.sort_by_key(|(job, point)| (point.is_none(), !has_succeeded(job)));
        if self.common.is_json() {
            for (job, point) in ranked {
                let point = point
                    .map(|point| to_json(&point, &SerializeOptions::new()))
                    .transpose()
                    .map_err(std::io::Error::from)?;
                print::stdout_line(
                    json!({"id": job.id, "name": job.name, "state": job.state().as_str_name(), "last": point}),
                )?;
            }
            return Ok(ExitCode::SUCCESS);
        }
        let row = |(rank, &(job, point)): (usize, &(&Task, Option<MetricPoint>))| {
            let [value, low, high] =
                point.map(|point| [point.value, point.low, point.high].map(format_metric_value)).unwrap_or_default();
            let rank =
                point.map(|_| if has_succeeded(job) { (rank + 1).to_string() } else { "-".into() }).unwrap_or_default();
            let step = display_or_blank(point.map(|point| point.step));
            [rank, abbreviate_id(&job.id).into(), job.name.clone(), job.state().as_str().into(), step, value, low, high]
        };
        print::stdout_line(format_table(
            ["RANK", "ID", "NAME", "STATE", "STEP", "LAST", "LOW", "HIGH"],
            ranked.iter().enumerate().map(row),
        ))?;
        if let Some((job, Some(point))) =
            ranked.first().filter(|(job, point)| has_succeeded(job) && point.is_some_and(|point| !point.value.is_nan()))
        {
            let way = if self.highest { "highest" } else { "lowest" };
            print::stdout_line(format_args!(
                "\n{}",
                sanitize_for_terminal(&format!(
                    "Best: {} ({}), with the {way} last {name}, {}.",
                    job.name,
                    abbreviate_id(&job.id),
                    format_metric_value(point.value)
                ))
            ))?;
        }
        if ranked.iter().any(|(job, point)| point.is_some() && !has_succeeded(job)) {
            print::stderr_line(
                "A job with - for its rank has not succeeded, so its value is not final and cannot be the best.",
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct CheckpointsArgs {
    /// The job's id, or its first four or more characters
    id: String,
    #[command(flatten)]
    pub common: GlobalFlags,
}

impl CheckpointsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut jobs = client.jobs();
        let all =
            all_pages!(client, jobs.list_checkpoints(ListCheckpointsRequest { id: self.id.clone() }), checkpoints);
        if all.checkpoints.is_empty() && !self.common.is_json() {
            print::stderr_line("None is reported. Its checkpoint_dir is listed only before a retry or a resume.");
        }
        let row = |it: &Checkpoint| {
            let known = if it.reported { "reported" } else { "unreported" };
            [
                display_or_blank(it.step),
                it.attempt.to_string(),
                known.into(),
                format_local_time(it.time, FULL_TIME_FORMAT),
                it.path.clone(),
            ]
        };
        self.common.print_reply(&all, |all| {
            format_table(["STEP", "ATTEMPT", "STATUS", "TIME", "PATH"], all.checkpoints.iter().map(row))
        })
    }
}
