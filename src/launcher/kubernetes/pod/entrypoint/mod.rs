//! What a pod does before its program: it makes `/job` and `/work`, unpacks its code, makes its other folders or a
//! TensorBoard's links, and says so if the program is missing. A busybox from the helper image does that as the task's
//! user, then becomes the program.
//!
//! The kubelet follows a symlink in a sub-path to anywhere on the volume, and a user can put one at any path in their
//! home. So the only sub-path is the home itself. The rest are symlinks that are made inside the container, where they
//! can lead to nothing that is not mounted.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    helper_container, startup_gates, user_security_context,
    volumes::{PodVolumesAndEnv, volume_source},
};
use crate::{
    domain::{
        artifacts::code::UNPACKED_MARKER_FILE,
        base::path::{BUSYBOX_PATH, CODE_DIR, JOB_DIR, WORK_DIR, parse_absolute, strip_folder_prefix},
        spec::check_shell_variable_name,
        submit::task_inputs::{HomeFolder, TaskInputs},
    },
    plan::{AttemptPlan, TENSORBOARD_RUNS_DIR},
    proto::TaskKind,
};

const TOOLS_DIR: &str = "/.yard/tools";
/// Where the home is when `/work` is only a part of it.
const WHOLE_HOME_DIR: &str = "/.yard/home";
/// A folder that any user can write to, and that goes with the pod.
const SCRATCH_DIR: &str = "/.yard/scratch";
/// Where a script is written whose interpreter is no shell.
pub const SCRIPT_FILE: &str = "/.yard/tools/script";

/// How a termination message starts when the program was never reached.
pub const FOLDER_ERROR_PREFIX: &str = "yard-folder: ";
pub const PROGRAM_ERROR_PREFIX: &str = "yard-program: ";

/// The init container. The kubelet makes a new home as root, so root's files in it go to the owner `$1`, if there is
/// one; the home itself last, so that an interrupted change is finished. Where root may not do that, the folder's mode
/// has to do.
const PREPARE_SCRIPT: &str = r#"cp -L /proc/self/exe /.yard/tools/busybox && chmod 755 /.yard/tools/busybox || exit
[ -n "$1" ] && [ "$(stat -c %u /.yard/home)" = 0 ] && chown 0 /.yard/home || exit 0
find /.yard/home -depth -user 0 -exec chown -h "$1" {} + || true"#;

/// Defines `link ROOT JOB WORK`. It removes nothing that has contents.
const LINK_SHELL_FUNCTIONS: &str = r#"replace() { $yard_box rmdir "$1" || $yard_box rm -f "$1"; $yard_box ln -sT "$2" "$1"; }
link() { replace "$1/job" "$2"; [ "$3" = /work ] || replace "$1/work" "$3"; }"#;

/// A container that runs as a user cannot write to its own `/`, so this one does it through `/proc`, and exits.
/// It has no storage, and believes nothing of the other but a number.
const LINK_CONTAINER_SCRIPT: &str = r#"until [ -s /.yard/tools/pid ]; do sleep 0.05; done
read -r pid </.yard/tools/pid
case $pid in ''|*[!0-9]*) ;; *) link "/proc/$pid/root" "$1" "$2" 2>/dev/null ;; esac
mkdir /.yard/tools/linked"#;

