//! The commands that were added to jobs. One is marked RUNNING before it is started, so it never runs twice.

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Set};

use super::{
    Store, System, audit,
    entities::{command, installation, task},
    feed::Signal,
    insert::insert,
    record::{Record, Row},
};
use crate::{
    bell::Bell,
    domain::{
        Error, Result,
        access::{Errand, Permit},
        audit::Deed,
        id::TaskId,
        lifecycle::refusal,
        quoted,
        spec::replicas::canonical,
        time,
    },
    proto::{CommandState, JobCommand, TaskState},
};

const MAX_PER_JOB: i32 = 1000;

fn decode(row: command::Model) -> JobCommand {
    let damaged = || JobCommand { message: "Its stored record is damaged.".into(), ..JobCommand::default() };
    let stored = JobCommand::decode(row.body.as_slice()).unwrap_or_else(|_| damaged());
    JobCommand { number: row.number, state: row.state, ..stored }
}

impl Store {
    /// For the attempt that runs now. An empty `replica` is the first, and an empty `request_id` none.
    pub async fn add_command(
        &self,
        permit: &Permit<Errand>,
        deed: &Deed,
        (argv, replica): (Vec<String>, &str),
        request_id: &str,
    ) -> Result<JobCommand> {
        let id = permit.subject().0;
        let transaction = self.0.writer.connection().begin().await?;
        let (mut head, _) = self.0.mirror.lock(&transaction).await?;
        let of_job = || command::Entity::find().filter(command::Column::TaskId.eq(id.0));
        let repeated = of_job().filter(command::Column::RequestId.eq(request_id));
        if let Some(earlier) = repeated.one(&transaction).await?.map(decode) {
            let same = earlier.user == permit.user()
                && earlier.command == argv
                && ["", &earlier.replica].contains(&&*canonical(replica));
            let conflict = || format!("request_id {} has made another command; use a new one", quoted(request_id));
            return if same { Ok(earlier) } else { Err(Error::AlreadyExists(conflict())) };
        }
        let row = task::Entity::find()
            .filter(task::Column::Id.eq(id.0))
            .into_partial_model::<Row>()
            .one(&transaction)
            .await?;
        let job = Record::from(row.ok_or_else(|| Error::no_task(id))?).task;
        if job.state() != TaskState::Running {
            return Err(refusal(&job, "only a RUNNING job takes commands"));
        }
        let numbers = of_job().select_only().column(command::Column::Number).order_by_desc(command::Column::Number);
        let number = numbers.into_tuple::<i32>().one(&transaction).await?.unwrap_or(0) + 1;
        if number > MAX_PER_JOB {
            return Err(Error::Exhausted(format!("the limit of {MAX_PER_JOB} commands for one job is reached")));
        }
        let now = Timestamp::now();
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
        let (request_id, body) = (Some(request_id.to_owned()).filter(|id| !id.is_empty()), command.encode_to_vec());
        insert(&transaction, vec![command::Model { task_id: id.0, number, state: command.state, request_id, body }])
            .await?;
        insert(&transaction, vec![audit::row(&mut head, deed, None, now)]).await?;
        let head = installation::ActiveModel { last_record: Set(head.last_record), ..Default::default() };
        installation::Entity::update_many().set(head).exec(&transaction).await?;
        // Apart from the caller, who may give up between the commit and the ring.
        let feed = self.0.feed.clone();
        let commit = async move { (transaction.commit().await, feed.tell(Signal::Command)).0 };
        tokio::spawn(commit).await.map_err(Error::internal)??;
        Ok(command)
    }

    /// Up to `rows` of those that follow number `after`.
    pub async fn commands(&self, permit: &Permit<TaskId>, after: i64, rows: u64) -> Result<Vec<JobCommand>> {
        let query = command::Entity::find().filter(command::Column::TaskId.eq(permit.subject().0));
        let query = query.filter(command::Column::Number.gt(after)).order_by_asc(command::Column::Number);
        Ok(query.limit(rows).all(&self.0.readers).await?.into_iter().map(decode).collect())
    }
}

impl System {
    /// Rings after a command is added.
    pub fn listen_for_commands(&self) -> Bell<Signal> {
        self.0.0.feed.others.listen(Signal::Command)
    }

    /// Some of those in `state`, of any job.
    pub async fn commands_in(&self, state: CommandState) -> Result<Vec<(TaskId, JobCommand)>> {
        let query = command::Entity::find().filter(command::Column::State.eq(i32::from(state))).limit(100);
        let rows = query.all(&self.0.0.readers).await?;
        Ok(rows.into_iter().map(|row| (TaskId(row.task_id), decode(row))).collect())
    }

    /// Stores `command` if its stored state is `was`, and returns whether it is.
    pub async fn advance_command(&self, job: TaskId, was: CommandState, command: &JobCommand) -> Result<bool> {
        let (state, body) = (Set(command.state), Set(command.encode_to_vec()));
        let update = command::Entity::update_many()
            .set(command::ActiveModel { state, body, ..Default::default() })
            .filter(command::Column::TaskId.eq(job.0))
            .filter(command::Column::Number.eq(command.number))
            .filter(command::Column::State.eq(i32::from(was)));
        let transaction = self.begin_on_tasks().await?;
        let updated = update.exec(&transaction).await?.rows_affected == 1;
        transaction.commit().await?;
        Ok(updated)
    }
}
