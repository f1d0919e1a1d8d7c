//! A pod's `/job` and `/work`.
//!
//! The kubelet follows a symlink in a sub-path to anywhere on the volume, and a user can put one at any path in their
//! home. So the only sub-path is the home itself. The rest are symlinks that are made inside the container, where they
//! can lead to nothing that is not mounted. A busybox from the helper image does that, then becomes the program.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    pod::helper,
    volumes::{Parts, source},
};
use crate::{
    domain::{
        path::{JOB_DIR, WORK_DIR, absolute, within},
        spec::check_shell_name,
        supplies::Home,
    },
    proto::User,
};

const TOOLS: &str = "/.yard/tools";
const BUSYBOX: &str = "/.yard/tools/busybox";
/// Where the home is when `/work` is only a part of it.
const WHOLE_HOME: &str = "/.yard/home";

/// How a termination message starts when the program was never reached.
pub const NO_FOLDER: &str = "yard-folder: ";
pub const NO_PROGRAM: &str = "yard-program: ";

/// The init container. The kubelet makes a new home as root, so root's files in it go to the owner `$1`, if there is
/// one; the home itself last, so that an interrupted change is finished. Where root may not do that, the folder's mode
/// has to do.
const PREPARE: &str = r#"cp -L /proc/self/exe /.yard/tools/busybox && chmod 755 /.yard/tools/busybox || exit
[ -n "$1" ] && [ "$(stat -c %u /.yard/home)" = 0 ] && chown 0 /.yard/home || exit 0
find /.yard/home -depth -user 0 -exec chown -h "$1" {} + || true"#;

/// Defines `link ROOT JOB WORK`. It removes nothing that has contents.
const LINK: &str = r#"replace() { $yard_box rmdir "$1" || $yard_box rm -f "$1"; $yard_box ln -sT "$2" "$1"; }
link() { replace "$1/job" "$2"; [ "$3" = /work ] || replace "$1/work" "$3"; }"#;

/// A container that runs as a user cannot write to its own `/`, so this one does it through `/proc`, and exits.
/// It has no storage, and believes nothing of the other but a number.
const LINKER: &str = r#"until [ -s /.yard/tools/pid ]; do sleep 0.05; done
read -r pid </.yard/tools/pid
case $pid in ''|*[!0-9]*) ;; *) link "/proc/$pid/root" "$1" "$2" 2>/dev/null ;; esac
mkdir /.yard/tools/linked"#;

/// Takes the job folder, the work folder, the folder to start in, whether a linker runs, the program's name, and the
/// command.
const ENTER: &str = r#"yard_box=$0 yard_job=$1 yard_work=$2 yard_start=$3 yard_linker=$4 yard_waits=1200
shift 4
fail() { printf '%s' "$1" >/dev/termination-log; exit 1; }
make() {
  yard_why=$($yard_box mkdir -p "$@" 2>&1) && return
  case $yard_why in *denied*) yard_why="$yard_why. It runs as uid $($yard_box id -u); ask an admin who owns your home" ;; esac
  fail "yard-folder: $yard_why"
}
name() {
  [ "$2" -ef "$3" ] && return
  [ -e "$2" ] && fail "yard-folder: its image has a $2 of its own, which is in the way"
  echo "[yard: only root can make $2 in this image; use \$$1, or have an admin give you a uid]" >&2
  export "$1=$3"
}
make "$yard_job" "$yard_work"
if [ -n "$yard_linker" ]; then
  echo $$ >/.yard/tools/pid
  until [ -e /.yard/tools/linked ] || [ $((yard_waits -= 1)) = 0 ]; do $yard_box usleep 50000; done
else
  link "" "$yard_job" "$yard_work" 2>/dev/null
fi
name YARD_JOB_DIR /job "$yard_job"
name YARD_WORK_DIR /work "$yard_work"
if [ -n "$yard_start" ]; then
  make "$yard_start"
  cd "$yard_start" || fail "yard-folder: cannot enter $yard_start"
fi
yard_program=$($yard_box which -- "$1") || fail "yard-program: $1 was not found, or is not executable"
[ "$2" != "$yard_box" ] || { shift; exec "$@"; }
shift 2
exec "$yard_program" "$@""#;

