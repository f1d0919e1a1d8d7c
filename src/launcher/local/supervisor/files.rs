//! Prepares the folders and files that a local replica needs before its program starts.

use std::{collections::BTreeMap, io, path::Path, sync::mpsc::Receiver, thread, time::Duration};

use super::{POLL_INTERVAL, SupervisorEvent, code_archive, confinement_failure};
use crate::{
    domain::lifecycle::Cause,
    launcher::local::{
        definition::ProcessDefinition,
        folders_and_secrets::HostFolder,
        landlock::Rights,
        missing_file::none_if_not_found,
        replica_folder::{ReplicaFolder, SupervisorStatus},
    },
    plan::TENSORBOARD_RUNS_DIR,
    private_file,
    proto::Reason,
};

/// Creates the folders and files that the program needs. The spec chooses their paths, so if the program is confined to
/// certain paths, the work is done on a thread that can reach no more than the program can.
pub(super) fn prepare_files(
    folder: &ReplicaFolder,
    definition: &ProcessDefinition,
    events: &mut Receiver<SupervisorEvent>,
    report_status: impl Fn(SupervisorStatus) + Send,
) -> Result<(), Cause> {
    let make_files = move || {
        if let Some(code_folder) = &definition.code {
            await_and_unpack_code(folder, code_folder, events, &report_status)?;
        }
        definition.places.iter().try_for_each(HostFolder::create_or_check)?;
        prepare_inputs(definition, events)?;
        prepare_working_dir(definition).map_err(|why| Cause::new(Reason::CommandNotStarted, why))
    };
    let Some(confinement) = definition.program_confinement() else { return make_files() };

    confinement.writable.iter().chain(&confinement.read_only).try_for_each(HostFolder::create_or_check)?;
    let confine = || {
        confinement.make_folders()?;
        // Copying an input runs the system's programs. Otherwise the shorter list of rules is enough.
        let mut rules = if definition.inputs.is_empty() {
            confinement.landlock_rules_for_folders()?
        } else {
            confinement.landlock_rules()?
        };
        rules.allow(&folder.0.canonicalize()?, Rights::Write)?;
        rules.enforce()
    };
    let confined = move || confine().map_err(confinement_failure).and_then(|()| make_files());
    thread::scope(|scope| scope.spawn(confined).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// Waits for the server to deliver the code archive, and unpacks it, unless `code_folder` already holds the code. A
/// stop request ends the wait.
fn await_and_unpack_code(
    folder: &ReplicaFolder,
    code_folder: &HostFolder,
    events: &Receiver<SupervisorEvent>,
    report_status: impl Fn(SupervisorStatus),
) -> Result<(), Cause> {
    code_folder.parent().create_or_check()?;
    let path = Path::new(&code_folder.path);
    if code_archive::is_unpacked(path) {
        return Ok(());
    }

    report_status(SupervisorStatus::AwaitingCode);
    while !folder.code_archive_path().exists() && !code_archive::is_unpacked(path) {
        fail_if_stopped(events, POLL_INTERVAL)?;
    }

    report_status(SupervisorStatus::Starting);
    code_archive::unpack_archive(folder, path).map_err(|error| {
        Cause::new(Reason::VolumeProblem, format!("cannot unpack its code in {}: {error}", code_folder.path))
    })
}

/// Waits for up to `wait`, and fails if a stop request has arrived by then.
fn fail_if_stopped(events: &Receiver<SupervisorEvent>, wait: Duration) -> Result<(), Cause> {
    match events.recv_timeout(wait) {
        Ok(_) => Err(Cause::new(Reason::Stopped, "was stopped")),
        Err(_) => Ok(()),
    }
}

/// Creates the copies and symlinks of the replica's inputs. A stop request takes effect before the next copy begins.
fn prepare_inputs(definition: &ProcessDefinition, events: &Receiver<SupervisorEvent>) -> Result<(), Cause> {
    for input in &definition.inputs {
        fail_if_stopped(events, Duration::ZERO)?;
        input.create().map_err(|error| {
            Cause::new(Reason::VolumeProblem, format!("cannot get its input {}: {error}", input.job_folder.display()))
        })?;
    }
    Ok(())
}

/// Changes to the program's working directory, and writes the task's scripts and symlinks.
fn prepare_working_dir(definition: &ProcessDefinition) -> Result<(), String> {
    let folder = &definition.working_dir;
    let created = if definition.create_working_dir { std::fs::create_dir_all(folder) } else { Ok(()) };
    created
        .and_then(|()| std::env::set_current_dir(folder))
        .map_err(|error| format!("could not enter {folder}: {error}"))?;

    // Every attempt writes its scripts anew, so they need not survive a power cut.
    if let Some((path, contents)) = &definition.script_file {
        private_file::write_without_sync(Path::new(path), contents)
            .map_err(|error| format!("could not write {path}: {error}"))?;
    }
    if let Some(setup) = &definition.setup {
        private_file::write_without_sync(&setup.path, &setup.text)
            .map_err(|error| format!("could not write {}: {error}", setup.path.display()))?;
    }
    if let Some(links) = &definition.links {
        make_tensorboard_links(links).map_err(|error| format!("could not link its sources in {folder}: {error}"))?;
    }

    Ok(())
}

/// Creates TensorBoard's folder of symlinks, replacing the folder that an earlier attempt may have left.
fn make_tensorboard_links(links: &BTreeMap<String, String>) -> io::Result<()> {
    none_if_not_found(std::fs::remove_dir_all(TENSORBOARD_RUNS_DIR))?;
    std::fs::create_dir(TENSORBOARD_RUNS_DIR)?;
    links
        .iter()
        .try_for_each(|(name, target)| std::os::unix::fs::symlink(target, Path::new(TENSORBOARD_RUNS_DIR).join(name)))
}
