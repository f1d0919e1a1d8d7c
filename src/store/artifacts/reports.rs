//! Stores the metrics and checkpoints that replicas report.
//!
//! The values that replicas report for one metric at one step are combined as they arrive, by the metric's reduction,
//! such as the mean. The result is one row, called a point, and all the points of one metric are a series. When a later
//! attempt resumes from a checkpoint, its points replace those that earlier attempts reported after that checkpoint: if
//! attempt 1 reached step 900 and attempt 2 resumes from step 500, attempt 1's points above step 500 are deleted.

use std::collections::{BTreeMap, HashMap};

use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder};

use super::{checkpoints, replica_log_id::ReplicaLogId};
use crate::{
    clock,
    domain::{
        Error, Result,
        artifacts::report::{MAX_METRIC_NAMES, ReducedMetric, Reduction},
        base::{
            error::require,
            id::{AttemptId, TaskId},
        },
        lifecycle::TaskChange,
        quoted,
    },
    proto::Report,
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::upsert_rows,
            entities::{checkpoint, metric_point, metric_series, replica_progress, report_status, rung_result},
            pool::{DatabasePool, Transaction},
        },
        rows::reports::{lock_task_reports, series_points_condition},
        writer::batch::WriteOperation,
    },
};

/// The limit on the points of one metric, which bounds the work of downsampling it.
const MAX_POINTS_PER_SERIES: i64 = 1_000_000;
/// Stands for a missing step, and is lower than any real step.
const NO_STEP: i64 = -1;

/// Checks one replica's reports, and collects their values until they are stored.
struct ReportAccumulator {
    task: TaskId,
    /// The job's metrics, by name.
    series: BTreeMap<String, metric_series::Model>,
    /// The last step at which the replica has reported each metric.
    last_steps: BTreeMap<String, i64>,
    status: report_status::Model,
    /// For each metric, the step, value and weight of each accepted value.
    new_values: BTreeMap<String, Vec<(i64, f64, f64)>>,
}

/// Reads each metric's last step from the `names` column. A line there is `NAME<tab>LAST_STEP`, or only `NAME` if the
/// last step equals the row's `step`.
fn decode_last_steps(row: &replica_progress::Model) -> BTreeMap<String, i64> {
    let entry = |line: &str| {
        let (name, step) = line.split_once('\t').unwrap_or((line, ""));
        (name.to_owned(), step.parse().unwrap_or(row.step))
    };
    row.names.lines().map(entry).collect()
}

/// Builds a replica's progress row. It is the inverse of `decode_last_steps`.
fn replica_progress_row(source: &ReplicaLogId, last_steps: &BTreeMap<String, i64>) -> replica_progress::Model {
    let step = last_steps.values().copied().max().unwrap_or(NO_STEP);
    let line = |(name, last): (&String, &i64)| if *last == step { name.clone() } else { format!("{name}\t{last}") };
    let names = Vec::from_iter(last_steps.iter().map(line)).join("\n");
    let (task_id, attempt, replica) = source.primary_key();
    replica_progress::Model { task_id, attempt, replica, step, names, step_time: Some(clock::now().as_millisecond()) }
}

impl ReportAccumulator {
    /// Accepts the values whose steps move forward. A metric that is repeated at the same step keeps its first value. A
    /// report that breaks a limit or changes a metric's reduction is refused entirely.
    fn add_report(&mut self, report: &Report) -> Result<(), String> {
        let step = report.step();
        if report.metrics.is_empty() {
            return Ok(());
        }

        let requested_reduction = |name: &String| report.reduce.get(name).and_then(|text| Reduction::parse(text).ok());
        let new_name_count = report.metrics.keys().filter(|name| !self.series.contains_key(*name)).count();
        require(self.series.len() + new_name_count <= MAX_METRIC_NAMES, || {
            format!("a report was refused: a job has at most {MAX_METRIC_NAMES} metric names")
        })?;
        for series in report.metrics.keys().filter_map(|name| self.series.get(name)) {
            let name = quoted(&series.name);
            let reduction = series.reduction;
            require(requested_reduction(&series.name).is_none_or(|requested| requested == reduction), || {
                format!("a report was refused: {name} is reduced by {}", reduction.as_str())
            })?;
            // A replica's first report of a metric is accepted even at the limit, because that report may make room by
            // replacing the points of earlier attempts.
            let has_room = series.points < MAX_POINTS_PER_SERIES || !self.last_steps.contains_key(&series.name);
            require(has_room, || {
                format!("a report was refused: {name} has reached the limit of {MAX_POINTS_PER_SERIES} points")
            })?;
        }

        let highest_step = self.last_steps.values().copied().max().unwrap_or(NO_STEP);
        let mut outcome = Ok(());
        for (name, value) in &report.metrics {
            let last = self.last_steps.get(name).copied().unwrap_or(NO_STEP);
            if last > step {
                let name = quoted(name);
                outcome = Err(format!(
                    "step {step} of {name} was refused, since it came after step {last}; steps only move forward"
                ));
            }
            if last >= step {
                continue;
            }

            self.last_steps.insert(name.clone(), step);
            self.status.has_several_step_counts |= step < highest_step;
            let reduction = requested_reduction(name).unwrap_or_default();
            self.series.entry(name.clone()).or_insert_with(|| metric_series::Model {
                task_id: self.task.0,
                name: name.clone(),
                reduction,
                points: 0,
            });
            self.new_values.entry(name.clone()).or_default().push((step, *value, report.batches.unwrap_or(1.0)));
        }
        outcome
    }
}

