//! Implements the supervisor, the process that runs one local replica for the server.
//!
//! The supervisor starts the program, records its output and exit code in the replica's folder, and stops the program
//! when asked. It outlives the server, so a restart of the server loses neither the program nor its outcome. The
//! supervisor's standard input is the folder's stop pipe, and its standard output is the folder's notification pipe.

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

use self::{output::OutputRecorder, processes::signal_descendants};
use super::{
    confinement::Confinement,
    definition::ProcessDefinition,
    folders_and_secrets::HostFolder,
    landlock::{Rights, Rules},
    missing_file::none_if_not_found,
    replica_folder::{OUTPUT_GREW, ReplicaFolder, STATUS_CHANGED, SupervisorStatus},
};
use crate::{
    domain::{lifecycle::Cause, quoted},
    plan::TENSORBOARD_RUNS_DIR,
    private_file,
    proto::{Reason, TaskKind},
};

/// The process name under which the server's executable acts as a supervisor. It is not `yard`, so that killing the
/// server by name spares the supervisors.
pub const PROGRAM_NAME: &str = "keeper";

/// How many times to send SIGKILL before giving up on a process that cannot be killed, such as another user's.
const MAX_KILL_TRIES: u32 = 50;
/// How long to wait for the end of the output, which a process that could not be killed may hold open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Creates the replica's folder, and starts a supervisor for it. The server calls this, with its own executable as
/// `program`.
pub(super) fn spawn_supervisor(
    program: &Path,
    folder: &ReplicaFolder,
    definition: &ProcessDefinition,
) -> io::Result<tokio::process::Child> {
    let (stop_pipe, notification_pipe) = folder.create(definition)?;
    let mut command = tokio::process::Command::new(program);
    command
        .arg0(PROGRAM_NAME)
        .arg(&folder.0)
        .env_clear()
        .current_dir("/")
        .stdin(stop_pipe)
        .stdout(notification_pipe)
        .stderr(Stdio::null())
        .spawn()
}

/// What the supervisor's other threads report to its main thread.
enum SupervisorEvent {
    StopRequested,
    ProgramExited(i32),
    /// The program and all of its descendants have exited.
    AllProcessesExited,
}

/// The `main` function of a supervisor process.
pub fn run_supervisor(folder: PathBuf) -> io::Result<()> {
    // A new session detaches the supervisor from the server's terminal, and so from Ctrl-C and hang-up signals.
    nix::unistd::setsid()?;
    // The program's orphans become the supervisor's children, so that the supervisor knows when the last process is
    // gone.
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;

    let folder = ReplicaFolder(folder);
    let definition = folder.read_definition()?;
    let report_status = |status| {
        // The write is retried, because a full disk may get space again. Without its status, a finished job would look
        // lost, and would be run again.
        while folder.write_status(&status).is_err() && folder.0.exists() {
            thread::sleep(Duration::from_secs(1));
        }
        notify_server(STATUS_CHANGED);
    };
    folder.write_status(&SupervisorStatus::Starting)?;

    let (event_sender, mut events) = mpsc::channel();
    let stop_sender = event_sender.clone();
    thread::spawn(move || io::stdin().read_exact(&mut [0]).map(|()| stop_sender.send(SupervisorEvent::StopRequested)));

    let prepared = prepare_files(&folder, &definition, &mut events, report_status);
    let start = jiff::Timestamp::now().as_millisecond();
    let (group, output) = match prepared.and_then(|()| start_program(&definition)) {
        Ok(started) => started,
        Err(Cause { reason, message }) => {
            report_status(SupervisorStatus::NotStarted { reason: reason.into(), why: message });
            return Ok(());
        }
    };

    // Nothing is sent on this channel. The recorder's thread drops the sender when it has finished.
    let (recorder_running, recorder_finished) = mpsc::channel::<()>();
    let recorder = OutputRecorder::new(folder.clone());
    thread::spawn(move || {
        recorder.record_until_eof(output, || notify_server(OUTPUT_GREW));
        drop(recorder_running);
    });

    // The status is written on a thread of its own, so that a full disk cannot keep the program from being stopped.
    let (code, stopped) = thread::scope(|scope| {
        scope.spawn(|| report_status(SupervisorStatus::Running { start, group: group.as_raw() }));
        thread::spawn(move || reap_children(group, &event_sender));
        supervise_until_exit(group, &events, Duration::from_millis(definition.grace_millis))
    });

    let end = jiff::Timestamp::now().as_millisecond();
    let _ = recorder_finished.recv_timeout(OUTPUT_DRAIN_TIMEOUT);
    report_status(SupervisorStatus::Exited { start, end, code, stopped });
    Ok(())
}

/// Sends the server one byte that says what has changed. A failure is ignored: a full pipe means that no server is
/// listening, and the next server reads the folder when it starts.
fn notify_server(change: u8) {
    let _ = nix::unistd::write(io::stdout(), &[change]);
}

/// Creates the folders and files that the program needs. The spec chooses their paths, so if the program is confined to
/// certain paths, the work is done on a thread with the same limits.
fn prepare_files(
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
        prepare_working_dir(definition).map_err(|why| Cause::new(Reason::CommandNotStarted, why))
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
        if events.recv_timeout(Duration::from_millis(20)).is_ok() {
            return Err(Cause::new(Reason::Stopped, "was stopped"));
        }
    }

    report_status(SupervisorStatus::Starting);
    code_archive::unpack_archive(folder, path).map_err(|error| {
        Cause::new(Reason::VolumeProblem, format!("cannot unpack its code in {}: {error}", code_folder.path))
    })
}

