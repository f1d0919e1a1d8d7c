# shellcheck shell=bash disable=SC2317,SC2030,SC2031
# The supervisor, which is the first process of the program's container and runs in busybox's shell. It sends the
# program's output to sidecar.sh, passes SIGTERM on, enforces the grace period, and exits with the program's exit code.
#
# $0 is the path of busybox. The arguments are the grace period in seconds, who gets SIGTERM (`program` or `all`), the
# seconds of `keep_on_failure`, the start of the notice that says so, and the command. Every variable's name starts with
# `yard_`, so that the script overwrites none of the program's environment variables.
yard_box=$0 yard_grace=$1 yard_target=$2 yard_keep=$3 yard_notice=$4
shift 4
yard_program='' yard_stopping='' yard_timer='' yard_echo=''

# Sets `yard_others` to the ids of the container's live processes, except the supervisor, its `cat` and its timer, and
# an image's entrypoint that has started the supervisor. The function fails if there are no such processes.
find_others() {
  yard_others=
  for yard_process in /proc/[0-9]*; do
    case ${yard_process#/proc/} in 1 | "$PPID" | "$$" | "$yard_echo" | "$yard_timer") continue ;; esac
    # Where the pod shares its process namespace, other containers' processes have another mount namespace.
    [ $$ = 1 ] || [ "$yard_process/ns/mnt" -ef /proc/$$/ns/mnt ] || continue
    read -r yard_status <"$yard_process/stat" || continue
    case ${yard_status##*) } in Z*) ;; *) yard_others="$yard_others ${yard_process#/proc/}" ;; esac
  done
  [ -n "$yard_others" ]
} 2>/dev/null

# Sends the signal $1 to the processes that `find_others` finds.
signal_others() {
  # shellcheck disable=SC2086
  find_others && kill "-$1" $yard_others
} 2>/dev/null

# Sends SIGTERM and starts the timer of the grace period. It does so only once, and not before the program has started.
stop() {
  yard_stopping=1
  [ -n "$yard_program" ] && [ -z "$yard_timer" ] || return
  printf yard-stopped >/dev/termination-log
  if [ "$yard_target" = program ]; then
    kill -TERM "$yard_program"
  elif [ $$ = 1 ]; then
    # A single call cannot miss a process that is forked meanwhile.
    kill -TERM -1
  else
    # The processes are frozen meanwhile. A script whose child died first would exit at that failed command, before its
    # own SIGTERM could make it save its work.
    signal_others STOP
    signal_others TERM
    signal_others CONT
  fi
  (
    read -r -t "$yard_grace" _ <>/.yard/tools/timer
    kill -USR1 $$
  ) 6>&- &
  yard_timer=$!
} 2>/dev/null

trap stop TERM INT QUIT
# All processes are frozen before any is killed. A script that outlived its child would report the child's death in the
# log, and go on to its next command.
trap 'signal_others STOP; signal_others KILL' USR1

# The sidecar sends the output back through this pipe, and `cat` prints it for `kubectl logs`.
(
  trap '' TERM
  exec "$yard_box" cat
) </.yard/tools/echo &
yard_echo=$!
exec 6>/.yard/tools/output

# The program starts in a process substitution, because `&` would make it ignore SIGINT and SIGQUIT for good.
# The substitution prints the program's process id, and later an empty line and its exit code.
exec 5< <(
  exec 2>/dev/null
  trap : TERM
  (
    read -r yard_program _ </proc/self/stat
    echo "$yard_program"
    # The program gets a session of its own, so that its `kill 0` spares the supervisor.
    exec "$yard_box" setsid "$@" >&6 2>&6 6>&-
  )
  printf '\n%s\n' $?
)
until [ -n "$yard_program" ]; do read -r yard_program <&5; done

# A background process, the waiter, reads the empty line that marks the program's exit. The supervisor itself blocks in
# `wait` and not in `read`, since only `wait` reaps the program's orphans.
(
  trap '' TERM
  read -r _ <&5
) 6>&- &
yard_waiter=$!
[ -z "$yard_stopping" ] || stop
while kill -0 $yard_waiter; do wait $yard_waiter; done 2>/dev/null
# The end of the grace period kills the waiter too, possibly before it has read the empty line.
read -r yard_code <&5
[ -n "$yard_code" ] || read -r yard_code <&5 || yard_code=137

if [ -z "$yard_stopping" ]; then
  trap '' TERM INT QUIT
  # The pod's status keeps this message for as long as the pod exists. An error message of the entrypoint is left alone.
  read -r yard_message </dev/termination-log
  case $yard_code:$yard_message in [1-9]*:yard-*) ;; *) printf yard-finished >/dev/termination-log ;; esac
  if [ "$yard_code" != 0 ] && [ "$yard_keep" != 0 ]; then
    # A background process ignores SIGTERM here, so the handler ends it with SIGKILL.
    "$yard_box" sleep "$yard_keep" 6>&- &
    yard_sleep=$!
    trap 'kill -KILL $yard_sleep' TERM INT QUIT
    printf '\n%s%s]\n' "$yard_notice" "$yard_code" >&6
    while kill -0 $yard_sleep; do wait $yard_sleep; done
  fi
elif [ "$yard_target" = all ]; then
  # A script's shell ends at once, but its children have the whole grace period to save their work.
  while find_others; do "$yard_box" usleep 100000; done
fi 2>/dev/null

# The output ends when no process has the pipe open. Processes that the program left behind get a moment to finish
# writing, and are then killed.
exec 6>&-
[ -z "$yard_timer" ] || kill -KILL "$yard_timer" 2>/dev/null
(
  read -r -t 0.2 _ <>/.yard/tools/timer
  kill -USR1 $$
  read -r -t 2 _ <>/.yard/tools/timer
  kill -KILL "$yard_echo"
) &
yard_timer=$!
while kill -0 "$yard_echo"; do wait "$yard_echo"; done 2>/dev/null
kill -KILL "$yard_timer" 2>/dev/null
exit "$yard_code"
