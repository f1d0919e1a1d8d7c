# shellcheck shell=sh
# Answers one connection from agent.sh, which sends the attempt's token and a command on a line each. The answer is
# `accepted` and, once the command has ended, its exit code. $0 is the path of the busybox.
read -r yard_token && [ -n "$YARD_PEER_TOKEN" ] && [ "$yard_token" = "$YARD_PEER_TOKEN" ] || exit
IFS= read -r yard_command || exit
printf 'accepted '
"$0" sh -c "$yard_command" </dev/null >&2
echo $?
