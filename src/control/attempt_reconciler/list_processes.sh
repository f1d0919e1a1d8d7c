# shellcheck shell=sh
# Lists the processes of the replica in whose environment this script runs, for the record of a stall. Each process gets
# a line `process ID, state LETTER, NAME, waiting in KERNEL_FUNCTION`. The stacks that py-spy can read follow.
#
# $1 is the replica's object name. The caller sets YARD_LISTING, which marks this script's own processes.
exec 2>/dev/null

# A local replica shares the machine with other processes. Its own are the descendants of its supervisor.
descendants_of() {
  cat /proc/[0-9]*/stat | awk -v root="$1" '
    { id = $1; sub(/.*\) /, ""); parent[id] = $2 }
    END {
      for (id in parent) {
        for (ancestor = parent[id]; ancestor in parent && ancestor != root;) ancestor = parent[ancestor]
        if (ancestor == root) print id
      }
    }' | sort -n
}

# In a pod, a process counts if it has the replica's variables, which the helper containers lack.
identity_of() { tr '\0' '\n' <"/proc/$1/environ" | grep -E '^YARD_(TASK_ID|ATTEMPT|ROLE|INDEX|LISTING)=' | sort; }
processes_with_own_identity() {
  identity=$(identity_of $$ | grep -v '^YARD_LISTING=')
  [ -n "$identity" ] || return
  for process in /proc/[0-9]*; do
    id=${process#/proc/}
    if [ "$id" != "$PPID" ] && [ "$(identity_of "$id")" = "$identity" ]; then echo "$id"; fi
  done
}

supervisor=$(grep -las "^keeper./.*/$1.\$" /proc/[0-9]*/cmdline | cut -d/ -f3)
if [ -n "$supervisor" ]; then ids=$(descendants_of "$supervisor"); else ids=$(processes_with_own_identity); fi

for id in $ids; do
  read -r status <"/proc/$id/stat" || continue
  read -r name <"/proc/$id/comm"
  state=${status##*) } kernel_function=$(cat "/proc/$id/wchan")
  [ "$kernel_function" != 0 ] || kernel_function=
  printf 'process %s, state %s, %s%s\n' "$id" "${state%% *}" "$name" "${kernel_function:+, waiting in $kernel_function}"
done

# The stacks come last, so that a slow py-spy cannot keep a process's state out of the listing.
command -v py-spy >/dev/null || exit 0
stacks_left=8
for id in $ids; do
  # py-spy's first line is left out, because it has the command line, which may hold a secret.
  stack=$(py-spy dump --nonblocking --pid "$id" | sed -n '/^Thread/,$s/^/  /p')
  [ -z "$stack" ] || { printf 'the stack of process %s:\n%s\n' "$id" "$stack" && stacks_left=$((stacks_left - 1)); }
  [ $stacks_left -gt 0 ] || break
done
