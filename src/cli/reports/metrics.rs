//! Implements `yard metrics`, which charts or exports the metrics of jobs. For a sweep, which is a set of jobs
//! submitted together, it prints the ranking that `ranking.rs` makes.

use std::{process::ExitCode, time::Duration};

use console::Term;

use super::{
    metric_export,
    ranking::{Ranking, RankingFlags},
};
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        client::{
            is_retryable,
            metric_series::{fetch_metric_series, unknown_metric_error},
        },
        output::{
            chart::{MAX_CHART_LINES, draw_chart, format_metric_value},
            print,
            print::{abbreviate_id, format_table, sanitize_for_terminal},
        },
        tasks::{
            inspect::refused_reports_notice,
            sweep::{TaskOrSweep, find_task_or_sweep},
        },
    },
    domain::excerpt,
    proto::{MetricSeries, Task},
};

/// The most metrics of one job that are drawn as charts. A job with more metrics gets only the table.
const MAX_CHARTS: usize = 4;
const CHART_ROWS: usize = 12;
const FOLLOW_INTERVAL: Duration = Duration::from_secs(2);

/// The arguments of `yard metrics`.
#[derive(clap::Args)]
#[command(override_usage = "yard metrics [OPTIONS] <ID> [NAME]\n       yard metrics [OPTIONS] <ID> <ID>... <NAME>")]
pub struct MetricsArgs {
    /// The name or id of one sweep, or of one or more jobs, and then the metric's name. Several jobs are drawn on one
    /// chart [default metric: for a job, all; for a sweep, that of its search, or its only metric, or else `loss`]
    #[arg(required = true, value_name = "ID")]
    words: Vec<String>,
    /// Draw again whenever a value changes, until the jobs have ended
    #[arg(short, long, conflicts_with_all = ["csv", "output"])]
    follow: bool,
    /// Print CSV: a row for each point of a job, or for each job of a sweep with its parameters
    #[arg(long, conflicts_with = "output")]
    csv: bool,
    #[command(flatten)]
    ranking: RankingFlags,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// A job with the metrics that were asked for.
struct JobMetrics {
    job: Task,
    series: Vec<MetricSeries>,
}

/// What the command shows.
enum MetricsView {
    Jobs(Vec<JobMetrics>),
    Sweep(Ranking),
}

/// Returns the width of a chart's plot area in characters.
fn chart_columns() -> usize {
    usize::from(Term::stdout().size().1).clamp(40, 120) - 14
}

impl MetricsArgs {
    /// Returns the words that name jobs or a sweep, and the metric's name if one was given.
    fn ids_and_metric(&self) -> (&[String], Option<&String>) {
        match &self.words[..] {
            [ids @ .., metric] if !ids.is_empty() => (ids, Some(metric)),
            ids => (ids, None),
        }
    }

    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let (ids, metric) = self.ids_and_metric();
        let is_text = !self.csv && !self.global_flags.is_json();
        if is_text && ids.len() > MAX_CHART_LINES {
            return Err(CliError::Message(format!(
                "a chart shows at most {MAX_CHART_LINES} jobs; for more, add --csv"
            )));
        }
        let mut targets = Vec::new();
        for id in ids {
            let target = find_task_or_sweep(client, id).await?;
            match &target {
                TaskOrSweep::Task(job) => {
                    refused_reports_notice(client, job).await?.iter().for_each(print::stderr_line)
                }
                TaskOrSweep::Sweep(_) if ids.len() > 1 => {
                    return Err(CliError::Message(format!("{id} is a sweep; name one sweep, or several jobs")));
                }
                TaskOrSweep::Sweep(_) => {}
            }
            targets.push(target);
        }

        let jobs = Vec::from_iter(targets.iter().filter_map(TaskOrSweep::as_task));
        if !is_text && !jobs.is_empty() {
            return self.export_points(client, &jobs).await;
        }

