#!/bin/sh
# shellcheck shell=sh
# Runs a command that has no terminal, and then ends stdout and stderr with the trailer that trailer.rs looks for.
# Arguments: the trailer's random word, then the command.
yard_word=$1
shift
(exec "$@")
code=$?
# containerd ends a command's input as soon as its output is closed, as by `cat >file`, and reports no exit while it has
# input left to write. So this shell holds the output open, and drains the input.
exec 3<&0
cat <&3 >/dev/null 2>&1 &
# The trailers are written in a subshell, because busybox drops a blocked write when a child ends.
(
  printf '\365%s%03d' "$yard_word" "$code"
  printf '\365%s%03d' "$yard_word" "$code" >&2
)
command -v sleep >/dev/null && exec sleep 60
