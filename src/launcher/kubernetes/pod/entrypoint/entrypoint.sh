# shellcheck shell=sh disable=SC2015,SC3013
# The entrypoint of the main container. It prepares the task's folders, and then replaces itself with the program.
#
# $0 is the path of the busybox. The arguments are the steps, then `--`, the program's name, and the whole command.
# A step is the name of a function below and two arguments, which are empty where the function needs fewer.
# The function `link` comes from link_functions.sh. Unlike POSIX sh, the shell of busybox has `-ef`.
#
# Every variable starts with `yard_`, so that the script does not overwrite one of the task's own variables.
yard_box=$0 yard_waits=1200

# fail MESSAGE: ends the container with a termination message, which the server reads from the pod's status.
fail() { printf '%s' "$1" >/dev/termination-log; exit 1; }

# make FOLDER: creates the folder and its parents.
make() {
  yard_why=$($yard_box mkdir -p "$1" 2>&1) && return
  case $yard_why in *denied*)
    yard_why="$yard_why. It runs as uid $($yard_box id -u); ask an admin who owns that place" ;;
  esac
  fail "yard-folder: $yard_why"
}

# link_here JOB WORK: makes the symlinks /job and /work, if this container's user may.
link_here() { link "" "$1" "$2" 2>/dev/null; }

# await_linker: asks the container `link` to make the symlinks, and waits up to about a minute for it.
await_linker() {
  echo $$ >/.yard/tools/pid
  until [ -e /.yard/tools/linked ] || [ $((yard_waits -= 1)) = 0 ]; do $yard_box usleep 50000; done
}

# name VARIABLE LINK TARGET: checks that LINK leads to TARGET. If LINK could not be made, VARIABLE gets TARGET instead.
name() {
  [ "$2" -ef "$3" ] && return
  [ -e "$2" ] && fail "yard-folder: its image has a $2 of its own, which is in the way"
  echo "[yard: this task has no right to make $2; use \$$1]" >&2
  export "$1=$3"
}

# name_both JOB WORK: runs `name` for /job and for /work.
name_both() { name YARD_JOB_DIR /job "$1"; name YARD_WORK_DIR /work "$2"; }

# enter FOLDER: creates the working folder, and changes to it.
enter() { make "$1"; cd "$1" || fail "yard-folder: cannot enter $1"; }

# logs FOLDER: creates the log folder, and makes sure that YARD_LOG_DIR leads to it.
logs() { make "$1"; [ "$YARD_LOG_DIR" -ef "$1" ] || export "YARD_LOG_DIR=$1"; }

# checkpoints FOLDER TASK_PATH: creates the checkpoint folder. The checkpoint variables name the folder by TASK_PATH,
# which may pass through /job or /work. If TASK_PATH does not lead to the folder, they name it by FOLDER.
checkpoints() {
  make "$1"
  [ "$2" -ef "$1" ] && yard_at=$2 || yard_at=$1
  export "YARD_CHECKPOINT_DIR=$yard_at"
  [ -z "$YARD_LATEST_CHECKPOINT" ] || YARD_LATEST_CHECKPOINT=$yard_at${YARD_LATEST_CHECKPOINT#"$2"}
}

# untar FOLDER MARKER: extracts the code's archive into FOLDER, and then creates the file MARKER there.
untar() { yard_why=$($yard_box tar -xzof /.yard/tools/code -C "$1" 2>&1 && $yard_box touch "$1/$2" 2>&1); }

# unpack FOLDER MARKER: makes sure that FOLDER holds the code, and that YARD_CODE_DIR leads to it.
unpack() {
  # A new folder is filled under a temporary name and then renamed, so that no other replica sees half of the code.
  if [ ! -e "$1" ]; then
    yard_new=${1%/*}/.yard-unpacking-$YARD_TASK_ID
    # Earlier attempts may have left their temporary folders behind.
    for yard_old in "$yard_new"-*; do
      case $yard_old in "$yard_new-$YARD_ATTEMPT"-*) ;; *) $yard_box rm -rf "$yard_old" ;; esac
    done
    yard_new=$yard_new-$YARD_ATTEMPT-$YARD_ROLE-$YARD_INDEX
    make "$yard_new"
    untar "$yard_new" "$2" && $yard_box mv -T "$yard_new" "$1" 2>/dev/null || $yard_box rm -rf "$yard_new"
  fi
  # A folder that exists without the marker, such as the mount /code, is filled in place.
  [ -e "$1/$2" ] || { [ -e "$1" ] && untar "$1" "$2"; } || fail "yard-folder: cannot unpack its code in $1: $yard_why"
  $yard_box rm -f /.yard/tools/code
  [ "$YARD_CODE_DIR" -ef "$1" ] || export "YARD_CODE_DIR=$1"
}

# show TARGET LINK: makes the symlink through which a TensorBoard finds a log folder.
show() { $yard_box ln -sT "$1" "$2" || fail "yard-folder: cannot make $2"; }

# write FILE TEXT: writes the task's script to a file.
write() { printf '%s' "$2" >"$1" || fail "yard-folder: cannot write $1"; }

# require_input FOLDER MESSAGE: fails with the message unless the folder of an input exists.
require_input() { [ -d "$1" ] || fail "yard-folder: $2"; }

# setup INTERPRETER FILE: runs the task's set-up script. INTERPRETER is split into words at its spaces.
# shellcheck disable=SC2086
setup() {
  (set -f; exec "$yard_box" env $1 "$2") && return
  yard_code=$?
  printf 'yard-setup' >/dev/termination-log
  exit $yard_code
}

# need PROGRAM MESSAGE: sets `yard_program` to the program's path, or fails with the message.
need() { yard_program=$($yard_box which -- "$1") || fail "yard-program: $2"; }

while [ "$1" != -- ]; do "$1" "$2" "$3"; shift 3; done
shift

need "$1" "$1 was not found, or is not executable"
# A command that starts with the busybox, such as `busybox env NAME=VALUE PROGRAM`, runs as it is. In any other command,
# the path that `need` found replaces the first word.
[ "$2" != "$yard_box" ] || { shift; exec "$@"; }
shift 2
exec "$yard_program" "$@"
