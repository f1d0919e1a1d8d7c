# shellcheck shell=sh disable=SC2086
# Joins the Ray cluster of the job's head as a worker, and stays until the job ends or Ray's processes fail.
# `LaunchScript` describes the arguments.

# The head may still be pulling its image, or running its `setup`.
yard_connect='import socket, sys; socket.create_connection(sys.argv[1].rsplit(":", 1), 5)'
python3 -c '' || exit
until python3 -c "$yard_connect" "$RAY_ADDRESS" 2>/dev/null; do "$0" sleep 0.5; done
exec ray start --address="$RAY_ADDRESS" --block $YARD_RAY_FLAGS
