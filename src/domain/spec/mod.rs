//! This module checks a `TaskSpec`, fills in its defaults and parses its strings. The result is a [`ParsedSpec`].

pub mod dependency;
pub mod extended_resources;
mod files;
pub mod frameworks;
pub mod inputs;
pub mod kind;
mod names;
pub mod notify_field;
pub mod output_folders;
mod placement;
pub mod ports;
mod references;
pub mod replicas;
mod roles;
pub mod script;
pub mod search;
pub mod sweep;
pub mod update;

use std::{collections::BTreeMap, time::Duration};

pub use files::{ParsedMount, SecretSource, TaskFolders};
pub use names::{
    check_annotation_key, check_dns_label, check_dns_name, check_env_name, check_image, check_label_key,
    check_label_value, check_shell_variable_name, check_simple_name,
};
pub use placement::{check_labels, check_tolerations};

use self::replicas::ReplicaLayout;
use super::{
    Error, Result,
    base::{
        amount::{ANY_GPU_TYPE, ResourceAmount},
        error::{AtField, require},
        quantity, text, time,
    },
    excerpt, quoted,
};
use crate::proto::{GitVersion, Resources, TaskSpec, TensorboardSpec};

const MAX_NAME_CHARS: usize = 256;
const MAX_LABELS: usize = 64;
const MAX_GPUS: i32 = 4096;
const MAX_RETRIES: i32 = 1000;
/// The longest argument or environment entry with which Linux executes a program.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;

/// A spec that has been checked, with its defaults filled in and its strings parsed.
#[derive(Debug, Clone, PartialEq)]
pub struct ParsedSpec {
    message: TaskSpec,
    replicas: ReplicaLayout,
    requested: ResourceAmount,
    grace_period: Duration,
    max_run_time: Option<Duration>,
    idle_timeout: Option<Duration>,
    stall_timeout: Option<Duration>,
    evaluator_timeout: Duration,
    keep_on_failure: Duration,
    mounts: Vec<ParsedMount>,
    folders: TaskFolders,
    secrets: BTreeMap<String, SecretSource>,
}

impl ParsedSpec {
    /// Parses a spec that must say what to run. Parsing the [`Self::message`] of the result gives the same result
    /// again.
    pub fn parse(message: TaskSpec) -> Result<Self> {
        let has_program = !message.command_or_args().is_empty() || message.script.is_some();
        require(has_program, || "there is nothing to run; give `command` or `script`".into()).at_field("command")?;
        Self::parse_partial(message)
    }

