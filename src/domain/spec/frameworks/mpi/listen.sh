# shellcheck shell=sh
# Runs in each replica of an MPI job but the first, until the job ends. It runs run_daemon.sh for each connection.
# `LaunchScript` describes the arguments.

# With the local launcher, the first replica starts all processes itself.
case $YARD_FIRST_PEER in 127.0.0.1:*) exec "$0" sleep 2147483647 ;; esac
exec "$0" nc -ll -p "$YARD_PORT" -e "$0" sh -c "$2" "$0"
