# shellcheck shell=sh
# Connects standard input and output to a TCP port. Usage: BUSYBOX HOST PORT
[ -x "$1" ] && exec "$1" nc "$2" "$3"
command -v nc >/dev/null && exec nc "$2" "$3"
exec bash -c 'exec 3<>"/dev/tcp/$0/$1" && { cat <&0 >&3 & exec cat <&3; }' "$2" "$3"
