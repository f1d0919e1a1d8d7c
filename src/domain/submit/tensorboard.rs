//! What submitting adds for TensorBoards: their sources, and the one that a job gets as its child.

use std::collections::BTreeMap;

use super::{
    NewTask, ProposedTask, ReferencedTask,
    task_inputs::{TaskInputs, resolve_volume},
};
use crate::{
    domain::{
        Error, Result,
        artifacts::log_folders::{assign_unique_names, source_field_path},
        base::{
            error::{AtField, require},
            id::{TaskId, derive_uuid},
            path::{RelativePath, WORK_DIR},
        },
        excerpt,
        lifecycle::initial_task,
        quoted,
        spec::ParsedMount,
        tenancy::{
            access::{Caller, TaskIdentity},
            storage::StorageLocation,
            vc::Vc,
        },
    },
    proto::{LogFolder, LogSource, Task, TaskKind, TaskSpec, TaskState, TensorboardSpec},
};

/// The image that a job's TensorBoard has, unless the job has only the helper's.
fn tensorboard_image_for(job: &TaskSpec, proposal: &ProposedTask) -> Option<String> {
    let own = job.image.clone().filter(|image| Some(image) != proposal.images.helper.as_ref());
    job.tensorboard.as_ref().and_then(|board| board.image.clone()).or(own)
}

/// How the variables start that tell a program how to reach an object store.
const OBJECT_STORE_VARIABLE_PREFIXES: [&str; 5] = ["AWS_", "S3_", "GOOGLE_", "GCS_", "AZURE_"];

/// Those of the caller's own jobs, by name: whether it is secret, its value, and the job that it is from.
#[derive(Default)]
struct ObjectStoreVariables(BTreeMap<String, (bool, String, String)>);

impl ObjectStoreVariables {
    /// All but those that the TensorBoard's `spec` sets itself.
    fn copy_from_job(&mut self, job: &Task, spec: &TaskSpec) -> Result<()> {
        let theirs = job.spec.iter().flat_map(|spec| [(false, &spec.env), (true, &spec.secret_env)]);
        for (is_secret, (name, value)) in
            theirs.flat_map(|(is_secret, all)| all.iter().map(move |one| (is_secret, one)))
        {
            let is_own = spec.env.contains_key(name) || spec.secret_env.contains_key(name);
            if !is_own && OBJECT_STORE_VARIABLE_PREFIXES.iter().any(|start| name.starts_with(start)) {
                let this = format!("{} ({})", quoted(&job.name), job.id);
                let first = self.0.entry(name.clone()).or_insert_with(|| (is_secret, value.clone(), this.clone()));
                let problem = || {
                    format!(
                        "jobs {} and {this} need different credentials ({name}); start a TensorBoard for each",
                        first.2
                    )
                };
                require((first.0, &first.1) == (is_secret, value), problem).at_field("job")?;
            }
        }
        Ok(())
    }

    fn add_to_spec(self, spec: &mut TaskSpec) {
        for (name, (is_secret, value, _)) in self.0 {
            if is_secret { &mut spec.secret_env } else { &mut spec.env }.insert(name, value);
        }
    }
}

impl Task {
    /// Whether it is a job that a TensorBoard could show now. A folder that is mounted must exist, and one on a node
    /// needs that node.
    pub fn has_logs_to_show(&self) -> bool {
        let can_wait = |folder: &LogFolder| match folder {
            _ if !folder.home.is_empty() || !folder.url.is_empty() => !self.state().has_ended(),
            _ => folder.node_path.is_empty() && self.state() == TaskState::Starting,
        };
        self.log_folders.first().is_some_and(|folder| self.start_time.is_some() || can_wait(folder))
    }
}

impl Caller {
    pub(super) fn build_own_tensorboard(&self, vc: &Vc, job: &NewTask, proposal: &ProposedTask) -> Result<NewTask> {
        let (spec, id) = (job.spec.message(), job.id.to_string());
        let source = LogSource { job: Some(id.clone()), ..LogSource::default() };
        let expose = spec.tensorboard.as_ref().and_then(|board| board.expose.clone());
        let mut sent = TaskSpec {
            name: Some(excerpt(&format!("tensorboard-{}", spec.name()), 255)),
            virtual_cluster: spec.virtual_cluster.clone(),
            priority: spec.priority,
            image: tensorboard_image_for(spec, proposal),
            parent: Some(id.clone()),
            tensorboard: Some(TensorboardSpec { sources: vec![source], image: None, expose }),
            ..TaskSpec::default()
        };
        // Where the job can go, its image runs and its storage is.
        let is_placed = |defaults: &TaskSpec| {
            !defaults.node_selector.is_empty() || !defaults.tolerations.is_empty() || defaults.affinity.is_some()
        };
        if !vc.defaults(TaskKind::Tensorboard).is_some_and(is_placed) {
            let chief = spec.first_replica_placement();
            (sent.node_selector, sent.tolerations) = (chief.node_selector, chief.tolerations);
        }
        let head = TaskIdentity { id: job.id, kind: job.kind, owner: self.user().to_owned(), vc: job.demand.vc };
        let named = [(id, ReferencedTask { identity: head, task: initial_task(self.user(), job) })].into();
        let id = Some(TaskId(derive_uuid(job.id.0)));
        let proposal =
            ProposedTask { id, kind: TaskKind::Tensorboard, sent_spec: &sent, referenced_tasks: &named, ..*proposal };
        self.build_new_task(&proposal, true).map_err(|error| match error {
            Error::Invalid { .. } => Error::invalid("log_dir", format!("its TensorBoard is refused: {error}")),
            other => other,
        })
    }

