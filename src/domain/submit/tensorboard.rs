//! Finds the log folders that a submitted TensorBoard shows, and builds the TensorBoard that a job gets as its child.
//!
//! A TensorBoard has a list of sources. Each source is a job, a folder or a URL, and becomes one `LogFolder`. The
//! TensorBoard is given those folders and nothing else: the mounts and the folders `/job`, `/work` and `/data` are
//! removed from its spec.

use std::collections::BTreeMap;

use super::{NewTask, ProposedTask, ReferencedTask, initial_task};
use crate::{
    domain::{
        Error, Result,
        artifacts::log_folders::assign_unique_names,
        base::{
            error::{AtField, require},
            id::{TaskId, derive_uuid},
            path::{RelativePath, WORK_DIR},
        },
        excerpt, quoted,
        spec::{ParsedMount, output_folders::source_field_path},
        tenancy::{
            access::{Caller, TaskIdentity},
            storage::StorageLocation,
            task_inputs::{TaskInputs, resolve_volume},
            vc::Vc,
        },
    },
    proto::{LogFolder, LogSource, Task, TaskKind, TaskSpec, TaskState, TensorboardSpec},
};

/// The image for a TensorBoard that shows `job`: the job's `tensorboard.image`, or else the job's own image. `None` if
/// the job has only the stock helper image, which has no TensorBoard in it.
fn tensorboard_image_for(job: &TaskSpec, proposal: &ProposedTask) -> Option<String> {
    let job_image = job.image.clone().filter(|image| Some(image) != proposal.images.helper.as_ref());
    job.tensorboard.as_ref().and_then(|tensorboard| tensorboard.image.clone()).or(job_image)
}

/// The prefixes of the environment variables that tell a program how to reach an object store.
const OBJECT_STORE_VARIABLE_PREFIXES: [&str; 5] = ["AWS_", "S3_", "GOOGLE_", "GCS_", "AZURE_"];

/// The object-store variables that a TensorBoard inherits, by name. They come only from source jobs that the caller
/// owns.
#[derive(Default)]
struct ObjectStoreVariables(BTreeMap<String, InheritedVariable>);

/// One environment variable that a TensorBoard inherits from a job.
struct InheritedVariable {
    /// Whether the variable is in `secret_env`, and not in `env`.
    is_secret: bool,
    value: String,
    /// The name and id of the first job that had the variable, for error messages.
    job_label: String,
}

impl ObjectStoreVariables {
    /// Adds the job's object-store variables, except those that the TensorBoard's `spec` sets itself. Fails if an
    /// earlier job has another value for one of the variables.
    fn copy_from_job(&mut self, job: &Task, spec: &TaskSpec) -> Result<()> {
        let Some(job_spec) = &job.spec else { return Ok(()) };
        let job_label = format!("{} ({})", quoted(&job.name), job.id);

        for (is_secret, variables) in [(false, &job_spec.env), (true, &job_spec.secret_env)] {
            for (name, value) in variables {
                let is_overridden = spec.env.contains_key(name) || spec.secret_env.contains_key(name);
                if is_overridden || !OBJECT_STORE_VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                    continue;
                }

                let first = self.0.entry(name.clone()).or_insert_with(|| InheritedVariable {
                    is_secret,
                    value: value.clone(),
                    job_label: job_label.clone(),
                });
                let problem = || {
                    format!(
                        "jobs {} and {job_label} need different credentials ({name}); start a TensorBoard for each",
                        first.job_label
                    )
                };
                require(first.is_secret == is_secret && first.value == *value, problem).at_field("job")?;
            }
        }
        Ok(())
    }

    fn add_to_spec(self, spec: &mut TaskSpec) {
        for (name, variable) in self.0 {
            let variables = if variable.is_secret { &mut spec.secret_env } else { &mut spec.env };
            variables.insert(name, variable.value);
        }
    }
}

impl Task {
    /// Whether a TensorBoard could show this job now, because the job has run or its log folder can be waited for.
    ///
    /// For a job that has not run, the answer depends on where the log folder is. If it is in a user's home or at a
    /// URL, a TensorBoard can wait for it until the job ends. On another storage the folder must exist to be mounted,
    /// so the job must be starting. On a node's own disk it cannot be shown yet, because the node is known only once
    /// the job runs.
    pub fn has_logs_to_show(&self) -> bool {
        let Some(folder) = self.log_folders.first() else { return false };
        let can_wait = if !folder.home.is_empty() || !folder.url.is_empty() {
            !self.state().has_ended()
        } else {
            folder.node_path.is_empty() && self.state() == TaskState::Starting
        };
        self.start_time.is_some() || can_wait
    }
}

