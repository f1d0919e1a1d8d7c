//! Plans what a pod does before its program starts.
//!
//! The entrypoint is a shell script, `entrypoint.sh`, that runs in the main container as the task's user, under a
//! busybox from the helper image. It makes `/job` and `/work`, unpacks the code, makes the task's other folders or a
//! TensorBoard's links, runs the spec's `setup`, and reports a missing program. Then it replaces itself with the
//! program. This module chooses the script's steps, and builds the helper containers that the steps rely on.
//!
//! `/job` and `/work` lead into the owner's home, which is the owner's personal folder on a shared storage. They cannot
//! be mounted as sub-paths of that storage. The kubelet follows a symlink in a sub-path to anywhere on the volume, and
//! a user can put a symlink at any path in their home. So the only sub-path is the home itself, and `/job` and `/work`
//! are symlinks that are made inside the container, where they cannot lead to anything that is not mounted.
//!
//! For example, with `job_path: runs/first` and `work_path: project`, the home is mounted at `/.yard/home`, `/job` is a
//! symlink to `/.yard/home/runs/first`, and `/work` is a symlink to `/.yard/home/project`.

mod inputs;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, VolumeMount};

use super::{
    helper_container::helper_container,
    pod_security::{root_security_context, user_security_context},
    script::minify_script,
    startup_gates,
    volumes::{PodVolumesAndEnv, mount, volume_source},
};
use crate::{
    domain::{
        artifacts::code::UNPACKED_MARKER_FILE,
        base::path::{BUSYBOX_PATH, CODE_DIR, JOB_DIR, WORK_DIR, parse_absolute, strip_folder_prefix},
        spec::check_shell_variable_name,
        tenancy::task_inputs::{HomeFolder, TaskInputs},
    },
    plan::{AttemptPlan, TENSORBOARD_RUNS_DIR},
    proto::{TaskKind, User},
};

/// The folder that the main container shares with the helper containers. It holds the busybox.
pub const TOOLS_DIR: &str = "/.yard/tools";
/// Where the home is mounted when `/work` is only a part of the home.
const WHOLE_HOME_DIR: &str = "/.yard/home";
/// A folder that any user can write to, and that is deleted with the pod.
const SCRATCH_DIR: &str = "/.yard/scratch";
/// The file to which the entrypoint writes the task's script, if the script's interpreter is not a shell.
pub const SCRIPT_FILE: &str = "/.yard/tools/script";
/// The file to which the entrypoint writes the spec's `setup`.
const SETUP_FILE: &str = "/.yard/tools/setup";

/// The termination message of a container whose `setup` script has failed.
pub const SETUP_FAILED_MESSAGE: &str = "yard-setup";
/// The start of the termination message of a container that could not make or find one of the task's folders.
pub const FOLDER_ERROR_PREFIX: &str = "yard-folder: ";
/// The start of the termination message of an entrypoint that could not find the task's program.
pub const PROGRAM_ERROR_PREFIX: &str = "yard-program: ";

const ENTRYPOINT_SCRIPT: &str = concat!(include_str!("link_functions.sh"), include_str!("entrypoint.sh"));
const LINK_CONTAINER_SCRIPT: &str = concat!(include_str!("link_functions.sh"), include_str!("link_container.sh"));
const PREPARE_SCRIPT: &str = include_str!("prepare.sh");
const START_IN_FOLDER_SCRIPT: &str = include_str!("start_in_folder.sh");

/// The variables that the entrypoint would change merely by being a shell.
const SHELL_MANAGED_VARIABLES: [&str; 9] = ["IFS", "OPTIND", "PPID", "PWD", "OLDPWD", "SHLVL", "LINENO", "RANDOM", "_"];

/// The steps of one pod's entrypoint, and what the rest of the pod must provide for them.
#[derive(Default)]
pub struct Entrypoint {
    /// The steps as arguments of `entrypoint.sh`. Each step is a function's name and two arguments.
    steps: Vec<String>,
    /// The working folder, if the container runtime can enter it.
    pub runtime_working_dir: Option<String>,
    /// The working folder, if it lies under `/job` or `/work` or in the uploaded code, so that the entrypoint must
    /// enter it.
    pub entrypoint_working_dir: Option<String>,
    /// The value of `HOME`, where the image's value would be wrong.
    pub home_override: Option<&'static str>,
    /// The init containers `prepare`, `pull` and `input-N`, where the pod needs them.
    pub init_containers: Vec<Container>,
    /// The init container that waits for uploaded code, if the task has any.
    pub code_gate: Option<Container>,
    /// The container that makes `/job` and `/work` as root. A pod that has it must share its process namespace.
    pub link_container: Option<Container>,
    /// The mount of [`TOOLS_DIR`].
    pub tools_mount: VolumeMount,
}