/// Takes steps, each a function's name and two arguments; then `--`, the program's name, and the command.
const ENTRYPOINT_SCRIPT: &str = r#"yard_box=$0 yard_waits=1200
fail() { printf '%s' "$1" >/dev/termination-log; exit 1; }
make() {
  yard_why=$($yard_box mkdir -p "$1" 2>&1) && return
  case $yard_why in *denied*)
    yard_why="$yard_why. It runs as uid $($yard_box id -u); ask an admin who owns that place" ;;
  esac
  fail "yard-folder: $yard_why"
}
link_here() { link "" "$1" "$2" 2>/dev/null; }
await_linker() {
  echo $$ >/.yard/tools/pid
  until [ -e /.yard/tools/linked ] || [ $((yard_waits -= 1)) = 0 ]; do $yard_box usleep 50000; done
}
name() {
  [ "$2" -ef "$3" ] && return
  [ -e "$2" ] && fail "yard-folder: its image has a $2 of its own, which is in the way"
  echo "[yard: this task has no right to make $2; use \$$1]" >&2
  export "$1=$3"
}
name_both() { name YARD_JOB_DIR /job "$1"; name YARD_WORK_DIR /work "$2"; }
enter() { make "$1"; cd "$1" || fail "yard-folder: cannot enter $1"; }
logs() { make "$1"; [ "$YARD_LOG_DIR" -ef "$1" ] || export "YARD_LOG_DIR=$1"; }
checkpoints() {
  make "$1"
  [ "$2" -ef "$1" ] && yard_at=$2 || yard_at=$1
  export "YARD_CHECKPOINT_DIR=$yard_at"
  [ -z "$YARD_LATEST_CHECKPOINT" ] || YARD_LATEST_CHECKPOINT=$yard_at${YARD_LATEST_CHECKPOINT#"$2"}
}
untar() { yard_why=$($yard_box tar -xzof /.yard/tools/code -C "$1" 2>&1 && $yard_box touch "$1/$2" 2>&1); }
unpack() {
  if [ ! -e "$1" ]; then
    yard_new=${1%/*}/.yard-unpacking-$YARD_TASK_ID
    for yard_old in "$yard_new"-*; do
      case $yard_old in "$yard_new-$YARD_ATTEMPT"-*) ;; *) $yard_box rm -rf "$yard_old" ;; esac
    done
    yard_new=$yard_new-$YARD_ATTEMPT-$YARD_ROLE-$YARD_INDEX
    make "$yard_new"
    untar "$yard_new" "$2" && $yard_box mv -T "$yard_new" "$1" 2>/dev/null || $yard_box rm -rf "$yard_new"
  fi
  [ -e "$1/$2" ] || { [ -e "$1" ] && untar "$1" "$2"; } || fail "yard-folder: cannot unpack its code in $1: $yard_why"
  $yard_box rm -f /.yard/tools/code
  [ "$YARD_CODE_DIR" -ef "$1" ] || export "YARD_CODE_DIR=$1"
}
show() { $yard_box ln -sT "$1" "$2" || fail "yard-folder: cannot make $2"; }
write() { printf '%s' "$2" >"$1" || fail "yard-folder: cannot write $1"; }
need() { yard_program=$($yard_box which -- "$1") || fail "yard-program: $2"; }
while [ "$1" != -- ]; do "$1" "$2" "$3"; shift 3; done
shift
need "$1" "$1 was not found, or is not executable"
[ "$2" != "$yard_box" ] || { shift; exec "$@"; }
shift 2
exec "$yard_program" "$@""#;

/// Takes a folder and a command.
const START_IN_FOLDER_SCRIPT: &str = r#"cd "$1" || exit
yard_program=$($0 which -- "$2") || { echo "$2 was not found, or is not executable" >&2; exit 127; }
shift 2
exec "$yard_program" "$@""#;

/// Variables that the entrance, being a shell, would change.
const SHELL_MANAGED_VARIABLES: [&str; 9] = ["IFS", "OPTIND", "PPID", "PWD", "OLDPWD", "SHLVL", "LINENO", "RANDOM", "_"];

#[derive(Default)]
pub struct Entrypoint {
    steps: Vec<String>,
    /// What is left of the spec's for the runtime to enter.
    pub runtime_working_dir: Option<String>,
    /// The spec's, if it lies in a job folder.
    pub entrypoint_working_dir: Option<String>,
    /// HOME, where that is not the image's: it knows none for a uid of ours.
    pub home_override: Option<&'static str>,
    pub init_containers: Vec<Value>,
    pub code_gate: Option<Value>,
    /// If there is one, the pod must share its process namespace.
    pub link_container: Option<Value>,
    /// The mount that holds the busybox.
    pub tools_mount: Value,
}

/// What to run, in a pod that has an entrance, so that `argv` starts in `folder`.
pub fn command_in_folder(folder: &str, argv: &[String]) -> Vec<String> {
    [BUSYBOX_PATH, "sh", "-c", START_IN_FOLDER_SCRIPT, BUSYBOX_PATH, folder]
        .map(str::to_owned)
        .into_iter()
        .chain(argv.iter().cloned())
        .collect()
}

fn root_security_context(capabilities: &[&str]) -> Value {
    let capabilities = json!({"drop": ["ALL"], "add": capabilities});
    json!({"runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": capabilities})
}

/// Where `/job` and `/work` lead, and where the home is mounted for that.
fn job_work_and_mount_paths(home: &HomeFolder) -> [String; 3] {
    let base = if home.work_path.is_empty() { WORK_DIR } else { WHOLE_HOME_DIR };
    [home.job_path.joined_to(base), home.work_path.joined_to(base), base.to_owned()]
}

/// `path` without a symlink of ours in it, if it lies in a job folder.
pub fn resolve_job_folder_links(supplies: &TaskInputs, path: &str) -> Option<String> {
    let ([job, work, _], path) = (job_work_and_mount_paths(supplies.home.as_ref()?), parse_absolute(path).ok()?);
    [(JOB_DIR, job), (WORK_DIR, work)]
        .into_iter()
        .find_map(|(from, to)| Some(format!("{to}/{}", strip_folder_prefix(&path, from)?)))
}

impl Entrypoint {
    /// `None` for a pod that needs nothing done. With `has_sidecar`, the log spool's sidecar provides the busybox.
    pub fn for_plan(
        plan: &AttemptPlan,
        helper_image: &str,
        has_sidecar: bool,
        parts: &mut PodVolumesAndEnv,
    ) -> Option<Self> {
        let supplies = &plan.inputs;
        let checkpoints = plan.spec.message().checkpoint_folder().and_then(|folder| parse_absolute(&folder).ok());
        if !has_sidecar && supplies.home.is_none() && plan.log_dir.is_none() {
            return None;
        }
        let real = |folder: &String| resolve_job_folder_links(supplies, folder).unwrap_or(folder.clone());
        let (spec, owner, mut entrance) = (plan.spec.message(), &plan.owner, Self::default());
        let user = owner.uid.filter(|uid| *uid != 0).map(|uid| format!("{uid}:{}", owner.gid.unwrap_or(uid)));
        let tools = json!({"name": parts.add_empty_dir(), "mountPath": TOOLS_DIR});
        parts.mounts.push(tools.clone());
        let first_of_ours = parts.mounts.len() - 1;
        entrance.tools_mount = tools.clone();
        let home_owner = user.as_deref().filter(|_| !plan.vc.is_restricted());
        let prepare = match &plan.inputs.home {
            Some(home) => entrance.add_home(home, home_owner, tools, helper_image, parts),
            None => helper_container("prepare", helper_image, PREPARE_SCRIPT, &[], json!([tools]), None),
        };
        let must_chown_home = supplies.home.is_some() && home_owner.is_some();
        // The other replicas wait for replica 0 to unpack the code, so an init container pulls their image before that
        // wait.
        let needs_early_image_pull =
            supplies.code_folder.is_some() && plan.replicas.len() > 1 && supplies.home.is_some();
        entrance.init_containers.extend((!has_sidecar || must_chown_home || needs_early_image_pull).then_some(prepare));
        entrance.home_override = user.as_ref().and(supplies.home.as_ref()).map(|_| WORK_DIR);
        if plan.vc.is_restricted() && supplies.home.as_ref().is_some_and(|home| !home.work_path.is_empty()) {
            // There will be no `/work`.
            entrance.home_override = Some(WHOLE_HOME_DIR);
        }
        if let Some(folder) = supplies.code_folder.as_ref().map(real) {
            if needs_early_image_pull {
                let mut pull = helper_container(
                    "pull",
                    spec.image.as_deref().unwrap_or(helper_image),
                    "",
                    &[],
                    json!([parts.mounts[first_of_ours]]),
                    user_security_context(owner),
                );
                pull["command"] = json!([BUSYBOX_PATH, "true"]);
                entrance.init_containers.push(pull);
            }
            entrance.code_gate = Some(startup_gates::code_gate_container(
                plan,
                helper_image,
                &folder,
                json!(parts.mounts[first_of_ours..]),
            ));
            entrance.add_step("unpack", &folder, UNPACKED_MARKER_FILE);
            if folder == CODE_DIR {
                let copy = json!({"name": parts.add_empty_dir(), "mountPath": CODE_DIR});
                parts.mounts.push(copy);
            }
        }

        // The runtime would make such a folder before the symlinks and the code exist, and as root.
        let in_code = |folder: &String| {
            parse_absolute(folder)
                .ok()
                .filter(|folder| supplies.code_folder.iter().any(|code| strip_folder_prefix(folder, code).is_some()))
        };
        entrance.entrypoint_working_dir = spec
            .working_dir
            .as_ref()
            .and_then(|folder| resolve_job_folder_links(supplies, folder).or_else(|| in_code(folder)));
        entrance.runtime_working_dir = spec.working_dir.clone().filter(|_| entrance.entrypoint_working_dir.is_none());
        let is_homeless = user.is_some() && plan.inputs.home.is_none() && plan.kind != TaskKind::Job;
        if is_homeless || plan.kind == TaskKind::Tensorboard {
            let scratch = json!({"name": parts.add_empty_dir(), "mountPath": SCRATCH_DIR});
            parts.mounts.push(scratch);
            entrance.runtime_working_dir.get_or_insert_with(|| SCRATCH_DIR.into());
            entrance.home_override = is_homeless.then_some(SCRATCH_DIR);
        } else if plan.kind == TaskKind::Shell && plan.inputs.home.is_some() {
            // Editors take the folder that SSH starts in for the home.
            entrance.home_override.get_or_insert(WORK_DIR);
        }
        if let Some(folder) = entrance.entrypoint_working_dir.clone() {
            entrance.add_step("enter", &folder, "");
        }
        if let Some(folder) = &plan.log_dir {
            entrance.add_step("logs", &real(folder), "");
        }
        if let Some(folder) = &checkpoints {
            entrance.add_step("checkpoints", &real(folder), folder);
        }
        if plan.kind == TaskKind::Tensorboard {
            entrance.add_step("make", TENSORBOARD_RUNS_DIR, "");
        }
        for link in &plan.tensorboard_links {
            entrance.add_step("show", &link.target, &format!("{TENSORBOARD_RUNS_DIR}/{}", link.name));
        }
        if let Some(contents) = plan.replicas[0].program.script_file_contents() {
            entrance.add_step("write", SCRIPT_FILE, contents);
        }
        let needed = match plan.kind.http_program() {
            Some(service) => spec.command.is_empty().then_some((service.executable, service.title)),
            None => (plan.kind == TaskKind::Shell).then_some(("/bin/sh", "a shell")),
        };
        if let Some((program, title)) = needed {
            let image = spec.image.as_deref().unwrap_or(helper_image);
            entrance.add_step(
                "need",
                program,
                &format!("its image {image} has no {program}; name an image that has {title}"),
            );
        }
        Some(entrance)
    }

    fn add_step(&mut self, function: &str, first: &str, second: &str) {
        self.steps.extend([function, first, second].map(str::to_owned));
    }

    /// Returns the init container. With a `user`, root makes the links and gives that one the home.
    fn add_home(
        &mut self,
        home: &HomeFolder,
        user: Option<&str>,
        tools: Value,
        image: &str,
        parts: &mut PodVolumesAndEnv,
    ) -> Value {
        let ([job, work, base], homes) = (
            job_work_and_mount_paths(home),
            parts.find_or_add_volume(volume_source(&home.location).unwrap_or_default()),
        );
        let home_at = |path: &str| json!({"name": homes, "mountPath": path, "subPath": home.folder});
        parts.mounts.push(home_at(&base));
        self.add_step("make", &job, "");
        self.add_step("make", &work, "");
        self.add_step(if user.is_some() { "await_linker" } else { "link_here" }, &job, &work);
        self.add_step("name_both", &job, &work);

        self.link_container = user.map(|_| {
            let script = format!("{LINK_SHELL_FUNCTIONS}\n{LINK_CONTAINER_SCRIPT}");
            helper_container(
                "link",
                image,
                &script,
                &[&job, &work],
                json!([tools]),
                Some(root_security_context(&["SYS_PTRACE"])),
            )
        });
        let security = user.map(|_| root_security_context(&["CHOWN", "DAC_OVERRIDE"]));
        helper_container(
            "prepare",
            image,
            PREPARE_SCRIPT,
            &[user.unwrap_or_default()],
            json!([home_at(WHOLE_HOME_DIR), tools]),
            security,
        )
    }

    /// What to run so that `command` gets its folders, and `env` unchanged.
    pub fn wrap_command(&self, command: Vec<String>, env: &BTreeMap<String, String>) -> Vec<String> {
        let is_at_risk = |name: &str| {
            check_shell_variable_name(name).is_err()
                || SHELL_MANAGED_VARIABLES.contains(&name)
                || name.starts_with("yard_")
        };
        let again: Vec<_> =
            env.iter().filter(|(name, _)| is_at_risk(name)).map(|(name, value)| format!("{name}={value}")).collect();
        let setter = if again.is_empty() { Vec::new() } else { vec![BUSYBOX_PATH.to_owned(), "env".to_owned()] };
        let shell = [BUSYBOX_PATH, "sh", "-c", &format!("{LINK_SHELL_FUNCTIONS}\n{ENTRYPOINT_SCRIPT}"), BUSYBOX_PATH]
            .map(str::to_owned)
            .into();
        let program = ["--".to_owned()].into_iter().chain(command.first().cloned()).collect();
        [shell, self.steps.clone(), program, setter, again, command].concat()
    }
}
