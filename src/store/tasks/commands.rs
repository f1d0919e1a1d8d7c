//! Stores the commands that users add to running jobs. A command is marked RUNNING before it is started, so it never
//! runs twice.

use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Set};

use crate::{
    clock,
    domain::{
        Error, Result,
        base::{id::TaskId, time},
        lifecycle::wrong_state_error,
        quoted,
        spec::replicas::canonical_name,
        tenancy::{
            access::{AddCommandAccess, Permit},
            audit::AuditEntry,
        },
    },
    notify::Subscription,
    proto::{CommandState, JobCommand, TaskState},
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::insert_rows,
            entities::{installation, job_command, task},
        },
        notifications::change_signal::ChangeSignal,
        rows::{
            audit,
            task_record::{TaskRecord, TaskRecordRow},
        },
    },
};

const MAX_COMMANDS_PER_JOB: i32 = 1000;

/// Decodes a command's row. A damaged row reads as a command whose message says so.
fn decode_command(row: job_command::Model) -> JobCommand {
    let damaged = || JobCommand { message: "The command's stored record is damaged.".into(), ..JobCommand::default() };
    let stored = JobCommand::decode(row.body.as_slice()).unwrap_or_else(|_| damaged());
    JobCommand { number: row.number, state: row.state.into(), ..stored }
}

impl Store {
    /// Adds a command to the job's running attempt, or returns the earlier command if this request is a repeat.
    ///
    /// An empty `replica` means the first replica, and an empty `request_id` means that the request has no id.
    pub async fn add_command(
        &self,
        permit: &Permit<AddCommandAccess>,
        audit_entry: &AuditEntry,
        (argv, replica): (Vec<String>, &str),
        request_id: &str,
    ) -> Result<JobCommand> {
        let id = permit.subject().0;
        let transaction = self.inner.writer.pool().begin_write().await?;
        let (mut installation_row, _) = self.inner.directory_cache.take_write_lock(&transaction).await?;

        let job_commands = || job_command::Entity::find().filter(job_command::Column::TaskId.eq(id.0));
        let repeated = job_commands().filter(job_command::Column::RequestId.eq(request_id));
        if let Some(earlier) = repeated.one(&transaction).await?.map(decode_command) {
            let is_same_request = earlier.user == permit.user()
                && earlier.command == argv
                && ["", &earlier.replica].contains(&&*canonical_name(replica));
            let conflict = || {
                format!("request_id {} was already used for another command; use a new request_id", quoted(request_id))
            };
            return if is_same_request { Ok(earlier) } else { Err(Error::AlreadyExists(conflict())) };
        }

        let row = TaskRecordRow::load(&transaction, task::Column::Id.eq(id.0)).await?.pop();
        let job = TaskRecord::from(row.ok_or_else(|| Error::task_not_found(id))?).task;
        if job.state() != TaskState::Running {
            return Err(wrong_state_error(&job, "only a RUNNING job takes commands"));
        }

        let numbers =
            job_commands().select_only().column(job_command::Column::Number).order_by_desc(job_command::Column::Number);
        let number = numbers.into_tuple::<i32>().one(&transaction).await?.unwrap_or(0) + 1;
        if number > MAX_COMMANDS_PER_JOB {
            return Err(Error::ResourceExhausted(format!(
                "the limit of {MAX_COMMANDS_PER_JOB} commands for one job is reached"
            )));
        }

        let now = clock::now();
        let command = JobCommand {
            number,
            user: permit.user().to_owned(),
            command: argv,
            attempt: job.attempt_number(),
            replica: job.replica(replica)?.map(|replica| replica.name.clone()).unwrap_or_default(),
            state: CommandState::Pending.into(),
            create_time: Some(time::to_proto(now)),
            ..JobCommand::default()
        };
        let command_row = job_command::Model {
            task_id: id.0,
            number,
            state: command.state(),
            request_id: Some(request_id.to_owned()).filter(|id| !id.is_empty()),
            body: command.encode_to_vec(),
        };
        insert_rows(&transaction, vec![command_row]).await?;
        insert_rows(&transaction, vec![audit::next_audit_row(&mut installation_row, audit_entry, None, now)]).await?;
        let counters =
            installation::ActiveModel { last_record: Set(installation_row.last_record), ..Default::default() };
        installation::Entity::update_many().set(counters).exec(&transaction).await?;

        // The commit runs in its own Tokio task, so that the notification follows the commit even if the caller is
        // cancelled in between.
        let notifications = self.inner.notifications.clone();
        let commit = async move {
            let committed = transaction.commit().await;
            notifications.notify_all_servers(ChangeSignal::CommandAdded);
            committed
        };
        tokio::spawn(commit).await.map_err(Error::internal)??;
        Ok(command)
    }

    /// Lists up to `max_rows` of a job's commands whose numbers are above `after`.
    pub async fn list_commands(&self, permit: &Permit<TaskId>, after: i64, max_rows: u64) -> Result<Vec<JobCommand>> {
        let query = job_command::Entity::find().filter(job_command::Column::TaskId.eq(permit.subject().0));
        let query = query.filter(job_command::Column::Number.gt(after)).order_by_asc(job_command::Column::Number);
        Ok(query.limit(max_rows).all(&self.inner.readers).await?.into_iter().map(decode_command).collect())
    }
}

impl SystemStore {
    /// Returns a subscription that is notified after a command is added to any job.
    pub fn subscribe_to_commands(&self) -> Subscription<ChangeSignal> {
        self.store.inner.notifications.global_signals.subscribe(ChangeSignal::CommandAdded)
    }

    /// Returns up to 100 commands in `state`, of any job.
    pub async fn commands_in_state(&self, state: CommandState) -> Result<Vec<(TaskId, JobCommand)>> {
        let query = job_command::Entity::find().filter(job_command::Column::State.eq(state)).limit(100);
        let rows = query.all(&self.store.inner.readers).await?;
        Ok(rows.into_iter().map(|row| (TaskId(row.task_id), decode_command(row))).collect())
    }

    /// Stores `command` if its stored state is `expected_state`, and returns whether it did.
    pub async fn update_command_if_in_state(
        &self,
        job: TaskId,
        expected_state: CommandState,
        command: &JobCommand,
    ) -> Result<bool> {
        let state = Set(command.state());
        let body = Set(command.encode_to_vec());
        let update = job_command::Entity::update_many()
            .set(job_command::ActiveModel { state, body, ..Default::default() })
            .filter(job_command::Column::TaskId.eq(job.0))
            .filter(job_command::Column::Number.eq(command.number))
            .filter(job_command::Column::State.eq(expected_state));

        let transaction = self.begin_task_transaction().await?;
        let updated = update.exec(&transaction).await?.rows_affected == 1;
        transaction.commit().await?;
        Ok(updated)
    }
}