impl Entrypoint {
    /// Plans the entrypoint, and adds its volumes and mounts to `volumes_and_env`. Returns `None` for a pod that needs
    /// no entrypoint. `has_sidecar` says whether the pod has the sidecar that keeps its output. That sidecar installs
    /// the busybox, which `prepare` must do otherwise.
    pub fn for_plan(
        plan: &AttemptPlan,
        helper_image: &str,
        has_sidecar: bool,
        volumes_and_env: &mut PodVolumesAndEnv,
    ) -> Option<Self> {
        let inputs = &plan.inputs;
        if !has_sidecar && inputs.home.is_none() && plan.log_dir.is_none() {
            return None;
        }
        let task_image = plan.spec.message().image.as_deref().unwrap_or(helper_image);

        let tools_mount_index = volumes_and_env.mounts.len();
        let tools_mount = volumes_and_env.mount_empty_dir(TOOLS_DIR);
        let mut entrypoint =
            Self { tools_mount: tools_mount.clone(), home_override: home_override(plan), ..Self::default() };

        // Under the Pod Security level `restricted` no container runs as root, so none can `chown` the home to its
        // owner.
        let home_owner = non_root_uid_and_gid(&plan.owner).filter(|_| !plan.vc.is_restricted());
        let prepare_container = match &inputs.home {
            Some(home) => entrypoint.add_home(home, home_owner.as_deref(), helper_image, volumes_and_env),
            None => helper_container("prepare", helper_image, PREPARE_SCRIPT, &[], vec![tools_mount.clone()], None),
        };
        let must_chown_home = inputs.home.is_some() && home_owner.is_some();
        // The other replicas wait for replica 0 to unpack the code, so an init container pulls their image before that
        // wait. That container runs the busybox, which `prepare` must install first.
        let needs_early_image_pull = inputs.code_folder.is_some() && plan.replicas.len() > 1 && inputs.home.is_some();
        if !has_sidecar || must_chown_home || needs_early_image_pull {
            entrypoint.init_containers.push(prepare_container);
        }
        if needs_early_image_pull {
            entrypoint.init_containers.push(image_pull_container(task_image, tools_mount, &plan.owner));
        }

        if let Some(code_folder) = &inputs.code_folder {
            let code_folder = real_path(inputs, code_folder);
            let tools_and_home_mounts = volumes_and_env.mounts[tools_mount_index..].to_vec();
            entrypoint.code_gate =
                Some(startup_gates::code_gate_container(plan, helper_image, &code_folder, tools_and_home_mounts));
            entrypoint.add_step("unpack", &code_folder, UNPACKED_MARKER_FILE);
            if code_folder == CODE_DIR {
                volumes_and_env.mount_empty_dir(CODE_DIR);
            }
        }

        entrypoint.add_working_dir(plan);
        if needs_scratch_home(plan) || plan.kind == TaskKind::Tensorboard {
            volumes_and_env.mount_empty_dir(SCRATCH_DIR);
            entrypoint.runtime_working_dir.get_or_insert_with(|| SCRATCH_DIR.into());
        }

        entrypoint.add_folder_steps(plan);
        entrypoint.add_inputs(plan, helper_image, volumes_and_env);
        entrypoint.add_program_steps(plan, task_image);
        Some(entrypoint)
    }

    /// Adds a call of `function`, which `entrypoint.sh` defines.
    fn add_step(&mut self, function: &str, first_argument: &str, second_argument: &str) {
        self.steps.extend([function, first_argument, second_argument].map(str::to_owned));
    }

