//! Ranks the jobs of a sweep, its trials, by one metric, and prints the ranking as a table, as CSV or as JSON.
//!
//! Only a trial that has succeeded gets a rank. A trial that crashed or was stopped after one good value is listed
//! below the ranked trials.

use std::{collections::BTreeSet, io};

use prost_reflect::SerializeOptions;
use serde_json::json;

use crate::{
    cli::{
        ApiClient, Result, all_pages,
        output::{
            chart::format_metric_value,
            csv::{escape_for_spreadsheet, print_csv},
            print,
            print::{abbreviate_id, display_or_blank, format_table, sanitize_for_terminal},
        },
    },
    proto::{ListTrialsRequest, Reason, TaskState, Trial, to_json},
};

/// The flags that say how a sweep's jobs are ranked.
#[derive(Clone, Copy, clap::Args)]
pub struct RankingFlags {
    /// For a sweep, rank the highest value first [default: the lowest, unless the sweep's search maximizes the metric]
    #[arg(long)]
    highest: bool,
    /// For a sweep, rank each job by the best value that it ever reported, instead of by its last value
    #[arg(long)]
    best: bool,
}

/// The trials of a sweep, best first.
pub struct Ranking {
    pub trials: Vec<Trial>,
    pub metric: String,
    flags: RankingFlags,
}

fn has_succeeded(trial: &Trial) -> bool {
    trial.state() == TaskState::Succeeded
}

/// Returns a trial's state as the ranking shows it.
fn outcome(trial: &Trial) -> &'static str {
    if trial.reason() == Reason::StoppedEarly { "STOPPED_EARLY" } else { trial.state().as_str() }
}

/// Returns a parameter's value as a cell of CSV, in which a number stays a number and anything else stays text.
fn parameter_cell(value: &str) -> String {
    if value.parse::<serde_json::Number>().is_ok() { value.to_owned() } else { escape_for_spreadsheet(value) }
}

impl Ranking {
    /// Fetches all trials of a sweep and ranks them by `metric`, or by the metric that the server chooses.
    pub async fn fetch(
        client: &ApiClient,
        sweep_id: &str,
        metric: Option<&String>,
        flags: RankingFlags,
    ) -> Result<Self> {
        let mut jobs = client.jobs();
        // Every page must have the same metric, and the server could choose another once more jobs have reported.
        let metric = match metric {
            Some(metric) => metric.clone(),
            None => {
                let request = ListTrialsRequest { sweep_id: sweep_id.into(), page_size: 1, ..Default::default() };
                client.check_reply(jobs.list_trials(request).await)?.metric
            }
        };
        let reply = all_pages!(
            client,
            jobs.list_trials(ListTrialsRequest { sweep_id: sweep_id.into(), metric: metric }),
            trials
        );

        let flags = RankingFlags { highest: flags.highest || reply.maximize, ..flags };
        let mut ranking = Self { trials: Vec::new(), metric: reply.metric, flags };
        let mut trials = Vec::from_iter(reply.trials.into_iter().rev());
        trials.sort_by(|left, right| {
            let (left_group, left_number) = ranking.sort_key(left);
            let (right_group, right_number) = ranking.sort_key(right);
            left_group.cmp(&right_group).then(left_number.total_cmp(&right_number))
        });
        ranking.trials = trials;
        Ok(ranking)
    }

    /// Returns the value by which a trial is ranked, or `None` if the trial has not reported the metric.
    fn ranked_value(&self, trial: &Trial) -> Option<f64> {
        trial.last_point.map(|point| match self.flags {
            RankingFlags { best: false, .. } => point.value,
            RankingFlags { highest: true, .. } => point.high,
            RankingFlags { highest: false, .. } => point.low,
        })
    }

    /// Returns a trial's group, and its place within the group. The trials that have a value and have succeeded come
    /// first, then the other trials that have a value, and last the trials with no value. NaN comes after all numbers.
    fn sort_key(&self, trial: &Trial) -> ([bool; 3], f64) {
        let value = self.ranked_value(trial);
        let number = value.filter(|value| !value.is_nan()).map(|value| if self.flags.highest { -value } else { value });
        ([value.is_none(), !has_succeeded(trial), number.is_none()], number.unwrap_or(0.0))
    }

