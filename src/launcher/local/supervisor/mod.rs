//! Implements the supervisor, the process that runs one local replica for the server.
//!
//! The supervisor starts the program, records its output and exit code in the replica's folder, and stops the program
//! when asked. It outlives the server, so a restart of the server loses neither the program nor its outcome. The
//! supervisor's standard input is the folder's stop pipe, and its standard output is the folder's notification pipe.

pub(crate) mod code_archive;
mod files;
pub(crate) mod output;
pub(crate) mod processes;

use std::{
    collections::BTreeMap,
    io::{self, PipeWriter, Read, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use nix::{sys::signal::Signal, unistd::Pid};
use rustix::{
    io::Errno,
    process::{WaitOptions, wait},
};

use self::{files::prepare_files, output::OutputRecorder, processes::signal_descendants};
use super::{
    confinement::Confinement,
    definition::ProcessDefinition,
    landlock::Rules,
    replica_folder::{OUTPUT_GREW, ReplicaFolder, STATUS_CHANGED, SupervisorStatus},
};
use crate::{
    domain::{
        lifecycle::{Cause, keep_on_failure::KEPT_NOTICE_START},
        quoted,
    },
    proto::{Reason, TaskKind},
};

/// The process name under which the server's executable acts as a supervisor. It is not `yard`, so that killing the
/// server by name spares the supervisors.
pub const PROGRAM_NAME: &str = "keeper";

/// How often the supervisor looks whether the code has arrived, or whether the set-up script has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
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
    let not_started = |Cause { reason, message }| SupervisorStatus::NotStarted { reason: reason.into(), why: message };
    if let Err(cause) = prepared {
        report_status(not_started(cause));
        return Ok(());
    }

    // The output goes to a pipe and not to a file, because `echo >/dev/stderr` would truncate a file.
    let (output_reader, mut output) = io::pipe()?;
    // Nothing is sent on this channel. The recorder's thread drops the sender when it has finished.
    let (recorder_running, recorder_finished) = mpsc::channel::<()>();
    let recorder = OutputRecorder::new(folder.clone());
    thread::spawn(move || {
        recorder.record_until_eof(output_reader, || notify_server(OUTPUT_GREW));
        drop(recorder_running);
    });

    let mut in_setup = false;
    let mut run_until_exit = || {
        if let Some(setup) = &definition.setup {
            let child = start_process(&definition, &setup.command, &output)?;
            let group = process_group(&child);
            // One try is enough, because a later status replaces this one.
            let _ = folder.write_status(&SupervisorStatus::Running { start, group: group.as_raw() });
            notify_server(STATUS_CHANGED);
            if let Some(event) = await_setup(child, &events) {
                in_setup = true;
                let _ = event_sender.send(event);
                return Ok(supervise(group, &definition, &event_sender, &events));
            }
        }

        let group = process_group(&start_process(&definition, &definition.command, &output)?);
        let running = SupervisorStatus::Running { start, group: group.as_raw() };
        Ok(thread::scope(|scope| {
            if folder.write_status(&running).is_ok() {
                notify_server(STATUS_CHANGED);
            } else {
                // The retries get a thread of their own, so that a full disk cannot keep the program from being
                // stopped.
                scope.spawn(|| report_status(running));
            }
            supervise(group, &definition, &event_sender, &events)
        }))
    };
    let status = match run_until_exit() {
        Ok(ProgramEnd { code, stopped, is_stop_requested }) => {
            if code != 0 && !is_stop_requested && !definition.keep_on_failure.is_zero() {
                let _ = output.write_all(format!("\n{KEPT_NOTICE_START}{code}]\n").as_bytes());
                // Only a request to stop can still arrive.
                let _ = events.recv_timeout(definition.keep_on_failure);
            }
            SupervisorStatus::Exited { start, end: jiff::Timestamp::now().as_millisecond(), code, stopped, in_setup }
        }
        Err(cause) => {
            // The set-up script may have left processes behind.
            signal_descendants(Pid::this(), Signal::SIGKILL);
            not_started(cause)
        }
    };

    drop(output);
    let _ = recorder_finished.recv_timeout(OUTPUT_DRAIN_TIMEOUT);
    report_status(status);
    Ok(())
}

fn process_group(leader: &Child) -> Pid {
    Pid::from_raw(leader.id() as i32)
}

/// Waits for the set-up script. Returns `None` if it has succeeded, and otherwise the event that has ended the wait.
fn await_setup(mut setup: Child, events: &Receiver<SupervisorEvent>) -> Option<SupervisorEvent> {
    loop {
        if let Ok(stop_request) = events.recv_timeout(POLL_INTERVAL) {
            return Some(stop_request);
        }
        if let Ok(Some(status)) = setup.try_wait() {
            let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default());
            return (code != 0).then_some(SupervisorEvent::ProgramExited(code));
        }
    }
}