    /// Parses a spec that need not say what to run, because it is only a part of a spec, such as a template, or
    /// because its kind of task has a program of its own, as a notebook does.
    pub fn parse_partial(mut message: TaskSpec) -> Result<Self> {
        check_program(&message)?;
        check_argument(message.setup(), 0).at_field("setup")?;
        let commit = message.git.as_ref().map_or("", GitVersion::commit);
        require(commit.len() <= 64 && commit.bytes().all(|byte| byte.is_ascii_hexdigit()), || {
            format!("{} is not the hash of a commit", quoted(commit))
        })
        .at_field("git.commit")?;
        if message.name.as_deref().is_none_or(str::is_empty) {
            message.name = Some(default_task_name(&message));
        }
        check_task_name(message.name()).at_field("name")?;
        check_text_map("labels", &message.labels)?;

        if let Some(image) = &message.image {
            check_image(image).at_field("image")?;
        }
        for (name, value) in &message.env {
            let field = format!("env.{}", excerpt(name, 60));
            names::check_env_name(name).and_then(|()| check_argument(value, name.len() + 1)).at_field(field)?;
        }
        if let Some(folder) = &message.working_dir {
            require(folder.starts_with('/'), || format!("{} must start with /", quoted(folder)))
                .at_field("working_dir")?;
            text::check_single_line(folder, 4096).at_field("working_dir")?;
        }

        if let Some(topology) = &message.topology {
            for (field, level) in [("required", topology.required()), ("preferred", topology.preferred())] {
                if !level.is_empty() {
                    check_dns_label(level).at_field(format_args!("topology.{field}"))?;
                }
            }
        }

        message.rename_master_to_chief()?;
        let replicas = ReplicaLayout::from_spec(&message)?;
        check_count(*message.max_retries.get_or_insert(0), MAX_RETRIES).at_field("max_retries")?;
        check_count(message.max_requeues(), MAX_RETRIES).at_field("max_requeues")?;
        let requested = replicas.total_requested()?;

        let grace_period =
            time::parse_duration(message.grace_period.get_or_insert_with(|| "30s".into())).at_field("grace_period")?;
        let max_run_time =
            message.max_run_time.as_deref().map(time::parse_duration).transpose().at_field("max_run_time")?;
        if max_run_time == Some(Duration::ZERO) {
            return Err(Error::invalid("max_run_time", "must be more than 0; leave it out for no limit"));
        }
        let idle_timeout =
            message.idle_timeout.as_deref().map(time::parse_duration).transpose().at_field("idle_timeout")?;
        let idle_timeout = idle_timeout.filter(|timeout| !timeout.is_zero());
        let stall_timeout =
            message.stall_timeout.as_deref().map(time::parse_duration).transpose().at_field("stall_timeout")?;
        let stall_timeout = stall_timeout.filter(|timeout| !timeout.is_zero());
        require(stall_timeout.is_none_or(|timeout| timeout.as_secs() >= 1), || "must be 0, or at least 1s".into())
            .at_field("stall_timeout")?;
        if let Some(notify) = &message.notify {
            notify_field::check_notify(notify).map_err(|error| error.under_field("notify"))?;
        }
        let evaluator_timeout = frameworks::tensorflow::parse_evaluator_timeout(&message)?;
        let keep_on_failure =
            time::parse_duration(message.keep_on_failure.as_deref().unwrap_or("0")).at_field("keep_on_failure")?;

        if let Some(log_dir) = &message.log_dir {
            output_folders::check_log_dir(log_dir).at_field("log_dir")?;
        }
        if let Some(tensorboard) = &message.tensorboard {
            check_tensorboard(tensorboard)?;
        }
        ports::check_ports(&mut message.ports, &replicas)?;
        if let Some(checkpoint_dir) = &message.checkpoint_dir {
            output_folders::check_checkpoint_dir(checkpoint_dir).at_field("checkpoint_dir")?;
        }
        dependency::check_dependencies(&message.after)?;
        inputs::check_inputs(&message.inputs)?;
        sweep::check_sweep_fields(&message)?;

        let mounts = files::parse_mounts(&message)?;
        let folders = files::parse_folders(&message)?;
        let secrets = files::parse_secrets(&message)?;
        Ok(Self {
            message,
            replicas,
            requested,
            grace_period,
            max_run_time,
            idle_timeout,
            stall_timeout,
            evaluator_timeout,
            keep_on_failure,
            mounts,
            folders,
            secrets,
        })
    }

    /// Returns the spec as a protobuf message, with its defaults filled in.
    pub fn message(&self) -> &TaskSpec {
        &self.message
    }

    pub fn replicas(&self) -> &ReplicaLayout {
        &self.replicas
    }

    /// Returns what all replicas request together.
    pub fn requested(&self) -> ResourceAmount {
        self.requested
    }

    pub fn grace_period(&self) -> Duration {
        self.grace_period
    }

    pub fn max_run_time(&self) -> Option<Duration> {
        self.max_run_time
    }

    /// Returns how long the task may be idle. `None` means no limit, which a spec can also write as 0.
    pub fn idle_timeout(&self) -> Option<Duration> {
        self.idle_timeout
    }

    /// Returns how long a job may run without progress. `None` means no limit, which a spec can also write as 0.
    pub fn stall_timeout(&self) -> Option<Duration> {
        self.stall_timeout
    }

    /// Returns how long a TensorFlow evaluator may keep running after the chief has succeeded.
    pub fn evaluator_timeout(&self) -> Duration {
        self.evaluator_timeout
    }

