# shellcheck shell=sh disable=SC2163
# Starts the shell of an SSH session. Usage: ROWS COLUMNS [NAME=VALUE]... -- [ARGUMENT]...
[ "$1" = 0 ] || stty rows "$1" cols "$2" 2>/dev/null
shift 2
while [ "$1" != -- ]; do export "$1"; shift; done
shift
SHELL=$(command -v "${SHELL:-bash}" || command -v sh || echo /bin/sh)
export SHELL
exec "$SHELL" "$@"
