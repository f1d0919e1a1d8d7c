//! This loop keeps the exposed ports of a running attempt open for as long as the task's virtual cluster allows them
//! and nobody removes them. An exposed port is reachable from outside the cluster, without going through the server.
//!
//! The attempt reconciler closes the ports when the attempt stops.

use std::{collections::HashMap, sync::Arc};

use tokio::time::sleep;

use crate::{
    control::{ControlLoopError, Controller, RetryBackoff},
    domain::base::id::AttemptId,
    launcher::ExposedPort,
};

/// Runs until it is dropped.
pub async fn run(control: Arc<Controller>, id: AttemptId) {
    let mut task_changes = control.store.subscribe_to_task_changes(Some(id.task));
    let mut directory_changes = control.store.watch_directory();
    let mut is_open_by_port = HashMap::new();
    let mut retry = RetryBackoff::default();
    loop {
        match reconcile_exposed_ports(&control, id, &mut is_open_by_port).await {
            Ok(()) => {
                retry = RetryBackoff::default();
                tokio::select! {
                    () = task_changes.notified() => {}
                    Ok(()) = directory_changes.changed() => {}
                }
            }
            Err(error) => sleep(retry.delay_after_failure("expose a port", &error)).await,
        }
    }
}

/// Opens each port that is allowed, and closes every other port. A port that fails holds up no other port.
///
/// `is_open_by_port` has an entry, by port index, for each port that is known to be open or known to be closed.
async fn reconcile_exposed_ports(
    control: &Controller,
    id: AttemptId,
    is_open_by_port: &mut HashMap<usize, bool>,
) -> Result<(), ControlLoopError> {
    let task = control.store.get_task(id.task).await?;
    let directory = control.store.directory().await?;
    let ports = ExposedPort::all_in_latest_attempt(&task).into_iter().filter(|(replica, _)| replica.attempt == id);
    let mut outcome = Ok(());
    for (replica, port) in ports {
        let denial = directory.vc(&task.virtual_cluster).and_then(|vc| vc.check_exposure(&port.service_type).err());
        let is_removed = task.is_port_removed(port.port_index);
        let denial = denial.filter(|_| !is_removed);
        let should_be_open = denial.is_none() && !is_removed;
        if is_open_by_port.get(&port.port_index) == Some(&should_be_open) {
            continue;
        }

        is_open_by_port.remove(&port.port_index);
        let port_outcome = if should_be_open {
            control.launcher.expose(&replica, &port).await
        } else {
            control.launcher.unexpose(&replica, &port).await
        };
        let problem = match (&port_outcome, &denial) {
            (Err(error), _) if is_removed => Some(format!("is still exposed: {error}")),
            (Err(error), None) => Some(format!("is not exposed yet: {error}")),
            (Ok(()), Some(denial)) => Some(format!("is not exposed: {denial}")),
            _ => None,
        };
        if let Some(problem) = problem {
            let warnings = vec![format!("port {} {problem}", port.port)];
            control.record_warnings(id, &replica.replica, warnings).await?;
        }
        match port_outcome {
            Ok(()) => _ = is_open_by_port.insert(port.port_index, should_be_open),
            Err(error) => outcome = Err(error.into()),
        }
    }
    outcome
}