    /// Mounts the home, and adds the steps that make `/job` and `/work`. Returns the init container `prepare`.
    ///
    /// If there is a `home_owner`, written `UID:GID`, then containers that run as root make the symlinks and `chown`
    /// the home to that owner. Otherwise the entrypoint makes the symlinks itself, if it may.
    fn add_home(
        &mut self,
        home: &HomeFolder,
        home_owner: Option<&str>,
        image: &str,
        volumes_and_env: &mut PodVolumesAndEnv,
    ) -> Container {
        let HomePaths { mount_path, job_target, work_target } = HomePaths::new(home);
        // A home storage is never a bucket, so it always has a volume source.
        let storage_volume = volumes_and_env.find_or_add_volume(volume_source(&home.location).unwrap_or_default());
        let home_mount_at =
            |path: &str| VolumeMount { sub_path: Some(home.folder.clone()), ..mount(&storage_volume, path) };
        volumes_and_env.mounts.push(home_mount_at(mount_path));

        self.add_step("make", &job_target, "");
        self.add_step("make", &work_target, "");
        self.add_step(if home_owner.is_some() { "await_linker" } else { "link_here" }, &job_target, &work_target);
        self.add_step("name_both", &job_target, &work_target);

        if home_owner.is_some() {
            let arguments = [job_target, work_target];
            let mounts = vec![self.tools_mount.clone()];
            let security = Some(root_security_context(&["SYS_PTRACE"]));
            self.link_container =
                Some(helper_container("link", image, LINK_CONTAINER_SCRIPT, &arguments, mounts, security));
        }

        let arguments = [home_owner.unwrap_or_default().to_owned()];
        let mounts = vec![home_mount_at(WHOLE_HOME_DIR), self.tools_mount.clone()];
        let security = home_owner.map(|_| root_security_context(&["CHOWN", "DAC_OVERRIDE"]));
        helper_container("prepare", image, PREPARE_SCRIPT, &arguments, mounts, security)
    }

    /// Decides whether the entrypoint or the container runtime enters the spec's working folder.
    ///
    /// The entrypoint enters a folder that lies under `/job` or `/work` or in the uploaded code. The runtime would
    /// create such a folder as root, and before the symlinks and the code exist.
    fn add_working_dir(&mut self, plan: &AttemptPlan) {
        let Some(folder) = &plan.spec.message().working_dir else { return };
        match resolve_job_folder_links(&plan.inputs, folder).or_else(|| path_in_code(&plan.inputs, folder)) {
            Some(real_folder) => {
                self.add_step("enter", &real_folder, "");
                self.entrypoint_working_dir = Some(real_folder);
            }
            None => self.runtime_working_dir = Some(folder.clone()),
        }
    }

    /// Adds the steps that make the log folder, the checkpoint folder and a TensorBoard's links to its runs.
    fn add_folder_steps(&mut self, plan: &AttemptPlan) {
        if let Some(folder) = &plan.log_dir {
            self.add_step("logs", &real_path(&plan.inputs, folder), "");
        }
        if let Some(folder) = plan.spec.message().checkpoint_folder().and_then(|folder| parse_absolute(&folder).ok()) {
            self.add_step("checkpoints", &real_path(&plan.inputs, &folder), &folder);
        }
        if plan.kind == TaskKind::Tensorboard {
            self.add_step("make", TENSORBOARD_RUNS_DIR, "");
        }
        for link in &plan.tensorboard_links {
            self.add_step("show", &link.target, &format!("{TENSORBOARD_RUNS_DIR}/{}", link.name));
        }
    }

    /// Adds the steps that run the set-up script, write the task's script, and check that the image has the program
    /// that the task's kind needs, such as Jupyter for a notebook.
    fn add_program_steps(&mut self, plan: &AttemptPlan, image: &str) {
        if let Some(setup) = plan.setup_script() {
            self.add_step("write", SETUP_FILE, setup.text());
            self.add_step("setup", &setup.command_before_file().join(" "), SETUP_FILE);
        }
        if let Some(contents) = plan.replicas[0].program.script_file_contents() {
            self.add_step("write", SCRIPT_FILE, contents);
        }

        let required_program = match plan.kind.http_program() {
            Some(program) => plan.spec.message().command.is_empty().then_some((program.executable, program.title)),
            None if plan.kind == TaskKind::Shell => Some(("/bin/sh", "a shell")),
            None => plan.spec.message().framework_launch().map(|launch| (launch.executable, launch.title)),
        };
        if let Some((executable, title)) = required_program {
            let error_message = format!("its image {image} has no {executable}; name an image that has {title}");
            self.add_step("need", executable, &error_message);
        }
    }

    /// Returns the command line that runs the entrypoint's steps and then `command`, with `env` unchanged.
    pub fn wrap_command(&self, command: Vec<String>, env: &BTreeMap<String, String>) -> Vec<String> {
        let script = minify_script(ENTRYPOINT_SCRIPT);
        let mut argv = Vec::from([BUSYBOX_PATH, "sh", "-c", &script, BUSYBOX_PATH].map(str::to_owned));
        argv.extend_from_slice(&self.steps);
        argv.push("--".into());
        argv.extend(command.first().cloned());

        // The busybox's `env` command restores the variables that the shell may have dropped or changed.
        let variables_at_risk = Vec::from_iter(env.iter().filter(|(name, _)| may_be_changed_by_shell(name)));
        if !variables_at_risk.is_empty() {
            argv.extend([BUSYBOX_PATH, "env"].map(str::to_owned));
            argv.extend(variables_at_risk.iter().map(|(name, value)| format!("{name}={value}")));
        }

        argv.extend(command);
        argv
    }
}

