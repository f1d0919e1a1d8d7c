# shellcheck shell=sh
# Starts a session's command in the task's working folder, when the container runtime does not know that folder.
#
# $0 is the path of the busybox. The arguments are the folder and then the command.

cd "$1" || exit
yard_program=$($0 which -- "$2") || { echo "$2 was not found, or is not executable" >&2; exit 127; }
shift 2
exec "$yard_program" "$@"
