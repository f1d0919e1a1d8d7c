//! Taking in what a replica reports. Its values are reduced with the other replicas' at once, so a point is one row.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder};

use super::{checkpoints, logs::ReplicaLogId};
use crate::{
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
            entities::{checkpoint, metric_point, metric_series, replica_progress, report_status},
            pool::{DatabasePool, Transaction},
        },
        writer::batch::WriteOperation,
    },
};

/// Bounds what it takes to thin one.
const MAX_POINTS_PER_SERIES: i64 = 1_000_000;
const NO_STEP: i64 = -1;

/// Makes all other writers of the task's reports wait for this transaction.
pub(super) async fn lock_task_reports(transaction: &Transaction, task: TaskId) -> Result<()> {
    let row =
        replica_progress::Model { task_id: task.0, attempt: 0, replica: String::new(), step: 0, names: String::new() };
    upsert_rows(transaction, vec![row]).await
}

/// One replica's reports on their way in.
struct ReportAccumulator {
    task: TaskId,
    series: BTreeMap<String, metric_series::Model>,
    /// The last step at which the replica has reported each name.
    last_steps: BTreeMap<String, i64>,
    status: report_status::Model,
    /// By name: each step, value and weight.
    new_values: BTreeMap<String, Vec<(i64, f64, f64)>>,
}

/// Reads the `names` column.
fn decode_last_steps(row: &replica_progress::Model) -> BTreeMap<String, i64> {
    let entry = |line: &str| {
        let (name, step) = line.split_once('\t').unwrap_or((line, ""));
        (name.to_owned(), step.parse().unwrap_or(row.step))
    };
    row.names.lines().map(entry).collect()
}

fn reporter_row(source: &ReplicaLogId, last_steps: &BTreeMap<String, i64>) -> replica_progress::Model {
    let step = last_steps.values().copied().max().unwrap_or(NO_STEP);
    let line = |(name, last): (&String, &i64)| if *last == step { name.clone() } else { format!("{name}\t{last}") };
    let names = Vec::from_iter(last_steps.iter().map(line)).join("\n");
    let (task_id, attempt, replica) = source.primary_key();
    replica_progress::Model { task_id, attempt, replica, step, names }
}