/// Whether a variable may not survive the entrypoint. A shell may drop a variable whose name is not a valid shell name,
/// and sets some variables itself. The scripts also use the names that start with `yard_`.
fn may_be_changed_by_shell(name: &str) -> bool {
    check_shell_variable_name(name).is_err() || SHELL_MANAGED_VARIABLES.contains(&name) || name.starts_with("yard_")
}

/// An init container that does nothing, so that the kubelet pulls `image` early.
fn image_pull_container(image: &str, tools_mount: VolumeMount, owner: &User) -> Container {
    Container {
        command: Some(vec![BUSYBOX_PATH.into(), "true".into()]),
        ..helper_container("pull", image, "", &[], vec![tools_mount], user_security_context(owner))
    }
}

/// Returns `UID:GID`, as `chown` takes it, for a user who has a uid other than root's.
fn non_root_uid_and_gid(user: &User) -> Option<String> {
    let uid = user.uid.filter(|uid| *uid != 0)?;
    Some(format!("{uid}:{}", user.gid.unwrap_or(uid)))
}

/// Whether the task gets [`SCRATCH_DIR`] as its `HOME`. An interactive task needs a `HOME` that it can write to, and
/// its image has no such folder for the owner's uid.
fn needs_scratch_home(plan: &AttemptPlan) -> bool {
    non_root_uid_and_gid(&plan.owner).is_some() && plan.inputs.home.is_none() && plan.kind != TaskKind::Job
}

/// The value of `HOME`, or `None` if the task keeps its image's value.
fn home_override(plan: &AttemptPlan) -> Option<&'static str> {
    if needs_scratch_home(plan) {
        return Some(SCRATCH_DIR);
    }
    if plan.kind == TaskKind::Tensorboard {
        return None;
    }

    let home = plan.inputs.home.as_ref()?;
    if plan.vc.is_restricted() && !home.work_path.is_empty() {
        // A restricted pod cannot make the symlink `/work`.
        return Some(WHOLE_HOME_DIR);
    }
    // The image has no home for the owner's uid. A shell task always gets `/work`, because remote editors assume that
    // SSH starts in the home.
    (non_root_uid_and_gid(&plan.owner).is_some() || plan.kind == TaskKind::Shell).then_some(WORK_DIR)
}

/// The paths, in the main container, of the home and of the folders that `/job` and `/work` lead to.
struct HomePaths {
    mount_path: &'static str,
    /// The folder that `/job` leads to.
    job_target: String,
    /// The folder that `/work` leads to. It is `/work` itself if the home is mounted there.
    work_target: String,
}

impl HomePaths {
    fn new(home: &HomeFolder) -> Self {
        let mount_path = if home.work_path.is_empty() { WORK_DIR } else { WHOLE_HOME_DIR };
        Self {
            mount_path,
            job_target: home.job_path.joined_to(mount_path),
            work_target: home.work_path.joined_to(mount_path),
        }
    }
}

/// Rewrites a path under `/job` or `/work` so that it does not depend on those symlinks. Returns `None` for any other
/// path, and for a task that has no home.
pub fn resolve_job_folder_links(inputs: &TaskInputs, path: &str) -> Option<String> {
    let HomePaths { job_target, work_target, .. } = HomePaths::new(inputs.home.as_ref()?);
    let path = parse_absolute(path).ok()?;
    [(JOB_DIR, job_target), (WORK_DIR, work_target)]
        .into_iter()
        .find_map(|(link, target)| Some(format!("{target}/{}", strip_folder_prefix(&path, link)?)))
}

/// Like [`resolve_job_folder_links`], but returns any other path unchanged.
fn real_path(inputs: &TaskInputs, path: &str) -> String {
    resolve_job_folder_links(inputs, path).unwrap_or_else(|| path.to_owned())
}

/// Returns `path` in its normal form if it lies in the task's code folder.
fn path_in_code(inputs: &TaskInputs, path: &str) -> Option<String> {
    let code_folder = inputs.code_folder.as_ref()?;
    parse_absolute(path).ok().filter(|path| strip_folder_prefix(path, code_folder).is_some())
}

/// Returns the command line that starts `argv` in `folder`. It needs the busybox, so the pod must have an entrypoint.
pub fn command_in_folder(folder: &str, argv: &[String]) -> Vec<String> {
    let script = minify_script(START_IN_FOLDER_SCRIPT);
    let shell = [BUSYBOX_PATH, "sh", "-c", &script, BUSYBOX_PATH, folder].map(str::to_owned);
    [&shell, argv].concat()
}
