//! Reading all that a batch's writes will need.

use std::{
    collections::{HashMap, HashSet},
    mem::take,
};

use jiff::Timestamp;
use sea_orm::{ColumnTrait, Condition, EntityTrait, QueryFilter};

use super::{Batch, Entry, Journal, Save, Write};
use crate::{
    domain::{
        Result,
        access::{Command, Order, Permit},
        id::TaskId,
        lifecycle::{self, RetryRules},
    },
    store::{code, directory::Mirror, entities::task, family::Family, pool::Transaction, usage::tally},
};

fn by_id(ids: &[uuid::Uuid]) -> Vec<Condition> {
    ids.chunks(10_000).map(|ids| Condition::all().add(task::Column::Id.is_in(ids.iter().copied()))).collect()
}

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
            spans,
        };

        let (mut ids, mut requests) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let (mut accounts, mut to_approve, mut to_kill) = (Vec::new(), Vec::new(), Vec::new());
        let mut new = Vec::new();
        for write in writes {
            match write {
                Write::Submit(submission) => {
                    let owner = submission.permit.user();
                    submission.request_id.iter().for_each(|id| requests.entry(owner).or_default().push(id));
                    new.push(&submission.needs);
                }
                Write::Sweep(sweep) => {
                    new.push(&sweep.needs);
                    batch.repeats_sweep = sweep.is_repeat(transaction).await?;
                }
                Write::Tell(told) => to_approve.push(told.waiter.0),
                Write::Orders(orders) => {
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
        let by_request = requests.into_iter().map(|(owner, ids)| {
            Condition::all().add(task::Column::Owner.eq(owner)).add(task::Column::RequestId.is_in(ids))
        });
        batch.fetch(transaction, by_id(&ids).into_iter().chain(by_request).collect()).await?;
        let leading = batch.entries.values().map(|entry| &entry.record.task).filter(|task| task.leads());
        let following: Vec<_> = leading.filter_map(|job| job.tensorboard_id.parse().ok()).collect();
        batch.fetch(transaction, by_id(&following)).await?;
        accounts.extend(to_approve.iter().filter_map(|id| Some(batch.entries.get(&TaskId(*id))?.record.account())));
        for account in accounts {
            if let Some(vc) = batch.directory.vc_by_id(account.0).filter(|_| !batch.tallies.contains_key(&account)) {
                let counted = tally(transaction, vc, &account.1).await?;
                batch.tallies.insert(account, counted);
            }
        }
        Ok(batch)
    }

    async fn fetch(&mut self, transaction: &Transaction, conditions: Vec<Condition>) -> Result<()> {
        for condition in conditions {
            for row in task::Entity::find().filter(condition).all(transaction).await? {
                self.adopt(row);
            }
        }
        Ok(())
    }

    fn adopt(&mut self, mut row: task::Model) {
        let id = TaskId(row.id);
        if self.entries.contains_key(&id) {
            return;
        }
        self.by_request.extend(row.request_id.take().map(|request| ((row.owner.clone(), request), id)));
        let (request_digest, stored_version) = (take(&mut row.request_digest), row.version);
        let mut entry = Box::new(Entry { record: row.into(), request_digest, stored_version, save: Save::Nothing });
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
