# shellcheck shell=sh
# Lists the processes of the replica in whose environment this script runs, for the record of a stall. Each process gets
# a line `process ID, state LETTER, NAME, waiting in KERNEL_FUNCTION`, followed by its stack if py-spy can read one.
#
# A local replica shares the machine with other processes, so a process counts only if it has the replica's variables.
# The caller sets YARD_LISTING, which marks this script's own processes.
identity_of() { tr '\0' '\n' <"$1/environ" | grep -E '^YARD_(TASK_ID|ATTEMPT|ROLE|INDEX|LISTING)=' | sort; }
identity=$(identity_of /proc/$$ | grep -v '^YARD_LISTING=')
[ -n "$identity" ] || exit

stacks_left=8
for process in /proc/[0-9]*; do
  id=${process#/proc/}
  if [ "$id" = "$PPID" ] || [ "$(identity_of "$process")" != "$identity" ]; then continue; fi
  read -r status <"$process/stat" || continue
  read -r name <"$process/comm"
  state=${status##*) } kernel_function=$(cat "$process/wchan")
  [ "$kernel_function" != 0 ] || kernel_function=
  printf 'process %s, state %s, %s%s\n' "$id" "${state%% *}" "$name" "${kernel_function:+, waiting in $kernel_function}"

  if [ $stacks_left -gt 0 ] && command -v py-spy >/dev/null; then
    # py-spy's first line is left out, because it has the command line, which may hold a secret.
    stack=$(py-spy dump --nonblocking --pid "$id" | sed -n '/^Thread/,$s/^/  /p')
    [ -z "$stack" ] || { printf '%s\n' "$stack" && stacks_left=$((stacks_left - 1)); }
  fi
done 2>/dev/null