/// Sends the server one byte that says what has changed. A failure is ignored: a full pipe means that no server is
/// listening, and the next server reads the folder when it starts.
fn notify_server(change: u8) {
    let _ = nix::unistd::write(io::stdout(), &[change]);
}

fn confinement_failure(error: io::Error) -> Cause {
    Cause::new(Reason::CommandNotStarted, format!("could not be confined: {error}"))
}

/// Starts the program or the set-up script, confined if it must be, with its stdout and stderr going to `output`.
fn start_process(definition: &ProcessDefinition, command: &[String], output: &PipeWriter) -> Result<Child, Cause> {
    let rules =
        definition.program_confinement().map(Confinement::landlock_rules).transpose().map_err(confinement_failure)?;
    spawn_process(command, &definition.working_dir, &definition.env_with_secrets()?, rules, output)
        .map_err(|why| Cause::new(Reason::CommandNotStarted, why))
}

/// Spawns `command` as the leader of a new process group. An error is a message for the task's owner.
fn spawn_process(
    command: &[String],
    folder: &str,
    env: &BTreeMap<String, String>,
    rules: Option<Rules>,
    output: &PipeWriter,
) -> Result<Child, String> {
    let (program, arguments) = command.split_first().ok_or("has no command")?;
    let spawn = || {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(env).process_group(0);
        if let Some(rules) = rules {
            // SAFETY: `enforce` only makes system calls.
            unsafe { command.pre_exec(move || rules.enforce()) };
        }
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()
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

/// How a program, or a set-up script that did not succeed, has ended.
struct ProgramEnd {
    code: i32,
    /// Whether the program was asked to stop before it exited.
    stopped: bool,
    /// Whether a stop has been requested, before or after the program's exit.
    is_stop_requested: bool,
}

/// Waits until the leader of `group` exits or a stop is requested, and then ends every process of the replica.
fn supervise(
    group: Pid,
    definition: &ProcessDefinition,
    event_sender: &Sender<SupervisorEvent>,
    events: &Receiver<SupervisorEvent>,
) -> ProgramEnd {
    let event_sender = event_sender.clone();
    thread::spawn(move || reap_children(group, &event_sender));
    let grace_period = Duration::from_millis(definition.grace_millis);
    let exit_code_of = |event| if let SupervisorEvent::ProgramExited(code) = event { Some(code) } else { None };
    let mut exit_code = events.recv().ok().and_then(exit_code_of);
    let was_stopped = exit_code.is_none();
    let mut is_stop_requested = was_stopped;
    if was_stopped {
        // A script's shell dies at once, but its children have the whole grace period to save their work.
        signal_descendants(group, Signal::SIGTERM);
    }

    let mut all_exit_within = |time_limit: Duration| {
        let deadline = Instant::now() + time_limit;
        loop {
            match events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(SupervisorEvent::ProgramExited(code)) => exit_code = Some(code),
                Ok(SupervisorEvent::StopRequested) => is_stop_requested = true,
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
    ProgramEnd { code: exit_code.unwrap_or(128 + Signal::SIGKILL as i32), stopped: was_stopped, is_stop_requested }
}