        let view = if self.follow {
            self.follow_view(client, &targets).await?
        } else {
            self.fetch_view(client, &targets).await?
        };
        if !view.has_values() && self.is_empty_result_an_error() {
            return Err(match &view {
                MetricsView::Jobs(_) => self.no_values_error(client, metric, jobs.iter().map(|job| &job.id)).await,
                MetricsView::Sweep(Ranking { metric, trials, .. }) => {
                    self.no_values_error(client, Some(metric), trials.iter().map(|trial| &trial.id)).await
                }
            });
        }
        match view {
            _ if self.follow => {}
            MetricsView::Sweep(ranking) if self.csv => ranking.print_csv()?,
            MetricsView::Sweep(ranking) if self.global_flags.is_json() => ranking.print_json()?,
            view => {
                print::stdout_line(view.format_text())?;
                if let MetricsView::Sweep(ranking) = view {
                    ranking.unranked_note().iter().for_each(print::stderr_line);
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Finding no values is an error, except with `-o json` and no metric's name, which prints an empty reply.
    fn is_empty_result_an_error(&self) -> bool {
        let (_, metric) = self.ids_and_metric();
        metric.is_some() || !self.global_flags.is_json()
    }

    /// Prints every point of `jobs` as CSV or JSON.
    async fn export_points(&self, client: &ApiClient, jobs: &[&Task]) -> Result<ExitCode> {
        let (_, metric) = self.ids_and_metric();
        if self.is_empty_result_an_error() && !metric_export::has_any_point(client, jobs, metric).await? {
            return Err(self.no_values_error(client, metric, jobs.iter().map(|job| &job.id)).await);
        }
        if self.csv {
            metric_export::print_csv(client, jobs, metric).await?;
        } else {
            metric_export::print_json(client, jobs, metric).await?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Fetches the current state and values of `targets`, which are one sweep or several jobs.
    async fn fetch_view(&self, client: &ApiClient, targets: &[TaskOrSweep]) -> Result<MetricsView> {
        let (_, metric) = self.ids_and_metric();
        // Each character of a chart has two columns of dots, and so shows two points.
        let max_points = 2 * chart_columns() as i32;
        let mut jobs = Vec::new();
        for target in targets {
            match target {
                TaskOrSweep::Sweep(sweep) => {
                    return Ranking::fetch(client, &sweep.id, metric, self.ranking).await.map(MetricsView::Sweep);
                }
                TaskOrSweep::Task(job) => {
                    // The state is read first, so that the values of a job that has ended are complete.
                    let job = client.get_task(&job.id).await?;
                    jobs.push(JobMetrics {
                        series: fetch_metric_series(client, &job.id, metric, max_points).await?,
                        job,
                    });
                }
            }
        }
        Ok(MetricsView::Jobs(jobs))
    }

    /// Prints the view whenever it changes, and returns the last view once all its jobs have ended.
    async fn follow_view(&self, client: &ApiClient, targets: &[TaskOrSweep]) -> Result<MetricsView> {
        let mut printed_text = String::new();
        loop {
            match self.fetch_view(client, targets).await {
                Err(CliError::Rpc(status, _)) if is_retryable(&status) => print::report_connection_state(false),
                Err(error) => return Err(error),
                Ok(view) => {
                    print::report_connection_state(true);
                    let text = view.format_text();
                    if view.has_values() && text != printed_text {
                        if Term::stdout().is_term() {
                            Term::stdout().clear_screen()?;
                        }
                        print::stdout_line(format_args!("{text}\n"))?;
                        printed_text = text;
                    }
                    if view.has_ended() {
                        return Ok(view);
                    }
                }
            }
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
    }

    /// Builds the error which says that none of the jobs `ids` has reported `metric`.
    async fn no_values_error(
        &self,
        client: &ApiClient,
        metric: Option<&String>,
        ids: impl Iterator<Item = &String>,
    ) -> CliError {
        if let (_, Some(last_word)) = self.ids_and_metric()
            && find_task_or_sweep(client, last_word).await.is_ok()
        {
            return CliError::Message("name the metric after the jobs, as in `yard metrics ID ID loss`".into());
        }
        unknown_metric_error(client, metric.map_or("", String::as_str), ids).await
    }
}

impl MetricsView {
    fn has_values(&self) -> bool {
        match self {
            Self::Jobs(jobs) => jobs.iter().any(|metrics| !metrics.series.is_empty()),
            Self::Sweep(ranking) => ranking.trials.iter().any(|trial| trial.last_point.is_some()),
        }
    }

    fn has_ended(&self) -> bool {
        match self {
            Self::Jobs(jobs) => jobs.iter().all(|metrics| metrics.job.state().has_ended()),
            Self::Sweep(ranking) => ranking.trials.iter().all(|trial| trial.state().has_ended()),
        }
    }

    fn format_text(&self) -> String {
        match self {
            Self::Jobs(jobs) if jobs.len() == 1 => format_one_job(&jobs[0].series),
            Self::Jobs(jobs) => format_comparison(jobs),
            Self::Sweep(ranking) => ranking.format_text(),
        }
    }
}

/// Formats a chart of each metric, unless there are more than [`MAX_CHARTS`], and then a table of all the metrics.
fn format_one_job(all_series: &[MetricSeries]) -> String {
    let mut text = String::new();
    if all_series.len() <= MAX_CHARTS {
        for series in all_series {
            let chart = draw_chart(&[&series.points], chart_columns(), CHART_ROWS);
            text += &format!("{}\n{chart}\n\n", sanitize_for_terminal(&series.name));
        }
    }
    let row = |series: &MetricSeries| {
        let [step, last, low, high] = summarize(series);
        [series.name.clone(), step, last, low, high, series.total_points.to_string(), series.reduce.clone()]
    };
    text + &format_table(["NAME", "STEP", "LAST", "LOW", "HIGH", "POINTS", "REDUCE"], all_series.iter().map(row))
}

/// Formats one metric of several jobs as a single chart, and a table that says which line is which job's.
fn format_comparison(jobs: &[JobMetrics]) -> String {
    let lines = jobs.iter().map(|metrics| metrics.series.first().map_or(&[][..], |series| &series.points));
    let chart = draw_chart(&Vec::from_iter(lines), chart_columns(), CHART_ROWS);
    let row = |(number, JobMetrics { job, series }): (usize, &JobMetrics)| {
        let [step, last, low, high] = series.first().map(summarize).unwrap_or_default();
        let state = job.state().as_str().into();
        [number.to_string(), abbreviate_id(&job.id).into(), excerpt(&job.name, 60), state, step, last, low, high]
    };
    let header = ["LINE", "ID", "NAME", "STATE", "STEP", "LAST", "LOW", "HIGH"];
    format!("{chart}\n\n{}", format_table(header, (1..).zip(jobs).map(row)))
}

/// Formats a series' last step, and its last, lowest and highest value.
fn summarize(series: &MetricSeries) -> [String; 4] {
    let last = series.points.last().copied().unwrap_or_default();
    let low = series.points.iter().map(|point| point.low).fold(f64::NAN, f64::min);
    let high = series.points.iter().map(|point| point.high).fold(f64::NAN, f64::max);
    [last.step.to_string(), format_metric_value(last.value), format_metric_value(low), format_metric_value(high)]
}
