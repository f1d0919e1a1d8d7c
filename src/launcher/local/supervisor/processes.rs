//! Finds and signals all of a job's processes, including processes that have left the job's process group, as the
//! children of `timeout` and `torchrun` do.

use std::{collections::HashMap, fs};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::{Pid, getpgid},
};
use rustix::{
    io::Errno,
    process::{WaitId, WaitIdOptions, waitid},
};

use crate::domain::base::id::AttemptId;

/// Yields the id of every process, with the contents of its file `/proc/PID/FILE`.
fn read_proc_files(file: &str) -> impl Iterator<Item = (Pid, Vec<u8>)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        Some((pid, fs::read(entry.path().join(file)).ok()?))
    })
}

/// Signals the process group `group`, and every descendant of this process outside that group. No process is signalled
/// twice.
///
/// The group comes first, and parents come before their children. A script that outlived its killed child would report
/// the child's death in the log, and go on to its next command.
pub fn signal_descendants(group: Pid, signal: Signal) {
    // Reading all of /proc is slow on a busy machine, and usually nothing is left once the program has exited.
    let leave_children_as_they_are = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if matches!(waitid(WaitId::All, leave_children_as_they_are), Err(Errno::CHILD)) {
        return;
    }

    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for (pid, stat) in read_proc_files("stat") {
        // The command's name, in parentheses, may hold any character. The state and the parent's id follow it.
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(1)?.parse().ok());
        children.entry(Pid::from_raw(parent.unwrap_or(0))).or_default().push(pid);
    }

    let mut descendants = children.remove(&Pid::this()).unwrap_or_default();
    let mut has_descendant_in_group = false;
    let mut outside_group = Vec::new();
    while let Some(pid) = descendants.pop() {
        descendants.extend(children.remove(&pid).unwrap_or_default());
        match getpgid(Some(pid)) {
            Ok(process_group) if process_group == group => has_descendant_in_group = true,
            _ => outside_group.push(pid),
        }
    }

    // The id of a group that has emptied may belong to someone else's group by now.
    if has_descendant_in_group {
        let _ = killpg(group, signal);
    }
    for pid in outside_group {
        let _ = kill(pid, signal);
    }
}

/// Kills the attempt's processes that no supervisor watches over. Process ids are reused, so only a process's
/// environment proves that it belongs to the attempt. If such a process is in `group`, the whole group is killed.
pub fn kill_orphaned_processes(group: Option<Pid>, attempt: AttemptId) {
    let attempt_variables = [format!("YARD_TASK_ID={}", attempt.task), format!("YARD_ATTEMPT={}", attempt.number)];
    for (pid, env) in read_proc_files("environ") {
        if attempt_variables
            .iter()
            .all(|variable| env.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes()))
        {
            let _ = match group.filter(|group| getpgid(Some(pid)) == Ok(*group)) {
                Some(group) => killpg(group, Signal::SIGKILL),
                None => kill(pid, Signal::SIGKILL),
            };
        }
    }
}