    /// Settles what `spec` is to show. `seen` is what it would have if it were not a TensorBoard; the spec is left
    /// with none of that.
    pub(super) fn resolve_tensorboard_sources(
        &self,
        vc: &Vc,
        spec: &mut TaskSpec,
        seen: &TaskInputs,
        proposal: &ProposedTask,
        is_own: bool,
    ) -> Result<Vec<LogFolder>> {
        let mut board = spec.tensorboard.take().unwrap_or_default();
        let listed = board.sources.len();
        board.sources.extend(spec.log_dir.take().map(|path| LogSource { path: Some(path), ..LogSource::default() }));
        require(!board.sources.is_empty(), || "there is nothing to show; give a job, a folder or a URL".into())
            .at_field("tensorboard.sources")?;
        let (mut folders, mut credentials) = (Vec::<LogFolder>::new(), ObjectStoreVariables::default());
        for (index, source) in board.sources.iter_mut().enumerate() {
            let folder = match source.job.clone() {
                Some(id) => proposal.referenced_task("job", &id).and_then(|job| {
                    source.job = Some(job.task.id.clone());
                    let folder = self.resolve_job_source(job, spec, proposal, is_own)?;
                    if !folder.url.is_empty() && job.task.owner == self.user() {
                        credentials.copy_from_job(&job.task, spec)?;
                    }
                    Ok(folder)
                }),
                None => self.resolve_path_source(vc, source, seen),
            };
            let mut folder = folder.map_err(|error| match error {
                Error::Invalid { problem, .. } if index == listed => Error::invalid("log_dir", problem),
                error => error.under_field(&source_field_path(index)),
            })?;
            folder.name = source.name.clone().unwrap_or(folder.name);
            let apart =
                |other: &&LogFolder| !other.node.is_empty() && !folder.node.is_empty() && other.node != folder.node;
            if let Some(other) = folders.iter().find(apart) {
                let [first, second] =
                    [other, &folder].map(|folder| format!("{} on {}", quoted(&folder.name), folder.node));
                let problem = format!("{first} and {second} are on different nodes; start a TensorBoard for each");
                return Err(Error::invalid("tensorboard.sources", problem));
            }
            folders.push(folder);
        }
        let has_comma = folders.len() > 1 && folders.iter().any(|folder| folder.url.contains(','));
        require(!has_comma, || "TensorBoard cannot show a URL with a comma beside other sources".into())
            .at_field("tensorboard.sources")?;
        assign_unique_names(&mut folders);
        credentials.add_to_spec(spec);
        spec.tensorboard = Some(board);
        (spec.mounts, spec.job_path, spec.work_path, spec.data_path) = Default::default();
        Ok(folders)
    }

    /// The job's log folder. The TensorBoard's `spec` gets what it needs to read that.
    fn resolve_job_source(
        &self,
        job: &ReferencedTask,
        spec: &mut TaskSpec,
        proposal: &ProposedTask,
        is_own: bool,
    ) -> Result<LogFolder> {
        self.authorize_read(&job.identity)?;
        let (task, theirs) = (&job.task, job.task.spec.clone().unwrap_or_default());
        let folder = task.log_folders.first().filter(|_| task.kind() == TaskKind::Job);
        let folder = folder.ok_or_else(|| Error::invalid("job", format!("{} is not a job with a log_dir", task.id)))?;
        if !(is_own || task.has_logs_to_show()) {
            let state = task.state().as_str();
            return Err(Error::refused(format!("job {} is {state} and has not run, so it has no logs", task.id)));
        }
        // Another's image would run with the caller's rights.
        if task.owner == self.user() {
            spec.image = spec.image.take().or_else(|| tensorboard_image_for(&theirs, proposal));
        }
        if !folder.node_path.is_empty() {
            (spec.node_selector, spec.affinity) = Default::default();
            let lacking: Vec<_> = theirs
                .first_replica_placement()
                .tolerations
                .into_iter()
                .filter(|one| !spec.tolerations.contains(one))
                .collect();
            spec.tolerations.extend(lacking);
        }
        let (name, job_id, job_owner) = (task.name.clone(), task.id.clone(), task.owner.clone());
        Ok(LogFolder { name, job_id, job_owner, awaited: !task.state().has_ended(), ..folder.clone() })
    }

    /// Rewrites a `source` that relies on a mount, so that it does without.
    fn resolve_path_source(&self, vc: &Vc, source: &mut LogSource, seen: &TaskInputs) -> Result<LogFolder> {
        let named = source.path().rsplit('/').find(|name| !name.is_empty()).unwrap_or(source.storage()).to_owned();
        let folder = match source.storage.clone() {
            None => seen.resolve_log_folder(vc, source.path(), None).at_field("path")?,
            Some(storage) => {
                let sub_path = RelativePath::parse(source.path()).at_field("path")?;
                let found = resolve_volume(
                    self.directory(),
                    vc,
                    &ParsedMount { storage, path: None, sub_path, read_only: true },
                )?;
                let folder = LogFolder { virtual_cluster_uid: vc.id().0, ..LogFolder::default() };
                match &found.location {
                    StorageLocation::Bucket { url, .. } => LogFolder { url: found.sub_path.joined_to(url), ..folder },
                    _ => LogFolder { storage: found.storage, path: found.sub_path.as_str().into(), ..folder },
                }
            }
        };
        if !folder.home.is_empty() {
            source.path = Some(format!("{WORK_DIR}/{}", folder.path));
        } else if !folder.storage.is_empty() {
            (source.storage, source.path) = (Some(folder.storage.clone()), Some(folder.path.clone()));
        }
        Ok(LogFolder { name: named, ..folder })
    }
}