    /// Returns how long a failed replica is kept alive, which is zero by default.
    pub fn keep_on_failure(&self) -> Duration {
        self.keep_on_failure
    }

    pub fn mounts(&self) -> &[ParsedMount] {
        &self.mounts
    }

    pub fn folders(&self) -> &TaskFolders {
        &self.folders
    }

    /// Returns the source of each variable in `secret_env`, by the variable's name.
    pub fn secrets(&self) -> &BTreeMap<String, SecretSource> {
        &self.secrets
    }
}

impl TaskSpec {
    /// Returns the program and its arguments, from `command` or from `args`. It is empty for a script.
    pub fn command_or_args(&self) -> &[String] {
        if self.args.is_empty() { &self.command } else { &self.args }
    }

    /// Yields the type of each Kubernetes Service that the spec requests for one of its ports or for its TensorBoard.
    pub fn exposed_service_types(&self) -> impl Iterator<Item = &str> {
        let tensorboard_type = self.tensorboard.iter().filter_map(|tensorboard| tensorboard.expose.as_deref());
        self.ports.iter().filter_map(|port| port.expose.as_deref()).chain(tensorboard_type)
    }

    /// Checks that every memory request has a unit where it needs one. This check is for new specs only, so that a
    /// stored spec always parses.
    pub fn check_memory_units(&self) -> Result<()> {
        let check = |resources: &Option<Resources>| {
            let memory = resources.as_ref().map_or("", Resources::memory);
            quantity::check_memory_has_unit(memory).at_field("resources.memory")
        };
        check(&self.resources)?;
        for (name, role) in &self.roles {
            check(&role.resources).map_err(|error| error.under_field(&format!("roles.{name}")))?;
            for (index, replica) in role.replicas.iter().enumerate() {
                let field = format!("roles.{name}.replicas[{index}]");
                check(&replica.resources).map_err(|error| error.under_field(&field))?;
            }
        }
        Ok(())
    }
}

fn check_tensorboard(tensorboard: &TensorboardSpec) -> Result<()> {
    tensorboard.image.as_deref().map_or(Ok(()), check_image).at_field("tensorboard.image")?;
    tensorboard.expose.as_deref().map_or(Ok(()), ports::check_service_type).at_field("tensorboard.expose")?;
    output_folders::check_tensorboard_sources(&tensorboard.sources)
}

/// Checks a command to execute in a running replica. The size is limited because Kubernetes takes the command in a
/// URL.
pub fn check_exec_command(argv: &[String]) -> Result<(), String> {
    require(argv.first().is_some_and(|program| !program.is_empty()), || "names no program".into())?;
    let bytes: usize = argv.iter().map(|word| word.len() + 1).sum();
    require(bytes <= 32 << 10, || "is longer than the limit of 32Ki; send it as input".into())?;
    require(!argv.iter().any(|word| word.contains('\0')), || "has a NUL character".into())
}

/// Checks `command`, `args` and `script`, of which a spec may have at most one.
fn check_program(spec: &TaskSpec) -> Result<()> {
    require(spec.args.is_empty() || spec.command.is_empty(), || {
        "give `command` or `args`, not both; `args` starts with the program too".into()
    })
    .at_field("args")?;
    let field = if spec.args.is_empty() { "command" } else { "args" };
    match (spec.command_or_args().first(), &spec.script) {
        (None, None) => Ok(()),
        (Some(_), Some(_)) => Err(Error::invalid("script", format!("give `{field}` or `script`, not both"))),
        (None, Some(script)) if script.trim().is_empty() => Err(Error::invalid("script", "is empty")),
        (None, Some(script)) => check_argument(script, 0).at_field("script"),
        (Some(program), None) if program.is_empty() => {
            Err(Error::invalid(format!("{field}[0]"), "the program's name is empty"))
        }
        (Some(flag), None) if field == "args" && flag.starts_with('-') => Err(Error::invalid(
            "args[0]",
            format!("{} is a flag, and `args` must start with a program for the entrypoint to run", quoted(flag)),
        )),
        (Some(_), None) => {
            for (index, argument) in spec.command_or_args().iter().enumerate() {
                check_argument(argument, 0).at_field(format_args!("{field}[{index}]"))?;
            }
            Ok(())
        }
    }
}

