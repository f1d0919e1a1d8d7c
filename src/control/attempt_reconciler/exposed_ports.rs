//! Keeps the exposed ports of a running attempt open for as long as that is allowed. Its driver closes them at the end.

use std::{collections::HashMap, sync::Arc};

use tokio::time::sleep;

use crate::{
    control::{ControlLoopError, Controller, RetryBackoff},
    domain::base::id::AttemptId,
    launcher::ExposedPort,
};

/// Runs until it is dropped.
pub async fn run(control: Arc<Controller>, id: AttemptId) {
    let (mut changed, mut directories) =
        (control.store.subscribe_to_task_changes(Some(id.task)), control.store.watch_directory());
    let (mut open, mut retry) = (HashMap::new(), RetryBackoff::default());
    loop {
        match reconcile_exposed_ports(&control, id, &mut open).await.inspect(|()| retry = RetryBackoff::default()) {
            Ok(()) => tokio::select! { () = changed.notified() => {}, Ok(()) = directories.changed() => {} },
            Err(setback) => sleep(retry.delay_after_failure("expose a port", &setback)).await,
        }
    }
}

/// `open` says by their places which ports are known to be open or closed. One that fails holds up no other.
async fn reconcile_exposed_ports(
    control: &Controller,
    id: AttemptId,
    open: &mut HashMap<usize, bool>,
) -> Result<(), ControlLoopError> {
    let (task, directory) = (control.store.get_task(id.task).await?, control.store.directory().await?);
    let mut outcome = Ok(());
    for (replica, exposure) in
        ExposedPort::all_in_latest_attempt(&task).into_iter().filter(|(replica, _)| replica.attempt == id)
    {
        let denial = directory.vc(&task.virtual_cluster).and_then(|vc| vc.check_exposure(&exposure.service_type).err());
        if open.get(&exposure.port_index) == Some(&denial.is_none()) {
            continue;
        }
        open.remove(&exposure.port_index);
        let done = match denial {
            None => control.launcher.expose(&replica, &exposure).await,
            Some(_) => control.launcher.unexpose(&replica, &exposure).await,
        };
        let problem = match (&done, &denial) {
            (Err(error), None) => Some(format!("is not exposed yet: {error}")),
            (Ok(()), Some(denial)) => Some(format!("is not exposed: {denial}")),
            _ => None,
        };
        if let Some(problem) = problem {
            let warnings = vec![format!("port {} {problem}", exposure.port)];
            control.record_warnings(id, &replica.replica, warnings).await?;
        }
        outcome = done
            .map(|()| _ = open.insert(exposure.port_index, denial.is_none()))
            .map_err(ControlLoopError::from)
            .and(outcome);
    }
    outcome
}
