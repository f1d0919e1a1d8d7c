//! A spec that has been checked, with its defaults filled in and its strings parsed.

pub mod dependency;
mod files;
pub mod kind;
mod names;
mod placement;
pub mod ports;
pub mod replicas;
pub mod script;
pub mod sweep;

use std::{collections::BTreeMap, time::Duration};

pub use files::{ParsedMount, SecretSource, TaskFolders};
pub use names::{
    check_dns_label, check_dns_name, check_env_name, check_image, check_label_key, check_shell_variable_name,
    check_simple_name,
};
pub use placement::check_tolerations;

use self::replicas::ReplicaLayout;
use super::{
    Error, Result,
    artifacts::{checkpoints, log_folders},
    base::{
        amount::ResourceAmount,
        error::{AtField, require},
        quantity, time,
    },
    excerpt, quoted,
    tenancy::{
        quota::{ANY_GPU_TYPE, TaskDemand},
        vc::VcId,
    },
};
use crate::proto::{Resources, TaskSpec, TensorboardSpec};

const MAX_NAME_CHARS: usize = 256;
const MAX_LABELS: usize = 64;
const MAX_GPUS: i32 = 4096;
const MAX_RETRIES: i32 = 1000;
const DEFAULT_EVALUATOR_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// Linux refuses to execute a program with a longer argument or environment entry.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;

#[derive(Debug, Clone, PartialEq)]
pub struct ParsedSpec {
    message: TaskSpec,
    replicas: ReplicaLayout,
    requested: ResourceAmount,
    grace_period: Duration,
    max_run_time: Option<Duration>,
    idle_timeout: Option<Duration>,
    evaluator_timeout: Duration,
    mounts: Vec<ParsedMount>,
    folders: TaskFolders,
    secrets: BTreeMap<String, SecretSource>,
}

impl ParsedSpec {
    /// Parsing the `message()` of a spec gives that spec again.
    pub fn parse(message: TaskSpec) -> Result<Self> {
        let has_program = !message.command.is_empty() || message.script.is_some();
        require(has_program, || "there is nothing to run; give `command` or `script`".into()).at_field("command")?;
        Self::parse_partial(message)
    }

    /// For a spec that need not say what to run: another completes it, or its kind does.
    pub fn parse_partial(mut message: TaskSpec) -> Result<Self> {
        check_program(&message)?;
        if message.name.as_deref().is_none_or(str::is_empty) {
            message.name = Some(default_task_name(&message));
        }
        check_task_name(message.name()).at_field("name")?;
        check_tags("labels", &message.labels)?;
        if let Some(image) = &message.image {
            check_image(image).at_field("image")?;
        }
        for (name, value) in &message.env {
            let field = format!("env.{}", excerpt(name, 60));
            names::check_env_name(name).and_then(|()| check_argument(value, name.len() + 1)).at_field(field)?;
        }
        if let Some(folder) = &message.working_dir {
            let absolute = require(folder.starts_with('/'), || format!("{} must start with /", quoted(folder)));
            absolute.and_then(|()| check_single_line(folder, 4096)).at_field("working_dir")?;
        }
        message.rename_master_to_chief()?;
        let replicas = ReplicaLayout::from_spec(&message)?;
        check_count(*message.max_retries.get_or_insert(0), MAX_RETRIES).at_field("max_retries")?;

        let need = replicas.total_requested()?;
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
        let evaluator_timeout = message.tensorflow.as_ref().and_then(|cluster| cluster.evaluator_timeout.as_deref());
        let evaluator_timeout = evaluator_timeout
            .map_or(Ok(DEFAULT_EVALUATOR_TIMEOUT), time::parse_duration)
            .at_field("tensorflow.evaluator_timeout")?;
        message.log_dir.as_deref().map_or(Ok(()), log_folders::check_log_dir).at_field("log_dir")?;
        message.tensorboard.iter().try_for_each(check_tensorboard)?;
        ports::check_ports(&mut message.ports, &replicas)?;
        message
            .checkpoint_dir
            .as_deref()
            .map_or(Ok(()), checkpoints::check_checkpoint_dir)
            .at_field("checkpoint_dir")?;
        dependency::check_dependencies(&message.after)?;
        sweep::check_sweep_fields(&message)?;
        let (mounts, folders, secrets) =
            (files::parse_mounts(&message)?, files::parse_folders(&message)?, files::parse_secrets(&message)?);
        Ok(Self {
            message,
            replicas,
            requested: need,
            grace_period,
            max_run_time,
            idle_timeout,
            evaluator_timeout,
            mounts,
            folders,
            secrets,
        })
    }

    pub fn message(&self) -> &TaskSpec {
        &self.message
    }

    pub fn replicas(&self) -> &ReplicaLayout {
        &self.replicas
    }

    /// Of all its replicas.
    pub fn requested(&self) -> ResourceAmount {
        self.requested
    }

    pub fn grace_period(&self) -> Duration {
        self.grace_period
    }

    pub fn max_run_time(&self) -> Option<Duration> {
        self.max_run_time
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        self.idle_timeout
    }

    /// How long a TensorFlow evaluator may go on after its chief has succeeded.
    pub fn evaluator_timeout(&self) -> Duration {
        self.evaluator_timeout
    }

    pub fn mounts(&self) -> &[ParsedMount] {
        &self.mounts
    }

    pub fn folders(&self) -> &TaskFolders {
        &self.folders
    }

    pub fn secrets(&self) -> &BTreeMap<String, SecretSource> {
        &self.secrets
    }

