//! Finding and signalling all of a job's processes, also those that left its group, as `timeout` and `torchrun` do.

use std::{collections::HashMap, fs};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::{Pid, getpgid},
};

use crate::domain::base::id::AttemptId;

/// Every process, with its file of that name in `/proc`.
fn read_proc_files(file: &str) -> impl Iterator<Item = (Pid, Vec<u8>)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        Some((pid, fs::read(entry.path().join(file)).ok()?))
    })
}

/// Signals `group` and every other descendant of this process, each once.
pub fn signal_descendants(group: Pid, signal: Signal) {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for (pid, stat) in read_proc_files("stat") {
        // The name in brackets may hold anything. The state and the parent follow it.
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(1)?.parse().ok());
        children.entry(Pid::from_raw(parent.unwrap_or(0))).or_default().push(pid);
    }
    let (mut descendants, mut group_is_ours) = (children.remove(&Pid::this()).unwrap_or_default(), false);
    while let Some(pid) = descendants.pop() {
        descendants.extend(children.remove(&pid).unwrap_or_default());
        match getpgid(Some(pid)) {
            Ok(own) if own == group => group_is_ours = true,
            _ => _ = kill(pid, signal),
        }
    }
    // The id of a group that has emptied may be someone else's by now.
    if group_is_ours {
        let _ = killpg(group, signal);
    }
}

/// Kills what no keeper watches over. Process ids are reused, so only the environment proves whose a process is.
pub fn kill_orphaned_processes(group: Option<Pid>, attempt: AttemptId) {
    let marks = [format!("YARD_TASK_ID={}", attempt.task), format!("YARD_ATTEMPT={}", attempt.number)];
    for (pid, env) in read_proc_files("environ") {
        if marks.iter().all(|mark| env.split(|byte| *byte == 0).any(|entry| entry == mark.as_bytes())) {
            let _ = match group.filter(|group| getpgid(Some(pid)) == Ok(*group)) {
                Some(group) => killpg(group, Signal::SIGKILL),
                None => kill(pid, Signal::SIGKILL),
            };
        }
    }
}
