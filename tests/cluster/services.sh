# shellcheck shell=bash
# For scripts at the root of the checkout that need the test cluster and PostgreSQL. What they start stops when they
# end.

command -v micromamba >/dev/null || { echo "$0: install micromamba first" >&2; exit 1; }

install_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

pg_dir=
stops_cluster=false

stop_services() {
  if [[ $pg_dir ]]; then
    as_postgres pg_ctl stop --mode immediate >/dev/null || true
    rm -rf "$pg_dir"
  fi
  if $stops_cluster; then tests/cluster/test-cluster down; fi
}
trap stop_services EXIT

# Sets KUBECONFIG. A cluster that was up already is someone's to go on using.
start_cluster() {
  local variables
  tests/cluster/test-cluster exec true 2>/dev/null || stops_cluster=true
  variables=$(tests/cluster/test-cluster up)
  eval "$variables"
}

# Starts the cluster for tests, where it may trade memory and durability for speed. Benchmarks use the usual settings.
start_cluster_for_tests() { GOGC=400 ETCD_UNSAFE_NO_FSYNC=true TEST_CLUSTER_RUNTIME=crun start_cluster; }

# Builds the images that the cluster suite needs, and loads them into the cluster unless it has them already.
load_test_images() {
  local image
  for image in rclone ml extras tensorflow mpi; do tests/cluster/test-cluster image $image; done
}

# run_together COMMAND...: runs the commands, each a single word, at the same time. It fails if any of them fails.
run_together() {
  local command pid pids=() status=0
  for command in "$@"; do
    "$command" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
  return "$status"
}

as_postgres() { (cd "$pg_dir" && "${pg_prefix[@]}" runuser -u postgres -- "$pg_bin/$1" --pgdata data "${@:2}"); }

# start_postgres PORT FSYNC [PREFIX...]: sets pg_url and pg_bin. FSYNC is on or off, and PREFIX is a command that runs
# another.
start_postgres() {
  install_packages postgresql
  pg_bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
  pg_prefix=("${@:3}")
  pg_dir=$(mktemp -d /var/tmp/yard-postgres.XXXXXX)
  chown postgres "$pg_dir"
  as_postgres initdb --auth trust --encoding UTF8 --locale C --no-sync >/dev/null
  as_postgres pg_ctl start --log log >/dev/null \
    --options "-p $1 -k $pg_dir -c listen_addresses=127.0.0.1 -c max_connections=300 -c fsync=$2"
  # shellcheck disable=SC2034
  pg_url=postgres://postgres@127.0.0.1:$1/postgres
}
