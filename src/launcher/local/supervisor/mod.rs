//! The process that runs one replica for the server: it starts the program, records its output and exit code,
//! and stops it when asked. Its standard input is the folder's `stop` pipe, its standard output the `bell`.

pub(crate) mod code_archive;
pub(crate) mod output;
pub(crate) mod processes;

use std::{
    collections::BTreeMap,
    io::{self, PipeReader, Read},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use nix::{sys::signal::Signal, unistd::Pid};
use rustix::{
    io::Errno,
    process::{WaitOptions, wait},
};

use super::{
    confinement::Confinement,
    definition::ProcessDefinition,
    folders_and_secrets::HostFolder,
    landlock::{Rights, Rules},
    replica_folder::{OUTPUT_GREW, ReplicaFolder, STATUS_CHANGED, SupervisorStatus, none_if_not_found},
};
use crate::{
    domain::{lifecycle::Cause, quoted},
    plan::TENSORBOARD_RUNS_DIR,
    private_file,
    proto::{Reason, TaskKind},
};
use output::OutputRecorder;
use processes::signal_descendants;

/// The name that our program is a keeper under. It is not `yard`, so that stopping the server by name spares it.
pub const PROGRAM_NAME: &str = "keeper";

/// How often to try before leaving alone a process that cannot be killed, such as another user's.
const MAX_KILL_TRIES: u32 = 50;
/// How long such a process may hold the output open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn spawn_supervisor(
    program: &Path,
    folder: &ReplicaFolder,
    definition: &ProcessDefinition,
) -> io::Result<tokio::process::Child> {
    let (stop, bell) = folder.create(definition)?;
    let mut keeper = tokio::process::Command::new(program);
    keeper
        .arg0(PROGRAM_NAME)
        .arg(&folder.0)
        .env_clear()
        .current_dir("/")
        .stdin(stop)
        .stdout(bell)
        .stderr(Stdio::null())
        .spawn()
}

enum SupervisorEvent {
    StopRequested,
    ProgramExited(i32),
    AllProcessesExited,
}

/// The keeper's `main`.
pub fn run_supervisor(folder: PathBuf) -> io::Result<()> {
    // Leaves the server's terminal, and with it the signals of Ctrl-C and hang-up.
    nix::unistd::setsid()?;
    // Orphans of the program become our children, so that we know when the last is gone.
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;

    let folder = ReplicaFolder(folder);
    let definition = folder.read_definition()?;
    let report = |status| {
        // A full disk may pass. Giving up would make a finished job look lost, and run again.
        while folder.write_status(&status).is_err() && folder.0.exists() {
            thread::sleep(Duration::from_secs(1));
        }
        notify_server(STATUS_CHANGED);
    };
    folder.write_status(&SupervisorStatus::Starting)?;
    let (tell, mut happenings) = mpsc::channel();
    let asked = tell.clone();
    thread::spawn(move || io::stdin().read_exact(&mut [0]).map(|()| asked.send(SupervisorEvent::StopRequested)));
    let prepared = prepare_files(&folder, &definition, &mut happenings, report);
    let start = jiff::Timestamp::now().as_millisecond();
    let (group, output) = match prepared.and_then(|()| start_program(&definition)) {
        Ok(started) => started,
        Err(Cause { reason, message }) => {
            report(SupervisorStatus::NotStarted { reason: reason.into(), why: message });
            return Ok(());
        }
    };

    let (recording, recorded) = mpsc::channel::<()>();
    let recorder = OutputRecorder::new(folder.clone());
    thread::spawn(move || {
        recorder.record_until_eof(output, || notify_server(OUTPUT_GREW));
        drop(recording);
    });
    // Apart from the report, so that a full disk cannot keep the program from being stopped.
    let (code, stopped) = thread::scope(|scope| {
        scope.spawn(|| report(SupervisorStatus::Running { start, group: group.as_raw() }));
        thread::spawn(move || reap_children(group, &tell));
        supervise_until_exit(group, &happenings, Duration::from_millis(definition.grace_millis))
    });
    let end = jiff::Timestamp::now().as_millisecond();
    let _ = recorded.recv_timeout(OUTPUT_DRAIN_TIMEOUT);
    report(SupervisorStatus::Exited { start, end, code, stopped });
    Ok(())
}