/// Returns the name for a task that has none: the file name of its program, or else the word `script`.
pub(super) fn default_task_name(spec: &TaskSpec) -> String {
    let program = spec.command_or_args().first().and_then(|program| program.rsplit('/').next());
    program.filter(|name| !name.is_empty() && check_task_name(name).is_ok()).unwrap_or("script").to_owned()
}

fn check_task_name(name: &str) -> Result<(), String> {
    require(name.chars().count() <= MAX_NAME_CHARS, || {
        format!("is longer than the limit of {MAX_NAME_CHARS} characters")
    })?;
    text::check_single_line(name, usize::MAX)
}

/// Checks a map of short texts, such as a task's labels or a storage's metadata. `field` names the map in errors.
pub fn check_text_map(field: &str, tags: &BTreeMap<String, String>) -> Result<()> {
    require(tags.len() <= MAX_LABELS, || format!("there are more than the limit of {MAX_LABELS} entries"))
        .at_field(field)?;
    tags.iter().try_for_each(|(key, value)| {
        require(!key.is_empty(), || "a key is empty".into()).at_field(field)?;
        text::check_single_line(key, 128)
            .and_then(|()| text::check_single_line(value, 256))
            .at_field(format_args!("{field}.{}", excerpt(key, 60)))
    })
}

/// Checks that Linux can pass `text` to a program. For a variable's value, `prefix_bytes` is the length of `NAME=`.
pub(super) fn check_argument(text: &str, prefix_bytes: usize) -> Result<(), String> {
    require(!text.contains('\0'), || "has a NUL character, which no program can be given".into())?;
    require(text.len() + prefix_bytes <= MAX_ARGUMENT_BYTES, || {
        "is longer than the limit of 128Ki that Linux sets; put it in a file".into()
    })
}

/// Checks that `count` is from 0 to `max`, and returns it.
pub(super) fn check_count(count: i32, max: i32) -> Result<u64, String> {
    require((0..=max).contains(&count), || format!("{count} is out of range; write a whole number from 0 to {max}"))?;
    Ok(count as u64)
}

/// Checks the name of a GPU type, which must be a valid Kubernetes label value. `any` must be in lower case.
pub(super) fn check_gpu_type(gpu_type: &str) -> Result<(), String> {
    require(!gpu_type.is_empty(), || "is empty".into())?;
    require(gpu_type == ANY_GPU_TYPE || !gpu_type.eq_ignore_ascii_case(ANY_GPU_TYPE), || {
        format!("write `{ANY_GPU_TYPE}`")
    })?;
    names::check_label_value(gpu_type)
}

/// Checks the `resources` of one replica, and returns what the replica requests.
fn parse_requested_resources(resources: &Resources) -> Result<ResourceAmount> {
    if let Some(gpu_type) = &resources.gpu_type {
        check_gpu_type(gpu_type).at_field("gpu_type")?;
        require(gpu_type != ANY_GPU_TYPE, || "leave it out to take any type".into()).at_field("gpu_type")?;
    }
    if let Some(limit) = &resources.cpu_limit {
        let request = resources.cpu.as_deref().map_or(Ok(0), quantity::parse_cpu_millis).at_field("cpu")?;
        let limit = quantity::parse_cpu_millis(limit).at_field("cpu_limit")?;
        require(limit >= request.max(1), || "must be more than 0, and at least `cpu`".into()).at_field("cpu_limit")?;
    }
    Ok(ResourceAmount {
        gpus: check_count(resources.gpus(), MAX_GPUS).at_field("gpus")?,
        cpu_millis: resources.cpu.as_deref().map_or(Ok(0), quantity::parse_cpu_millis).at_field("cpu")?,
        memory_bytes: resources.memory.as_deref().map_or(Ok(0), quantity::parse_bytes).at_field("memory")?,
        replicas: 1,
    })
}

#[cfg(test)]
mod tests;