/// Starts the program, confined if it must be. Returns its process group, and the pipe that carries its stdout and
/// stderr.
fn start_program(definition: &ProcessDefinition) -> Result<(Pid, PipeReader), Cause> {
    let rules =
        definition.program_confinement().map(Confinement::landlock_rules).transpose().map_err(confinement_failure)?;
    spawn_program(definition, &definition.env_with_secrets()?, rules)
        .map_err(|why| Cause::new(Reason::CommandNotStarted, why))
}

/// Changes to the program's working directory, and writes the program's script and TensorBoard links.
fn prepare_working_dir(definition: &ProcessDefinition) -> Result<(), String> {
    let folder = &definition.working_dir;
    let created = if definition.create_working_dir { std::fs::create_dir_all(folder) } else { Ok(()) };
    created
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

/// Spawns the program as the leader of a new process group. An error is a message for the task's owner.
fn spawn_program(
    definition: &ProcessDefinition,
    env: &BTreeMap<String, String>,
    rules: Option<Rules>,
) -> Result<(Pid, PipeReader), String> {
    let folder = &definition.working_dir;
    let (program, arguments) = definition.command.split_first().ok_or("has no command")?;
    let spawn = || {
        // The output goes to a pipe and not to a file, because `echo >/dev/stderr` would truncate a file.
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(env).process_group(0);
        if let Some(rules) = rules {
            // SAFETY: `enforce` only makes system calls.
            unsafe { command.pre_exec(move || rules.enforce()) };
        }
        let child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        Ok((Pid::from_raw(child.id() as i32), reader))
    };

    let http_program = TaskKind::ALL
        .into_iter()
        .filter_map(TaskKind::http_program)
        .find(|http_program| http_program.executable == program);
    let hint = match program {
        _ if let Some(http_program) = http_program => {
            format!(". The server's PATH has no {program}; install {}", http_program.title)
        }
        _ if program.contains(' ') => ". Give each argument by itself, or use `script` for a shell line".to_owned(),
        _ if program.contains('/') && !program.starts_with('/') => {
            format!(". The task starts in {folder}; set `working_dir` to start elsewhere")
        }
        _ => String::new(),
    };
    spawn().map_err(|error: io::Error| format!("could not run {}: {error}{hint}", quoted(program)))
}

/// Creates TensorBoard's folder of symlinks, replacing the folder that an earlier attempt may have left.
fn make_tensorboard_links(links: &BTreeMap<String, String>) -> io::Result<()> {
    none_if_not_found(std::fs::remove_dir_all(TENSORBOARD_RUNS_DIR))?;
    std::fs::create_dir(TENSORBOARD_RUNS_DIR)?;
    links
        .iter()
        .try_for_each(|(name, target)| std::os::unix::fs::symlink(target, Path::new(TENSORBOARD_RUNS_DIR).join(name)))
}

/// Reaps children until none is left. Reports the exit of `leader`, which is the program, and then that all processes
/// have exited.
fn reap_children(leader: Pid, event_sender: &Sender<SupervisorEvent>) -> Result<(), mpsc::SendError<SupervisorEvent>> {
    loop {
        // nix's `wait` would lose the status of a process that a real-time signal ended.
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid.as_raw_pid() == leader.as_raw() => {
                // Death by a signal is reported as 128 plus the signal's number, as shells and container runtimes do.
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                if let Some(code) = code {
                    event_sender.send(SupervisorEvent::ProgramExited(code))?;
                }
            }
            Err(Errno::CHILD) => return event_sender.send(SupervisorEvent::AllProcessesExited),
            _ => {}
        }
    }
}

/// Waits until the program exits or a stop is requested, and then ends every process that the program started. Returns
/// the program's exit code, and whether the program was asked to stop.
fn supervise_until_exit(group: Pid, events: &Receiver<SupervisorEvent>, grace_period: Duration) -> (i32, bool) {
    let exit_code_of = |event| if let SupervisorEvent::ProgramExited(code) = event { Some(code) } else { None };
    let mut exit_code = events.recv().ok().and_then(exit_code_of);
    let was_stopped = exit_code.is_none();
    if was_stopped {
        // A script's shell dies at once, but its children have the whole grace period to save their work.
        signal_descendants(group, Signal::SIGTERM);
    }

    let mut all_exit_within = |time_limit: Duration| {
        let deadline = Instant::now() + time_limit;
        loop {
            match events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(SupervisorEvent::ProgramExited(code)) => exit_code = Some(code),
                Ok(SupervisorEvent::StopRequested) => {}
                Ok(SupervisorEvent::AllProcessesExited) => return true,
                Err(_) => return false,
            }
        }
    };
    let mut time_limit = if was_stopped { grace_period } else { Duration::from_millis(5) };
    // SIGKILL is sent repeatedly, because a process may fork while the descendants are being listed.
    for _ in 0..MAX_KILL_TRIES {
        if all_exit_within(time_limit) {
            break;
        }
        signal_descendants(group, Signal::SIGKILL);
        time_limit = Duration::from_millis(100);
    }

    let exit_code = exit_code.or_else(|| events.iter().find_map(exit_code_of));
    (exit_code.unwrap_or(128 + Signal::SIGKILL as i32), was_stopped)
}
