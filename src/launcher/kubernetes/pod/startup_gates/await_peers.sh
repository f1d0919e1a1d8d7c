# shellcheck shell=sh
# The init container `await-peers`. It waits until the DNS names of the attempt's replicas resolve.
#
# Its arguments are:
#   $1  the file that the server delivers once all replicas have addresses
#   $2  the file that the server delivers to end the wait without any more lookups
#   $3  the timeout in seconds
#   $4  the name of the attempt's headless Service
# and then pairs of a role and its number of replicas.

# Process 1 ignores SIGTERM unless it has a handler.
trap 'exit 1' TERM

release=$2 end=$(($(date +%s) + $3))
domain=$4.$(awk '$1 == "search" { print $2 }' /etc/resolv.conf)

# No name is looked up too early, because DNS servers remember for a while that a name does not exist.
until [ -e "$1" ] || [ -e "$release" ] || [ "$(date +%s)" -ge "$end" ]; do sleep 0.1; done
sleep 0.2
shift 4

# resolves TYPE NAME: succeeds if NAME has a DNS record of that type.
resolves() { nslookup -type="$1" "$2" 2>/dev/null | grep -q '^Name:'; }

while [ $# -gt 0 ]; do
  for index in $(seq 0 $(($2 - 1))); do
    until [ -e "$release" ] || resolves a "$1-$index.$domain" || resolves aaaa "$1-$index.$domain"; do
      [ "$(date +%s)" -lt "$end" ] || { printf 'yard-peer: %s' "$1-$index.$domain" >/dev/termination-log; exit 1; }
      sleep 0.2
    done
  done
  shift 2
done
