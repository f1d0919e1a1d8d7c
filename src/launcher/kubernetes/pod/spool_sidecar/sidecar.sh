# shellcheck shell=sh
# The sidecar container. It copies the program's output into the spool, and stays until the server has stored it all.
# The spool is a series of files, called segments, each named after the offset of its first byte. The arguments are the
# offset of the spool's first byte, and how many bytes the spool may hold.
first_offset=$1 limit=$2
tools=/.yard/tools
segment_size=4194304

cd /.yard/spool || exit
if [ ! -e $tools/busybox ]; then
  cp -L /proc/self/exe $tools/busybox && chmod 755 $tools/busybox || exit
fi
# The kubelet starts the program's container once the FIFO `release` exists. A line in that FIFO ends this script.
mkfifo -m 666 $tools/output $tools/echo $tools/timer && mkfifo release || exit

# Reads the program's output up to 128 times. The bytes go to the segment $1, and to supervisor.sh, which prints them
# for `kubectl logs`. The function fails if the disk had no room for some of the bytes. Descriptor 3 is the program's
# output, 4 the pipe to the supervisor, and 5 the pipe to `cat`.
copy_some() {
  dd bs=65536 count=128 <&3 | tee /proc/self/fd/5 5>&1 >&4 | { cat >>"$1" || { cat >/dev/null; false; }; }
}

# Copies the program's output to segments until the output ends, and then creates the file `end.OFFSET`.
fill_spool() {
  # Opening these two pipes blocks until the supervisor has opened their other ends.
  exec 4>$tools/echo 3<$tools/output
  true >started
  segment=$first_offset size=0
  while :; do
    copy_some "$segment"
    has_failed=$? size_before=$size
    size=$(stat -c %s "$segment") || size=0
    if [ $has_failed != 0 ]; then
      # The next segment skips one offset, and that jump tells the server that output is missing.
      segment=$((segment + size + 1)) size=0
    elif [ "$size" = "$size_before" ]; then
      break
    elif [ "$size" -ge $segment_size ]; then
      segment=$((segment + size)) size=0
      # Beyond the limit, the oldest segments are dropped even if the server has not read them.
      for oldest in [0-9]*; do
        [ "$oldest" -lt $((segment - limit - 3 * segment_size)) ] || break
        rm "$oldest"
      done
    fi
  done
  exec 3<&- 4>&-
  until true >"end.$((segment + size))"; do sleep 1; done
}

(
  trap '' TERM PIPE
  fill_spool
) 2>/dev/null &

# A pod that is deleted keeps its spool until the server has read it, unless the program never started.
trap '[ -e started ] || { kill -KILL $!; exit 0; }' TERM
exec 3<>release
until read -r _ <&3; do :; done
