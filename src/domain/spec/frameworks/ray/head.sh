# shellcheck shell=sh disable=SC2086
# Starts the head of a Ray cluster, waits until all workers have joined, and runs the program.
# `LaunchScript` describes the arguments.
shift 2

# `ray start` prints a page of advice on connecting, which is shown only if the start fails.
yard_output=$(unset RAY_ADDRESS; ray start --head --port="$YARD_PORT" $YARD_RAY_FLAGS 2>&1) || {
  printf '%s\n' "$yard_output" >&2
  exit 1
}

python3 -c 'import os, time, ray
ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["YARD_REPLICAS"]): time.sleep(0.2)' || exit
exec "$@"