/// Refuses a folder on a node's own disk if one of the `earlier` folders is on another node's disk.
fn check_on_same_node(earlier: &[LogFolder], folder: &LogFolder) -> Result<()> {
    let is_on_other_node =
        |other: &&LogFolder| !other.node.is_empty() && !folder.node.is_empty() && other.node != folder.node;
    let Some(other) = earlier.iter().find(is_on_other_node) else { return Ok(()) };

    let [first, second] = [other, folder].map(|folder| format!("{} on {}", quoted(&folder.name), folder.node));
    let problem = format!("{first} and {second} are on different nodes; start a TensorBoard for each");
    Err(Error::invalid("tensorboard.sources", problem))
}

impl Caller {
    /// Builds the TensorBoard that shows the `log_dir` of `job`, as if the caller had submitted it as the job's child.
    pub(super) fn build_child_tensorboard(&self, vc: &Vc, job: &NewTask, proposal: &ProposedTask) -> Result<NewTask> {
        let job_spec = job.spec.message();
        let job_id = job.id.to_string();
        let source = LogSource { job: Some(job_id.clone()), ..LogSource::default() };
        let expose = job_spec.tensorboard.as_ref().and_then(|tensorboard| tensorboard.expose.clone());
        let mut spec = TaskSpec {
            name: Some(excerpt(&format!("tensorboard-{}", job_spec.name()), 255)),
            virtual_cluster: job_spec.virtual_cluster.clone(),
            priority: job_spec.priority,
            image: tensorboard_image_for(job_spec, proposal),
            parent: Some(job_id.clone()),
            tensorboard: Some(TensorboardSpec { sources: vec![source], image: None, expose }),
            ..TaskSpec::default()
        };

        // Unless the virtual cluster's defaults say where TensorBoards run, copy the job's placement, because those
        // nodes can run the job's image and reach its storage.
        let has_placement = |defaults: &TaskSpec| {
            !defaults.node_selector.is_empty() || !defaults.tolerations.is_empty() || defaults.affinity.is_some()
        };
        if !vc.defaults(TaskKind::Tensorboard).is_some_and(has_placement) {
            let placement = job_spec.first_replica_placement();
            spec.node_selector = placement.node_selector;
            spec.tolerations = placement.tolerations;
        }

        let identity = TaskIdentity { id: job.id, kind: job.kind, owner: self.user().to_owned(), vc: job.demand.vc };
        let referenced_tasks = [(job_id, ReferencedTask::new(identity, initial_task(self.user(), job)))].into();
        let proposal = ProposedTask {
            id: Some(TaskId(derive_uuid(job.id.0))),
            kind: TaskKind::Tensorboard,
            sent_spec: &spec,
            referenced_tasks: &referenced_tasks,
            rerun: None,
            ..*proposal
        };
        self.build_new_task(&proposal, true).map_err(|error| match error {
            Error::Invalid { .. } => Error::invalid("log_dir", format!("the job's TensorBoard is refused: {error}")),
            other => other,
        })
    }

    /// Returns the log folder of each source in a TensorBoard's `spec`, and rewrites the spec to need only these
    /// folders.
    ///
    /// `inputs` has the mounts and job folders that the spec would have if it were not a TensorBoard's. These serve
    /// only to find where a source's path leads, and are then removed from the spec.
    pub(super) fn resolve_tensorboard_sources(
        &self,
        vc: &Vc,
        spec: &mut TaskSpec,
        inputs: &TaskInputs,
        proposal: &ProposedTask,
        is_child_tensorboard: bool,
    ) -> Result<Vec<LogFolder>> {
        // A `log_dir` becomes one more source, after the listed sources.
        let mut tensorboard = spec.tensorboard.take().unwrap_or_default();
        let log_dir_index = tensorboard.sources.len();
        tensorboard
            .sources
            .extend(spec.log_dir.take().map(|path| LogSource { path: Some(path), ..LogSource::default() }));
        require(!tensorboard.sources.is_empty(), || "there is nothing to show; give a job, a folder or a URL".into())
            .at_field("tensorboard.sources")?;

        let mut folders = Vec::new();
        let mut credentials = ObjectStoreVariables::default();
        for (index, source) in tensorboard.sources.iter_mut().enumerate() {
            let folder = match source.job.clone() {
                Some(id) => proposal.referenced_task("job", &id).and_then(|job| {
                    source.job = Some(job.task.id.clone());
                    let folder = self.resolve_job_source(job, spec, proposal, is_child_tensorboard)?;
                    if !folder.url.is_empty() && job.task.owner == self.user() {
                        credentials.copy_from_job(&job.task, spec)?;
                    }
                    Ok(folder)
                }),
                None => self.resolve_path_source(vc, source, inputs),
            };
            let mut folder = folder.map_err(|error| match error {
                Error::Invalid { problem, .. } if index == log_dir_index => Error::invalid("log_dir", problem),
                error => error.under_field(&source_field_path(index)),
            })?;
            folder.name = source.name.clone().unwrap_or(folder.name);
            check_on_same_node(&folders, &folder)?;
            folders.push(folder);
        }

        let has_comma = folders.len() > 1 && folders.iter().any(|folder| folder.url.contains(','));
        require(!has_comma, || "TensorBoard cannot show a URL with a comma beside other sources".into())
            .at_field("tensorboard.sources")?;
        assign_unique_names(&mut folders);

        credentials.add_to_spec(spec);
        spec.tensorboard = Some(tensorboard);
        spec.mounts.clear();
        spec.job_path = None;
        spec.work_path = None;
        spec.data_path = None;
        Ok(folders)
    }

