//! From a plan to the processes that run it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    domain::id::TaskId,
    launcher::Definitions,
    plan::{Plan, Program},
};

/// All that a task gets of the server's environment.
const INHERITED: [&str; 8] = ["PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ"];
const DEVICES: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Debug, Serialize, Deserialize)]
pub struct Definition {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub working_dir: String,
    /// The folder is the task's own, rather than one that the spec names.
    pub create_working_dir: bool,
    pub gpus: usize,
    pub grace_millis: u64,
    /// The server's, which holds the replica's folder.
    pub data_dir: String,
}

impl Definition {
    pub fn devices(&self) -> Vec<String> {
        self.env.get(DEVICES).into_iter().flat_map(|devices| devices.split_terminator(',')).map(str::to_owned).collect()
    }

    pub fn set_devices(&mut self, devices: &[String]) {
        self.env.insert(DEVICES.into(), devices.join(","));
    }
}

/// Where a task works unless its spec names a folder.
pub fn own_folder(data_dir: &Path, task: TaskId) -> PathBuf {
    data_dir.join("work").join(task.to_string())
}

pub fn define(plan: &Plan, data_dir: &Path) -> Definitions {
    let own_folder = own_folder(data_dir, plan.attempt.task);
    let spec = plan.spec.message();
    let inherited = INHERITED.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    let replicas = plan.replicas.iter().map(|replica| {
        let definition = Definition {
            command: match &replica.program {
                Program::Command(command) => command.clone(),
                Program::Script(script) => vec!["/bin/sh".into(), "-c".into(), script.clone(), "sh".into()],
            },
            env: inherited.clone().chain(replica.env.clone()).filter(|(name, _)| name != DEVICES).collect(),
            working_dir: spec.working_dir.clone().unwrap_or_else(|| own_folder.to_string_lossy().into_owned()),
            create_working_dir: spec.working_dir.is_none(),
            gpus: plan.spec.need().gpus as usize,
            grace_millis: plan.spec.grace_period().as_millis() as u64,
            data_dir: data_dir.to_string_lossy().into_owned(),
        };
        serde_json::json!(definition).to_string()
    });

    let resources = spec.resources.clone().unwrap_or_default();
    let ignorable = [
        ("image", spec.image.is_some()),
        ("resources.cpu", resources.cpu.is_some()),
        ("resources.memory", resources.memory.is_some()),
        ("resources.gpu_type", resources.gpu_type.is_some()),
        ("node_selector", !spec.node_selector.is_empty()),
        ("affinity", spec.affinity.is_some()),
        ("tolerations", !spec.tolerations.is_empty()),
        ("env.CUDA_VISIBLE_DEVICES", spec.env.contains_key(DEVICES)),
    ];
    let ignored: Vec<_> = ignorable.into_iter().filter_map(|(field, given)| given.then_some(field)).collect();
    let note = format!("The local launcher runs a plain process, and ignores: {}.", ignored.join(", "));
    let notes = if ignored.is_empty() { Vec::new() } else { vec![note] };
    Definitions { namespace: String::new(), replicas: replicas.collect(), notes }
}