    pub fn demand(&self, vc: VcId) -> TaskDemand {
        let (gpu_type, preemptible) = (self.replicas.gpu_type().to_owned(), self.message.preemptible());
        TaskDemand { vc, requested: self.requested, gpu_type, is_preemptible: preemptible }
    }
}

impl TaskSpec {
    /// The types of Service that it asks for.
    pub fn exposed_service_types(&self) -> impl Iterator<Item = &str> {
        let own = self.tensorboard.iter().filter_map(|board| board.expose.as_deref());
        self.ports.iter().filter_map(|port| port.expose.as_deref()).chain(own)
    }
}

fn check_tensorboard(board: &TensorboardSpec) -> Result<()> {
    board.image.as_deref().map_or(Ok(()), check_image).at_field("tensorboard.image")?;
    board.expose.as_deref().map_or(Ok(()), ports::check_service_type).at_field("tensorboard.expose")?;
    log_folders::check_tensorboard_sources(&board.sources)
}

/// A command for a replica that runs. Kubernetes takes it in a URL.
pub fn check_command(argv: &[String]) -> Result<(), String> {
    require(argv.first().is_some_and(|program| !program.is_empty()), || "names no program".into())?;
    let bytes: usize = argv.iter().map(|word| word.len() + 1).sum();
    require(bytes <= 32 << 10, || "is longer than the limit of 32Ki; send it as input".into())?;
    require(!argv.iter().any(|word| word.contains('\0')), || "has a NUL character".into())
}

fn check_program(spec: &TaskSpec) -> Result<()> {
    match (spec.command.first(), &spec.script) {
        (None, None) => Ok(()),
        (Some(_), Some(_)) => Err(Error::invalid("script", "give `command` or `script`, not both")),
        (None, Some(script)) if script.trim().is_empty() => Err(Error::invalid("script", "is empty")),
        (None, Some(script)) => check_argument(script, 0).at_field("script"),
        (Some(program), None) if program.is_empty() => Err(Error::invalid("command[0]", "the program's name is empty")),
        (Some(_), None) => (spec.command.iter().enumerate())
            .try_for_each(|(index, argument)| check_argument(argument, 0).at_field(format_args!("command[{index}]"))),
    }
}

pub(super) fn default_task_name(spec: &TaskSpec) -> String {
    let program = spec.command.first().and_then(|program| program.rsplit('/').next());
    program.filter(|name| !name.is_empty() && check_task_name(name).is_ok()).unwrap_or("script").to_owned()
}

fn check_task_name(name: &str) -> Result<(), String> {
    require(name.chars().count() <= MAX_NAME_CHARS, || {
        format!("is longer than the limit of {MAX_NAME_CHARS} characters")
    })?;
    check_single_line(name, usize::MAX)
}

/// Labels, and other maps of short texts.
pub fn check_tags(field: &str, tags: &BTreeMap<String, String>) -> Result<()> {
    require(tags.len() <= MAX_LABELS, || format!("there are more than the limit of {MAX_LABELS}")).at_field(field)?;
    tags.iter().try_for_each(|(key, value)| {
        require(!key.is_empty(), || "a key is empty".into()).at_field(field)?;
        check_single_line(key, 128)
            .and_then(|()| check_single_line(value, 256))
            .at_field(format_args!("{field}.{}", excerpt(key, 60)))
    })
}

/// Text that is shown in tables and stored in indexes.
pub fn check_single_line(text: &str, max_bytes: usize) -> Result<(), String> {
    require(text.len() <= max_bytes, || format!("{} is longer than the limit of {max_bytes} bytes", quoted(text)))?;
    require(!text.contains(char::is_control), || format!("{} has a line break or control character", quoted(text)))
}

pub(super) fn check_argument(text: &str, overhead: usize) -> Result<(), String> {
    require(!text.contains('\0'), || "has a NUL character, which no program can be given".into())?;
    require(text.len() + overhead <= MAX_ARGUMENT_BYTES, || {
        "is longer than the limit of 128Ki that Linux sets; put it in a file".into()
    })
}

pub(super) fn check_count(count: i32, most: i32) -> Result<u64, String> {
    require((0..=most).contains(&count), || format!("{count} is out of range; write a whole number from 0 to {most}"))?;
    Ok(count as u64)
}

pub(super) fn check_gpu_type(gpu_type: &str) -> Result<(), String> {
    require(!gpu_type.is_empty(), || "is empty".into())?;
    require(gpu_type == ANY_GPU_TYPE || !gpu_type.eq_ignore_ascii_case(ANY_GPU_TYPE), || {
        format!("write `{ANY_GPU_TYPE}`")
    })?;
    names::check_label_value(gpu_type)
}

fn parse_requested_resources(resources: &Resources) -> Result<ResourceAmount> {
    if let Some(gpu_type) = &resources.gpu_type {
        check_gpu_type(gpu_type).at_field("gpu_type")?;
        require(gpu_type != ANY_GPU_TYPE, || "leave it out to take any type".into()).at_field("gpu_type")?;
    }
    if let Some(limit) = &resources.cpu_limit {
        let request = resources.cpu.as_deref().map_or(Ok(0), quantity::parse_cpu_millis).at_field("cpu")?;
        let is_enough = quantity::parse_cpu_millis(limit).at_field("cpu_limit")? >= request.max(1);
        require(is_enough, || "must be more than 0, and at least `cpu`".into()).at_field("cpu_limit")?;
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
