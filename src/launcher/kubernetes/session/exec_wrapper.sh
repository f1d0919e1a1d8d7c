#!/bin/sh
# Takes the word of a `Trailer`, and a command that has no terminal.
yard_word=$1
shift
(exec "$@")
code=$?
# containerd ends a command's input as soon as its output is closed, as by `cat >file`, and reports no exit while it has
# input left to write. So this shell holds the one open, and drains the other.
exec 3<&0
cat <&3 >/dev/null 2>&1 &
# In a subshell, since busybox drops a write that waits when a child ends.
(
  printf '\365%s%03d' "$yard_word" "$code"
  printf '\365%s%03d' "$yard_word" "$code" >&2
)
command -v sleep >/dev/null && exec sleep 60