    /// Returns the log folder of a source that is a job. The TensorBoard's `spec` gets the image and the placement that
    /// it needs to read the folder.
    fn resolve_job_source(
        &self,
        job: &ReferencedTask,
        spec: &mut TaskSpec,
        proposal: &ProposedTask,
        is_child_tensorboard: bool,
    ) -> Result<LogFolder> {
        self.authorize_read(&job.identity)?;
        let task = &job.task;
        let folder = task.log_folders.first().filter(|_| task.kind() == TaskKind::Job);
        let folder = folder.ok_or_else(|| Error::invalid("job", format!("{} is not a job with a log_dir", task.id)))?;
        if !(is_child_tensorboard || task.has_logs_to_show()) {
            let state = task.state().as_str();
            return Err(Error::refused(format!("job {} is {state} and has not run, so it has no logs", task.id)));
        }

        // Another user's image is never inherited, because it would run with the caller's rights.
        let job_spec = task.spec.clone().unwrap_or_default();
        if task.owner == self.user() {
            spec.image = spec.image.take().or_else(|| tensorboard_image_for(&job_spec, proposal));
        }

        // A folder on a node's own disk can be read only on that node, so the TensorBoard drops its own node
        // constraints, and tolerates the taints that the job tolerates.
        if !folder.node_path.is_empty() {
            spec.node_selector.clear();
            spec.affinity = None;
            let mut missing_tolerations = job_spec.first_replica_placement().tolerations;
            missing_tolerations.retain(|toleration| !spec.tolerations.contains(toleration));
            spec.tolerations.extend(missing_tolerations);
        }

        Ok(LogFolder {
            name: task.name.clone(),
            job_id: task.id.clone(),
            job_owner: task.owner.clone(),
            awaited: !task.state().has_ended(),
            ..folder.clone()
        })
    }

    /// Returns the log folder of a source that is a path or a URL. A `source` whose path relies on one of the spec's
    /// mounts is rewritten to name its storage, because the mounts are removed.
    fn resolve_path_source(&self, vc: &Vc, source: &mut LogSource, inputs: &TaskInputs) -> Result<LogFolder> {
        let name = source.path().rsplit('/').find(|name| !name.is_empty()).unwrap_or(source.storage()).to_owned();
        let folder = match source.storage.clone() {
            None => inputs.resolve_log_folder(vc, source.path(), None).at_field("path")?,
            Some(storage) => {
                let sub_path = RelativePath::parse(source.path()).at_field("path")?;
                let mount = ParsedMount { storage, path: None, sub_path, read_only: true };
                let volume = resolve_volume(self.directory(), vc, &mount)?;
                let folder = LogFolder { virtual_cluster_uid: vc.id().0, ..LogFolder::default() };
                match &volume.location {
                    StorageLocation::Bucket { url, .. } => LogFolder { url: volume.sub_path.joined_to(url), ..folder },
                    _ => LogFolder { storage: volume.storage, path: volume.sub_path.as_str().into(), ..folder },
                }
            }
        };

        if !folder.home.is_empty() {
            source.path = Some(format!("{WORK_DIR}/{}", folder.path));
        } else if !folder.storage.is_empty() {
            source.storage = Some(folder.storage.clone());
            source.path = Some(folder.path.clone());
        }
        Ok(LogFolder { name, ..folder })
    }
}