/// Takes a folder and a command.
const START_IN: &str = r#"cd "$1" || exit
yard_program=$($0 which -- "$2") || { echo "$2 was not found, or is not executable" >&2; exit 127; }
shift 2
exec "$yard_program" "$@""#;

/// Variables that the entrance, being a shell, would change.
const SHELLS_OWN: [&str; 9] = ["IFS", "OPTIND", "PPID", "PWD", "OLDPWD", "SHLVL", "LINENO", "RANDOM", "_"];

pub struct Entrance {
    command: Vec<String>,
    /// What is left of the spec's for the runtime to enter.
    pub working_dir: Option<String>,
    /// The spec's, if it lies in a job folder.
    pub start: Option<String>,
    pub init_container: Value,
    /// If there is one, the pod must share its process namespace.
    pub linker: Option<Value>,
}

/// What to run, in a pod that has an entrance, so that `argv` starts in `folder`.
pub fn in_folder(folder: &str, argv: &[String]) -> Vec<String> {
    [BUSYBOX, "sh", "-c", START_IN, BUSYBOX, folder]
        .map(str::to_owned)
        .into_iter()
        .chain(argv.iter().cloned())
        .collect()
}

impl Entrance {
    /// What to run so that `command` gets its folders, and `env` unchanged.
    pub fn around(&self, command: Vec<String>, env: &BTreeMap<String, String>) -> Vec<String> {
        let is_at_risk =
            |name: &str| check_shell_name(name).is_err() || SHELLS_OWN.contains(&name) || name.starts_with("yard_");
        let again: Vec<_> =
            env.iter().filter(|(name, _)| is_at_risk(name)).map(|(name, value)| format!("{name}={value}")).collect();
        let setter = if again.is_empty() { Vec::new() } else { vec![BUSYBOX.to_owned(), "env".to_owned()] };
        [self.command.clone(), command.iter().take(1).cloned().collect(), setter, again, command].concat()
    }
}

pub fn entrance(
    home: &Home,
    owner: &User,
    working_dir: Option<&str>,
    helper_image: &str,
    parts: &mut Parts,
) -> Entrance {
    let base = if home.work.is_empty() { WORK_DIR } else { WHOLE_HOME };
    let (job, work) = (home.job.below(base), home.work.below(base));
    let (homes, tools) =
        (parts.volume(source(&home.location).unwrap_or_default()), parts.volume(json!({"emptyDir": {}})));
    let home_at = |path| json!({"name": homes, "mountPath": path, "subPath": home.folder});
    let tools = json!({"name": tools, "mountPath": TOOLS});
    parts.mounts.extend([home_at(base), tools.clone()]);

    let helper = |name, script: String, arguments: &[&str], mounts, security| {
        helper(name, helper_image, &script, arguments, mounts, security)
    };
    let as_root = |capabilities: &[&str]| {
        let capabilities = json!({"drop": ["ALL"], "add": capabilities});
        json!({"runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": capabilities})
    };
    let user = owner.uid.filter(|uid| *uid != 0).map(|uid| format!("{uid}:{}", owner.gid.unwrap_or(uid)));
    let security = user.as_ref().map(|_| as_root(&["CHOWN", "DAC_OVERRIDE"]));
    let mounts = json!([home_at(WHOLE_HOME), tools]);
    let init_container = helper("prepare", PREPARE.into(), &[user.as_deref().unwrap_or_default()], mounts, security);
    let linker = user.map(|_| {
        helper("link", format!("{LINK}\n{LINKER}"), &[&job, &work], json!([tools]), Some(as_root(&["SYS_PTRACE"])))
    });

    // The runtime would make such a folder before the symlinks exist, and as root.
    let inside = working_dir.and_then(|folder| absolute(folder).ok()).and_then(|folder| {
        let rebase = |(from, to): (&str, &String)| Some(format!("{to}/{}", within(&folder, from)?));
        [(JOB_DIR, &job), (WORK_DIR, &work)].into_iter().find_map(rebase)
    });
    let (start, waits) = (inside.as_deref().unwrap_or_default(), if linker.is_some() { "yes" } else { "" });
    let command =
        [BUSYBOX, "sh", "-c", &format!("{LINK}\n{ENTER}"), BUSYBOX, &job, &work, start, waits].map(str::to_owned);
    let working_dir = working_dir.filter(|_| inside.is_none()).map(str::to_owned);
    Entrance { command: command.into(), working_dir, start: inside, init_container, linker }
}