/// Combines one replica's `values`, each a step, a value and a weight, into the series' points. An earlier attempt's
/// point at the same step is replaced.
async fn add_points(
    transaction: &Transaction,
    series: &mut metric_series::Model,
    attempt: i32,
    values: &[(i64, f64, f64)],
) -> Result<()> {
    let reduction = series.reduction;
    let time = clock::now().as_millisecond();
    for values in values.chunks(1000) {
        let stored = metric_point::Entity::find()
            .filter(series_points_condition(series))
            .filter(metric_point::Column::Step.is_in(values.iter().map(|(step, ..)| *step)));
        let stored: HashMap<_, _> = stored.all(transaction).await?.into_iter().map(|row| (row.step, row)).collect();
        series.points += (values.len() - stored.len()) as i64;

        let row = |&(step, value, weight): &(_, _, _)| {
            let earlier = stored.get(&step).filter(|row| row.attempt == attempt);
            let earlier = earlier.map(|row| ReducedMetric {
                value: row.value.unwrap_or(f64::NAN),
                weight: row.weight,
                replica_count: row.replicas,
            });
            let ReducedMetric { value, weight, replica_count: replicas } =
                earlier.unwrap_or_default().with_value(reduction, value, weight);
            let value = Some(value).filter(|value| !value.is_nan());
            metric_point::Model {
                task_id: series.task_id,
                name: series.name.clone(),
                step,
                attempt,
                value,
                weight,
                replicas,
                time,
            }
        };
        upsert_rows(transaction, values.iter().map(row).collect()).await?;
    }
    Ok(())
}

/// Stores reports that have been checked. An `Err` in `reports` stands for a report that could not be read, and counts
/// as refused. Returns the reason for each refusal. The checkpoint of a report whose metrics were refused is still
/// stored.
pub(super) async fn store_reports(
    transaction: &Transaction,
    source: &ReplicaLogId,
    reports: Vec<Result<Report, String>>,
) -> Result<Vec<String>> {
    if reports.is_empty() {
        return Ok(Vec::new());
    }

    let task = source.attempt.task;
    lock_task_reports(transaction, task).await?;
    let stored_series =
        metric_series::Entity::find().filter(metric_series::Column::TaskId.eq(task.0)).all(transaction).await?;
    let earlier = replica_progress::Entity::find_by_id(source.primary_key()).one(transaction).await?;
    let stored_status = report_status::Entity::find_by_id(task.0).one(transaction).await?;
    let stored_status = stored_status.unwrap_or(report_status::Model { task_id: task.0, ..Default::default() });
    let mut accumulator = ReportAccumulator {
        task,
        series: stored_series.into_iter().map(|series| (series.name.clone(), series)).collect(),
        last_steps: earlier.as_ref().map(decode_last_steps).unwrap_or_default(),
        status: stored_status.clone(),
        new_values: BTreeMap::new(),
    };

    let refusal = |report: &Result<Report, String>| match report {
        Ok(report) => accumulator.add_report(report).err(),
        Err(reason) => Some(reason.clone()),
    };
    let refusals = Vec::from_iter(reports.iter().filter_map(refusal));
    if let Some(last) = refusals.last() {
        accumulator.status.refused_count += refusals.len() as i64;
        // PostgreSQL's text cannot hold a NUL.
        accumulator.status.last_refusal = last.replace(char::is_control, " ");
    }
    if accumulator.status != stored_status {
        upsert_rows(transaction, vec![accumulator.status.clone()]).await?;
    }

    let readable_reports = Vec::from_iter(reports.into_iter().flatten());
    checkpoints::add_reported_checkpoints(transaction, source.attempt, &readable_reports).await?;
    store_metric_values(transaction, source, accumulator, earlier.is_none()).await?;
    Ok(refusals)
}