    /// Yields each trial with its rank, if it has one.
    fn trials_with_ranks(&self) -> impl Iterator<Item = (Option<usize>, &Trial)> {
        let is_ranked =
            |trial: &Trial| self.ranked_value(trial).is_some_and(|value| !value.is_nan()) && has_succeeded(trial);
        (1..).zip(&self.trials).map(move |(rank, trial)| (is_ranked(trial).then_some(rank), trial))
    }

    /// Formats the ranking as a table, followed by a line that names the best trial.
    pub fn format_text(&self) -> String {
        let row = |(rank, trial): (Option<usize>, &Trial)| {
            let point = trial.last_point;
            let rank = if rank.is_none() && point.is_some() { "-".into() } else { display_or_blank(rank) };
            let step = display_or_blank(point.map(|point| point.step));
            let [last, low, high] =
                point.map(|point| [point.value, point.low, point.high].map(format_metric_value)).unwrap_or_default();
            [rank, abbreviate_id(&trial.id).into(), trial.name.clone(), outcome(trial).into(), step, last, low, high]
        };
        let header = ["RANK", "ID", "NAME", "STATE", "STEP", "LAST", "LOW", "HIGH"];
        let table = format_table(header, self.trials_with_ranks().map(row));

        let Some((Some(_), best)) = self.trials_with_ranks().next() else { return table };
        let Some(value) = self.ranked_value(best).filter(|value| !value.is_nan()) else { return table };
        let direction = if self.flags.highest { "highest" } else { "lowest" };
        let measure = if self.flags.best { self.metric.clone() } else { format!("last {}", self.metric) };
        let id = abbreviate_id(&best.id);
        let line =
            format!("Best: {} ({id}), with the {direction} {measure}, {}.", best.name, format_metric_value(value));
        format!("{table}\n\n{}", sanitize_for_terminal(&line))
    }

    /// Returns the note that explains the mark of a trial which has a value but no rank, if there is such a trial.
    pub fn unranked_note(&self) -> Option<&'static str> {
        let has_unranked = self.trials_with_ranks().any(|(rank, trial)| rank.is_none() && trial.last_point.is_some());
        has_unranked
            .then_some("A job with - for its rank has not succeeded, so its value is not final and cannot be the best.")
    }

    pub fn print_json(&self) -> io::Result<()> {
        for trial in &self.trials {
            let point = trial.last_point.map(|point| to_json(&point, &SerializeOptions::new())).transpose()?;
            print::stdout_line(json!({
                "id": trial.id,
                "name": trial.name,
                "state": trial.state().as_str_name(),
                "reason": trial.reason().as_str_name(),
                "parameters": trial.parameters,
                "last": point,
            }))?;
        }
        Ok(())
    }

    /// Prints one row for each trial, with a column for each parameter.
    pub fn print_csv(&self) -> io::Result<()> {
        let parameter_names = BTreeSet::from_iter(self.trials.iter().flat_map(|trial| trial.parameters.keys()));
        let parameter_headers = Vec::from_iter(parameter_names.iter().map(|name| escape_for_spreadsheet(name)));
        let mut header = vec!["rank", "id", "name", "state", "metric", "step", "last", "low", "high"];
        header.extend(parameter_headers.iter().map(String::as_str));

        let row = |(rank, trial): (Option<usize>, &Trial)| {
            let point = trial.last_point;
            let mut cells = vec![
                display_or_blank(rank),
                trial.id.clone(),
                escape_for_spreadsheet(&trial.name),
                outcome(trial).into(),
                escape_for_spreadsheet(&self.metric),
                display_or_blank(point.map(|point| point.step)),
                display_or_blank(point.map(|point| point.value)),
                display_or_blank(point.map(|point| point.low)),
                display_or_blank(point.map(|point| point.high)),
            ];
            let value_of = |name: &&String| trial.parameters.get(*name).map(|value| parameter_cell(value));
            cells.extend(parameter_names.iter().map(|name| value_of(name).unwrap_or_default()));
            cells
        };
        print_csv(header, self.trials_with_ranks().map(row))
    }
}
