//! Keeps the exposed ports of a running attempt open for as long as that is allowed. Its driver closes them at the end.

use std::{collections::HashMap, sync::Arc};

use tokio::time::sleep;

use super::{Control, Retry, Setback};
use crate::{domain::id::AttemptId, launcher::Exposure};

/// Runs until it is dropped.
pub async fn run(control: Arc<Control>, id: AttemptId) {
    let (mut changed, mut directories) = (control.store.listen(Some(id.task)), control.store.watch_directory());
    let (mut open, mut retry) = (HashMap::new(), Retry::default());
    loop {
        match settle(&control, id, &mut open).await.inspect(|()| retry = Retry::default()) {
            Ok(()) => tokio::select! { () = changed.rung() => {}, Ok(()) = directories.changed() => {} },
            Err(setback) => sleep(retry.after("expose a port", &setback)).await,
        }
    }
}

/// `open` says by their places which ports are known to be open or closed. One that fails holds up no other.
async fn settle(control: &Control, id: AttemptId, open: &mut HashMap<usize, bool>) -> Result<(), Setback> {
    let (task, directory) = (control.store.task(id.task).await?, control.store.directory().await?);
    let mut outcome = Ok(());
    for (replica, exposure) in Exposure::all(&task).into_iter().filter(|(replica, _)| replica.attempt == id) {
        let denial = directory.vc(&task.virtual_cluster).and_then(|vc| vc.check_exposure(&exposure.service_type).err());
        if open.get(&exposure.place) == Some(&denial.is_none()) {
            continue;
        }
        open.remove(&exposure.place);
        let done = match denial {
            None => control.launcher.expose(&replica, &exposure).await,
            Some(_) => control.launcher.conceal(&replica, &exposure).await,
        };
        let problem = match (&done, &denial) {
            (Err(error), None) => Some(format!("is not exposed yet: {error}")),
            (Ok(()), Some(denial)) => Some(format!("is not exposed: {denial}")),
            _ => None,
        };
        if let Some(problem) = problem {
            let warnings = vec![format!("port {} {problem}", exposure.port)];
            control.warn(id, &replica.replica, warnings).await?;
        }
        outcome = done.map(|()| _ = open.insert(exposure.place, denial.is_none())).map_err(Setback::from).and(outcome);
    }
    outcome
}