/// Stores the accumulated values, and deletes the points of earlier attempts that the new values supersede. `is_first`
/// says that the replica has reported no values before.
async fn store_metric_values(
    transaction: &Transaction,
    source: &ReplicaLogId,
    mut accumulator: ReportAccumulator,
    is_first: bool,
) -> Result<()> {
    let AttemptId { task, number: attempt } = source.attempt;
    let Some(first_step) = accumulator.new_values.values().map(|values| values[0].0).min() else { return Ok(()) };

    // The row with no replica name holds the step that the attempt resumed from (see `record_resume_step`). That step
    // is ignored if the metrics count their steps differently, such as by batch and by epoch, because the step could
    // then be a batch or an epoch.
    let resume_row = if is_first && !accumulator.status.has_several_step_counts {
        replica_progress::Entity::find_by_id((task.0, attempt, String::new())).one(transaction).await?
    } else {
        None
    };
    // The attempt may have resumed from a later checkpoint than the one that it was given.
    let resume_step = resume_row.filter(|row| row.step != NO_STEP).map(|row| row.step.max(first_step - 1));

    accumulator.series.retain(|name, _| resume_step.is_some() || accumulator.new_values.contains_key(name));
    for series in accumulator.series.values_mut() {
        let values = accumulator.new_values.get(&series.name).map_or(&[][..], Vec::as_slice);
        let first_new_step = values.first().map(|(step, ..)| *step);
        if (attempt > 1 || accumulator.status.has_copied_reports)
            && let Some(last_kept_step) = first_new_step.into_iter().chain(resume_step).min()
        {
            let delete_superseded = metric_point::Entity::delete_many()
                .filter(series_points_condition(series))
                .filter(metric_point::Column::Step.gt(last_kept_step))
                .filter(metric_point::Column::Attempt.lt(attempt));
            series.points -= delete_superseded.exec(transaction).await?.rows_affected as i64;
        }
        add_points(transaction, series, attempt, values).await?;
    }

    upsert_rows(transaction, accumulator.series.into_values().collect()).await?;
    upsert_rows(transaction, vec![replica_progress_row(source, &accumulator.last_steps)]).await
}

/// Removes all the metrics and checkpoints that a task has reported. Points are deleted one metric at a time, so that
/// other writes are not held up for long.
pub(super) async fn remove_reports(writer: &DatabasePool, task: TaskId) -> Result<()> {
    for series in metric_series::Entity::find().filter(metric_series::Column::TaskId.eq(task.0)).all(writer).await? {
        metric_point::Entity::delete_many().filter(series_points_condition(&series)).exec(writer).await?;
    }
    metric_series::Entity::delete_many().filter(metric_series::Column::TaskId.eq(task.0)).exec(writer).await?;
    checkpoint::Entity::delete_many().filter(checkpoint::Column::TaskId.eq(task.0)).exec(writer).await?;
    replica_progress::Entity::delete_many().filter(replica_progress::Column::TaskId.eq(task.0)).exec(writer).await?;
    rung_result::Entity::delete_many().filter(rung_result::Column::TaskId.eq(task.0)).exec(writer).await?;
    report_status::Entity::delete_by_id(task.0).exec(writer).await?;
    Ok(())
}

impl SystemStore {
    /// Among the attempts before the given attempt, finds the latest that recorded a resume step or reported a metric.
    /// Returns its number, or 1 if there is none. No attempt between the returned attempt and the given attempt can
    /// have run.
    pub async fn last_resumed_attempt(&self, AttemptId { task, number }: AttemptId) -> Result<i32> {
        let rows = replica_progress::Entity::find()
            .filter(replica_progress::Column::TaskId.eq(task.0))
            .filter(replica_progress::Column::Attempt.lt(number));
        let latest = rows.order_by_desc(replica_progress::Column::Attempt).one(self.store.inner.logs.readers()).await?;
        Ok(latest.map_or(1, |row| row.attempt.max(1)))
    }

    /// Records the step of the checkpoint that an attempt is told to resume from. The attempt's first metrics then
    /// supersede the points that earlier attempts reported after that step.
    pub async fn record_resume_step(
        &self,
        AttemptId { task, number: attempt }: AttemptId,
        step: Option<i64>,
    ) -> Result<()> {
        let step = step.unwrap_or(NO_STEP);
        let row = replica_progress::Model { task_id: task.0, attempt, step, ..Default::default() };
        let transaction = self.begin_log_transaction().await?;
        upsert_rows(&transaction, vec![row]).await?;
        Ok(transaction.commit().await?)
    }
}

impl Store {
    /// Stores a report from `source`, which is the replica that the caller's report token names. Fails if the replica's
    /// attempt has ended. If the report's metrics are refused, the task also gets a warning event.
    pub async fn report_progress(&self, source: &ReplicaLogId, report: Report) -> Result<()> {
        let AttemptId { task: id, number: attempt } = source.attempt;
        match self.load_task(id).await {
            Ok(task) if task.is_live_attempt(attempt) => {}
            Ok(_) | Err(Error::NotFound(_)) => {
                return Err(Error::Unauthenticated("the attempt that this token belongs to has ended"));
            }
            Err(error) => return Err(error),
        }
        report.check().map_err(|error| error.under_field("report"))?;
        self.check_disk_space()?;

        let transaction = self.inner.logs.writer().begin_write().await?;
        let warnings = store_reports(&transaction, source, vec![Ok(report)]).await?;
        transaction.commit().await?;

        let Some(reason) = warnings.first().cloned() else { return Ok(()) };
        let change = TaskChange::AddReplicaWarnings { attempt, replica: source.replica.clone(), warnings };
        self.inner.writer.write_one_task(WriteOperation::ApplyChange { id, change }).await?;
        Err(Error::refused(reason))
    }
}