/// A full pipe means that no server listens; the next one reads the folder when it starts.
fn notify_server(why: u8) {
    let _ = nix::unistd::write(io::stdout(), &[why]);
}

/// Makes the folders and files that the program needs. The spec chooses their paths, so for a confined program that is
/// done on a thread which is confined too.
fn prepare_files(
    folder: &ReplicaFolder,
    definition: &ProcessDefinition,
    happenings: &mut Receiver<SupervisorEvent>,
    report: impl Fn(SupervisorStatus) + Send,
) -> Result<(), Cause> {
    let make_files = move || {
        definition.code.iter().try_for_each(|copy| await_and_unpack_code(folder, copy, happenings, &report))?;
        definition.places.iter().try_for_each(HostFolder::create_or_check)?;
        enter_working_dir(definition).map_err(|why| Cause::new(Reason::CommandNotStarted, why))
    };
    let Some(confinement) = definition.program_confinement() else { return make_files() };
    confinement.writable.iter().chain(&confinement.read_only).try_for_each(HostFolder::create_or_check)?;
    let confine = || {
        confinement.make_folders()?;
        let mut rules = confinement.landlock_rules()?;
        rules.allow(&folder.0.canonicalize()?, Rights::Write)?;
        rules.enforce()
    };
    let confined = move || confine().map_err(confinement_failure).and_then(|()| make_files());
    thread::scope(|scope| scope.spawn(confined).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

fn confinement_failure(error: io::Error) -> Cause {
    Cause::new(Reason::CommandNotStarted, format!("could not be confined: {error}"))
}

fn await_and_unpack_code(
    folder: &ReplicaFolder,
    copy: &HostFolder,
    happenings: &Receiver<SupervisorEvent>,
    report: impl Fn(SupervisorStatus),
) -> Result<(), Cause> {
    copy.parent().create_or_check()?;
    let path = Path::new(&copy.path);
    if code_archive::is_unpacked(path) {
        return Ok(());
    }
    report(SupervisorStatus::AwaitingCode);
    while !folder.code_archive_path().exists() && !code_archive::is_unpacked(path) {
        if happenings.recv_timeout(Duration::from_millis(20)).is_ok() {
            return Err(Cause::new(Reason::Stopped, "was stopped"));
        }
    }
    report(SupervisorStatus::Starting);
    code_archive::unpack_archive(folder, path)
        .map_err(|error| Cause::new(Reason::VolumeProblem, format!("cannot unpack its code in {}: {error}", copy.path)))
}

fn start_program(definition: &ProcessDefinition) -> Result<(Pid, PipeReader), Cause> {
    let rules =
        definition.program_confinement().map(Confinement::landlock_rules).transpose().map_err(confinement_failure)?;
    spawn_program(definition, &definition.env_with_secrets()?, rules)
        .map_err(|why| Cause::new(Reason::CommandNotStarted, why))
}

/// Changes to the folder that the program starts in, and writes its script and its links.
fn enter_working_dir(definition: &ProcessDefinition) -> Result<(), String> {
    let folder = &definition.working_dir;
    let entered = if definition.create_working_dir { std::fs::create_dir_all(folder) } else { Ok(()) };
    entered
        .and_then(|()| std::env::set_current_dir(folder))
        .map_err(|error| format!("could not enter {folder}: {error}"))?;

    if let Some((path, contents)) = &definition.script_file {
        private_file::write(Path::new(path), contents).map_err(|error| format!("could not write {path}: {error}"))?;
    }
    if let Some(links) = &definition.links {
        make_tensorboard_links(links).map_err(|error| format!("could not link its sources in {folder}: {error}"))?;
    }

    Ok(())
}

fn spawn_program(
    definition: &ProcessDefinition,
    env: &BTreeMap<String, String>,
    rules: Option<Rules>,
) -> Result<(Pid, PipeReader), String> {
    let folder = &definition.working_dir;
    let (program, arguments) = definition.command.split_first().ok_or("has no command")?;
    let start = || {
        // A pipe rather than a file, which `echo >/dev/stderr` would truncate.
        let (output, input) = io::pipe()?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(env).process_group(0);
        if let Some(rules) = rules {
            // SAFETY: `enforce` only makes system calls.
            unsafe { command.pre_exec(move || rules.enforce()) };
        }
        let child = command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input).spawn()?;
        Ok((Pid::from_raw(child.id() as i32), output))
    };
    let service =
        TaskKind::ALL.into_iter().filter_map(TaskKind::http_program).find(|service| service.executable == program);
    let hint = match program {
        _ if let Some(service) = service => format!(". The server's PATH has no {program}; install {}", service.title),
        _ if program.contains(' ') => ". Give each argument by itself, or use `script` for a shell line".to_owned(),
        _ if program.contains('/') && !program.starts_with('/') => {
            format!(". It starts in {folder}; set `working_dir` for another")
        }
        _ => String::new(),
    };
    start().map_err(|error: io::Error| format!("could not run {}: {error}{hint}", quoted(program)))
}

/// An earlier attempt may have made them.
fn make_tensorboard_links(links: &BTreeMap<String, String>) -> io::Result<()> {
    none_if_not_found(std::fs::remove_dir_all(TENSORBOARD_RUNS_DIR))?;
    std::fs::create_dir(TENSORBOARD_RUNS_DIR)?;
    links
        .iter()
        .try_for_each(|(name, target)| std::os::unix::fs::symlink(target, Path::new(TENSORBOARD_RUNS_DIR).join(name)))
}

fn reap_children(leader: Pid, tell: &Sender<SupervisorEvent>) -> Result<(), mpsc::SendError<SupervisorEvent>> {
    loop {
        // nix's `wait` would lose the status of a process that a real-time signal ended.
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == leader.as_raw() => {
                // A signal is reported as shells and container runtimes do.
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                code.map_or(Ok(()), |code| tell.send(SupervisorEvent::ProgramExited(code)))?;
            }
            Err(Errno::CHILD) => return tell.send(SupervisorEvent::AllProcessesExited),
            _ => {}
        }
    }
}

