//! Reading all that a batch's writes will need.

use std::collections::HashSet;

use jiff::Timestamp;
use sea_orm::{EntityTrait, QueryFilter, QuerySelect};
use uuid::Uuid;

use super::{Batch, Entry, Journal, Save, Write};
use crate::{
    domain::{
        Result,
        access::{Command, Order, Permit},
        id::TaskId,
        lifecycle::{self, RetryRules},
    },
    store::{
        code, directory::Mirror, entities::task, family::Family, padded::among, pool::Transaction, record::Row,
        usage::tally,
    },
};

impl Batch {
    pub async fn load(transaction: &Transaction, mirror: &Mirror, rules: RetryRules, writes: &[Write]) -> Result<Self> {
        let (head, directory) = mirror.lock(transaction).await?;
        let (entries, by_request, tallies, family) = Default::default();
        let (created, labels, awaited, records, admitted, released, spans) = Default::default();
        let (uploads, repeats_sweep, sweep, waits, ended, settles_waits) = Default::default();
        let now = Timestamp::now();
        let mut batch = Self {
            journal: Journal { last: head.last_event, events: Vec::new() },
            head,
            directory,
            rules,
            now,
            entries,
            by_request,
            tallies,
            uploads,
            repeats_sweep,
            sweep,
            created,
            labels,
            waits,
            awaited,
            ended,
            settles_waits,
            family,
            records,
            admitted,
            released,
            superseded: Vec::new(),
            spans,
        };

        let (mut ids, mut requests) = (Vec::new(), Vec::new());
        let (mut accounts, mut to_approve, mut to_kill) = (Vec::new(), Vec::new(), Vec::new());
        let mut new = Vec::new();
        for write in writes {
            match write {
                Write::Submit(submission) => {
                    requests.extend(submission.request);
                    new.push(&submission.needs);
                }
                Write::Sweep(sweep) => {
                    new.push(&sweep.needs);
                    batch.repeats_sweep = sweep.is_repeat(transaction).await?;
                }
                Write::Tell(told) => to_approve.push(told.waiter.0),
                Write::Orders(orders) | Write::Kill(orders) => {
                    for Order { task, command } in orders.iter().map(Permit::subject) {
                        if *command == Command::Resume { &mut to_approve } else { &mut ids }.push(task.0);
                        to_kill.extend((*command == Command::Kill).then_some(task.0));
                    }
                }
                Write::Change { id, .. } | Write::Expire(id) => ids.push(id.0),
                Write::Evict(it) => ids.extend(it.victims.iter().map(|victim| victim.task.0).chain([it.heir.0])),
                Write::AddPort(permit) => ids.push(permit.subject().0.0),
                Write::Reconsider(id) | Write::TakeTurn(id) => to_approve.push(id.0),
                Write::Record { .. } => {}
            }
        }
        ids.extend(&to_approve);
        ids.extend(HashSet::<_>::from_iter(new.iter().flat_map(|new| &new.parents).map(|parent| parent.0)));
        accounts.extend(HashSet::<_>::from_iter(new.iter().map(|new| &new.account)).into_iter().cloned());
        let codes = new.iter().flat_map(|new| new.codes.iter().map(|code| (new.account.1.clone(), code.clone())));
        for (owner, code) in HashSet::<_>::from_iter(codes) {
            batch.uploads.extend(code::find(transaction, &owner, &code).await?.map(|_| (owner, code)));
        }
        let (family, descendants) = Family::load(transaction, &to_kill).await?;
        batch.family = family;
        ids.extend(descendants);
        batch.find_repeats(transaction, &requests).await?;
        ids.extend(batch.by_request.values().map(|(id, _)| id.0));
        batch.fetch(transaction, &ids).await?;
        let leading = batch.entries.values().map(|entry| &entry.record.task).filter(|task| task.leads());
        let following: Vec<_> = leading.filter_map(|job| job.tensorboard_id.parse().ok()).collect();
        batch.fetch(transaction, &following).await?;
        accounts.extend(to_approve.iter().filter_map(|id| Some(batch.entries.get(&TaskId(*id))?.record.account())));
        // Such a task may be about to count towards its owner's quota again.
        let uncounted = batch.entries.values().filter(|entry| entry.record.task.exceeds_capacity());
        accounts.extend(uncounted.map(|entry| entry.record.account()));
        for account in accounts {
            if let Some(vc) = batch.directory.vc_by_id(account.0).filter(|_| !batch.tallies.contains_key(&account)) {
                let counted = tally(transaction, vc, &account.1).await?;
                batch.tallies.insert(account, counted);
            }
        }
        Ok(batch)
    }

    async fn find_repeats(&mut self, transaction: &Transaction, requests: &[Uuid]) -> Result<()> {
        use task::Column::{Id, RequestDigest, RequestKey};
        if !requests.is_empty() {
            let query = task::Entity::find().select_only().columns([RequestKey, Id, RequestDigest]);
            for (request, id, digest) in query.filter(among(RequestKey, requests)).into_tuple().all(transaction).await?
            {
                self.by_request.insert(request, (TaskId(id), digest));
            }
        }
        Ok(())
    }

    async fn fetch(&mut self, transaction: &Transaction, ids: &[Uuid]) -> Result<()> {
        for ids in ids.chunks(8192) {
            let query = task::Entity::find().filter(among(task::Column::Id, ids));
            query.into_partial_model().all(transaction).await?.into_iter().for_each(|row| self.adopt(row));
        }
        Ok(())
    }

    fn adopt(&mut self, row: Row) {
        let id = TaskId(row.id);
        if self.entries.contains_key(&id) {
            return;
        }
        let mut entry = Box::new(Entry { stored_version: row.version, record: row.into(), save: Save::Nothing });
        if entry.record.newly_damaged {
            tracing::error!(task = %id, "the stored task is damaged, so it has failed");
            entry.save = Save::StateOnly;
            entry.record.task.version += 1;
            self.ended.insert(id, entry.record.task.state());
            self.journal.add(&entry.record, vec![lifecycle::state_event(&entry.record.task, self.now)]);
        }
        self.entries.insert(id, entry);
    }
}