impl ReportAccumulator {
    /// Takes in the values whose steps move forward. A name that is repeated at its step keeps its first value.
    /// A report that breaks a limit or changes a reduction is refused whole.
    fn add_report(&mut self, report: &Report) -> Result<(), String> {
        let step = report.step();
        if report.metrics.is_empty() {
            return Ok(());
        }
        let asked = |name: &String| report.reduce.get(name).and_then(|how| Reduction::parse(how).ok());
        let new = report.metrics.keys().filter(|name| !self.series.contains_key(*name)).count();
        require(self.series.len() + new <= MAX_METRIC_NAMES, || {
            format!("a report was refused: a job has at most {MAX_METRIC_NAMES} names")
        })?;
        for known in report.metrics.keys().filter_map(|name| self.series.get(name)) {
            let (name, how) = (quoted(&known.name), Reduction::from_number(known.reduction));
            require(asked(&known.name).is_none_or(|asked| asked == how), || {
                format!("a report was refused: {name} is reduced by {}", how.as_str())
            })?;
            // An attempt's first report may make room.
            let has_room = known.points < MAX_POINTS_PER_SERIES || !self.last_steps.contains_key(&known.name);
            require(has_room, || {
                format!("a report was refused: {name} has the limit of {MAX_POINTS_PER_SERIES} points")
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
            let reduction = asked(name).unwrap_or_default() as i32;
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

pub(super) fn series_points_condition(series: &metric_series::Model) -> sea_orm::Condition {
    sea_orm::Condition::all()
        .add(metric_point::Column::TaskId.eq(series.task_id))
        .add(metric_point::Column::Name.eq(&series.name))
}

/// An earlier attempt's point at the same step gives way.
async fn add_points(
    transaction: &Transaction,
    series: &mut metric_series::Model,
    attempt: i32,
    values: &[(i64, f64, f64)],
) -> Result<()> {
    let (how, time) = (Reduction::from_number(series.reduction), Timestamp::now().as_millisecond());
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
                earlier.unwrap_or_default().with_value(how, value, weight);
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

/// Stores reports that have been checked, and counts those that could not be read.
/// Returns why some were left out. The checkpoint of a report whose metrics were refused counts all the same.
pub(super) async fn store_reports(
    transaction: &Transaction,
    source: &ReplicaLogId,
    found: Vec<Result<Report, String>>,
) -> Result<Vec<String>> {
    if found.is_empty() {
        return Ok(Vec::new());
    }
    let task = source.attempt.task;
    lock_task_reports(transaction, task).await?;
    let known = metric_series::Entity::find().filter(metric_series::Column::TaskId.eq(task.0)).all(transaction).await?;
    let earlier = replica_progress::Entity::find_by_id(source.primary_key()).one(transaction).await?;
    let stored_status = report_status::Entity::find_by_id(task.0).one(transaction).await?;
    let stored_status = stored_status.unwrap_or(report_status::Model { task_id: task.0, ..Default::default() });
    let mut intake = ReportAccumulator {
        task,
        series: known.into_iter().map(|series| (series.name.clone(), series)).collect(),
        last_steps: earlier.as_ref().map(decode_last_steps).unwrap_or_default(),
        status: stored_status.clone(),
        new_values: BTreeMap::new(),
    };
    let refusal = |report: &Result<Report, String>| {
        report.as_ref().map_or_else(|why| Some(why.clone()), |it| intake.add_report(it).err())
    };
    let refusals = Vec::from_iter(found.iter().filter_map(refusal));
    if let Some(last) = refusals.last() {
        intake.status.refused_count += refusals.len() as i64;
        // PostgreSQL's text cannot hold a NUL.
        intake.status.last_refusal = last.replace(char::is_control, " ");
    }
    if intake.status != stored_status {
        upsert_rows(transaction, vec![intake.status.clone()]).await?;
    }
    checkpoints::add_reported_checkpoints(transaction, source.attempt, &Vec::from_iter(found.into_iter().flatten()))
        .await?;
    store_metric_values(transaction, source, intake, earlier.is_none()).await?;
    Ok(refusals)
}

/// `is_first` says that the replica has reported no values before.
async fn store_metric_values(
    transaction: &Transaction,
    source: &ReplicaLogId,
    mut intake: ReportAccumulator,
    is_first: bool,
) -> Result<()> {
    let AttemptId { task, number: attempt } = source.attempt;
    let Some(first) = intake.new_values.values().map(|values| values[0].0).min() else { return Ok(()) };
    // With several counts of steps, nothing tells which of them the checkpoint's step belongs to.
    let given = if is_first && !intake.status.has_several_step_counts {
        replica_progress::Entity::find_by_id((task.0, attempt, String::new())).one(transaction).await?
    } else {
        None
    };
    // It may have gone on from something later than it was given.
    let resumed = given.filter(|given| given.step != NO_STEP).map(|given| given.step.max(first - 1));
    intake.series.retain(|name, _| resumed.is_some() || intake.new_values.contains_key(name));
    for series in intake.series.values_mut() {
        let values = intake.new_values.get(&series.name).map_or(&[][..], Vec::as_slice);
        if let Some(step) =
            values.first().map(|(step, ..)| *step).into_iter().chain(resumed).min().filter(|_| attempt > 1)
        {
            let followed = metric_point::Entity::delete_many()
                .filter(series_points_condition(series))
                .filter(metric_point::Column::Step.gt(step));
            series.points -=
                followed.filter(metric_point::Column::Attempt.lt(attempt)).exec(transaction).await?.rows_affected
                    as i64;
        }
        add_points(transaction, series, attempt, values).await?;
    }
    upsert_rows(transaction, intake.series.into_values().collect()).await?;
    upsert_rows(transaction, vec![reporter_row(source, &intake.last_steps)]).await
}

/// A name at a time, so that others get their turns at the writer.
pub(super) async fn remove_reports(writer: &DatabasePool, task: TaskId) -> Result<()> {
    for series in metric_series::Entity::find().filter(metric_series::Column::TaskId.eq(task.0)).all(writer).await? {
        metric_point::Entity::delete_many().filter(series_points_condition(&series)).exec(writer).await?;
    }
    metric_series::Entity::delete_many().filter(metric_series::Column::TaskId.eq(task.0)).exec(writer).await?;
    checkpoint::Entity::delete_many().filter(checkpoint::Column::TaskId.eq(task.0)).exec(writer).await?;
    replica_progress::Entity::delete_many().filter(replica_progress::Column::TaskId.eq(task.0)).exec(writer).await?;
    report_status::Entity::delete_by_id(task.0).exec(writer).await?;
    Ok(())
}

impl SystemStore {
    /// The last attempt before this one that got as far as `resumes_at`; or the first. No later one can have run.
    pub async fn last_resumed_attempt(&self, AttemptId { task, number }: AttemptId) -> Result<i32> {
        let rows = replica_progress::Entity::find()
            .filter(replica_progress::Column::TaskId.eq(task.0))
            .filter(replica_progress::Column::Attempt.lt(number));
        Ok(rows
            .order_by_desc(replica_progress::Column::Attempt)
            .one(self.0.0.logs.readers())
            .await?
            .map_or(1, |row| row.attempt.max(1)))
    }

    /// Notes the step of the checkpoint that an attempt is given. Its first metrics supersede what followed that.
    pub async fn record_resume_step(
        &self,
        AttemptId { task, number: attempt }: AttemptId,
        step: Option<i64>,
    ) -> Result<()> {
        let step = step.unwrap_or(NO_STEP);
        let transaction = self.begin_log_transaction().await?;
        upsert_rows(
            &transaction,
            vec![replica_progress::Model {
                task_id: task.0,
                attempt,
                replica: String::new(),
                step,
                names: String::new(),
            }],
        )
        .await?;
        Ok(transaction.commit().await?)
    }
}

impl Store {
    /// For the replica that a token names, while its attempt is live. A refusal is also a warning event.
    pub async fn report_progress(&self, source: &ReplicaLogId, report: Report) -> Result<()> {
        let (id, attempt) = (source.attempt.task, source.attempt.number);
        match self.load_task(id).await {
            Ok(task) if task.is_live_attempt(attempt) => {}
            Ok(_) | Err(Error::NotFound(_)) => {
                return Err(Error::Unauthenticated("the attempt of that token has ended"));
            }
            Err(error) => return Err(error),
        }
        report.check().map_err(|error| error.under_field("report"))?;
        self.check_disk_space()?;
        let transaction = self.0.logs.writer().begin_write().await?;
        let warnings = store_reports(&transaction, source, vec![Ok(report)]).await?;
        transaction.commit().await?;
        let Some(why) = warnings.first().cloned() else { return Ok(()) };
        self.0
            .writer
            .write_one_task(WriteOperation::ApplyChange {
                id,
                change: TaskChange::AddReplicaWarnings { attempt, replica: source.replica.clone(), warnings },
            })
            .await?;
        Err(Error::refused(why))
    }
}