/// Returns the program's exit code, and whether it was told to stop. All that it started is dead by then.
fn supervise_until_exit(group: Pid, happenings: &Receiver<SupervisorEvent>, grace: Duration) -> (i32, bool) {
    let exit = |happening| if let SupervisorEvent::ProgramExited(code) = happening { Some(code) } else { None };
    let mut code = happenings.recv().ok().and_then(exit);
    let stopped = code.is_none();
    let mut all_exit_within = |time: Duration| {
        let end = Instant::now() + time;
        loop {
            match happenings.recv_timeout(end.saturating_duration_since(Instant::now())) {
                Ok(SupervisorEvent::ProgramExited(exited)) => code = Some(exited),
                Ok(SupervisorEvent::StopRequested) => {}
                Ok(SupervisorEvent::AllProcessesExited) => return true,
                Err(_) => return false,
            }
        }
    };
    if stopped {
        // A script's shell dies at once, but its children have the whole grace period to save.
        signal_descendants(group, Signal::SIGTERM);
    }
    let mut wait = if stopped { grace } else { Duration::from_millis(5) };
    // Again and again, since a process may fork while it is being found.
    for _ in 0..MAX_KILL_TRIES {
        if all_exit_within(std::mem::replace(&mut wait, Duration::from_millis(100))) {
            break;
        }
        signal_descendants(group, Signal::SIGKILL);
    }
    let code = code.or_else(|| happenings.iter().find_map(exit));
    (code.unwrap_or(128 + Signal::SIGKILL as i32), stopped)
}
