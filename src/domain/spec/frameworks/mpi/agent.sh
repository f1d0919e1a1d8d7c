# shellcheck shell=sh
# Stands in for `ssh`: sends a command to the listen.sh of another replica, and exits with the command's exit code.
# The arguments are the path of the busybox, the replica's host name, and the words of the command.
box=$1 name=${2%%.*}
shift 2

address=
IFS=,
for peer in $YARD_PEERS; do
  case $peer in "$name".*) address=$peer ;; esac
done
unset IFS
[ -n "$address" ] || { echo "yard: the job has no replica $name" >&2; exit 255; }

# The other replica may still be pulling its image, or running its `setup`.
while :; do
  reply=$(printf '%s\n' "$YARD_PEER_TOKEN" "$*" | "$box" nc "${address%:*}" "${address##*:}" 2>/dev/null)
  case $reply in
    '') "$box" sleep 0.2 ;;
    'accepted '[0-9]*) exit "${reply#accepted }" ;;
    *) echo "yard: $name did not run Open MPI's daemon to its end" >&2; exit 255 ;;
  esac
done
