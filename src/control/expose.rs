//! Opens the exposed ports of an attempt while it runs. Its driver closes them.

use std::{collections::HashSet, sync::Arc};

use tokio::time::sleep;

use super::{Control, Retry, Setback};
use crate::{
    domain::{
        id::AttemptId,
        lifecycle::{Change, Sighting},
    },
    launcher::Exposure,
};

/// Runs until it is dropped.
pub async fn run(control: Arc<Control>, id: AttemptId) {
    let (mut changed, mut opened, mut retry) = (control.store.listen(Some(id.task)), HashSet::new(), Retry::default());
    loop {
        match open_new(&control, id, &mut opened).await {
            Ok(()) => changed.rung().await,
            Err(setback) => sleep(retry.after("expose a port", &setback)).await,
        }
    }
}

/// `opened` holds the places of the ports that need nothing more. One that fails holds up no other.
async fn open_new(control: &Control, id: AttemptId, opened: &mut HashSet<usize>) -> Result<(), Setback> {
    let (task, directory) = (control.store.task(id.task).await?, control.store.directory().await?);
    let mut outcome = Ok(());
    for (replica, exposure) in Exposure::all(&task) {
        if replica.attempt != id || opened.contains(&exposure.place) {
            continue;
        }
        let allowed =
            directory.vc(&task.virtual_cluster).map_or(Ok(()), |vc| vc.check_exposure(&exposure.service_type));
        let exposed = match allowed {
            Ok(()) => control.launcher.expose(&replica, &exposure).await.map_err(Setback::from),
            Err(denied) => Err(denied.into()),
        };
        let Err(setback) = exposed else {
            opened.insert(exposure.place);
            continue;
        };
        let warnings = vec![format!("port {} is not exposed yet: {setback}", exposure.port)];
        let sightings = vec![(0, Sighting { warnings, ..Sighting::default() })];
        control.store.apply(id.task, Change::Observe { attempt: id.number, sightings }).await?;
        outcome = Err(setback);
    }
    outcome
}
