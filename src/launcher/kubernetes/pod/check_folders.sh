# shellcheck shell=sh
# The init container `check`. It makes sure that the task's input folders exist.
#
# Its arguments are pairs of a path and the message to fail with if the path is missing. If the message is empty, the
# script waits for the path instead.

# Process 1 ignores SIGTERM unless it has a handler.
trap 'exit 1' TERM

while [ $# -gt 0 ]; do
  while [ -z "$2" ] && [ ! -e "$1" ]; do sleep 0.2; done
  [ -e "$1" ] || { printf 'yard-folder: %s' "$2" >/dev/termination-log; exit 1; }
  shift 2
done
