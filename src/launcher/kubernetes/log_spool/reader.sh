# shellcheck shell=sh
# Runs in the sidecar container for as long as the server reads the spool. The spool is the pod's copy of its output, in
# files called segments, each named after the offset of its first byte. The argument is the offset to start from.
#
# It prints `data OFFSET LENGTH TIME` before each piece of output, and `end OFFSET` after the last piece.
# It reads two requests from its input: `stored OFFSET` removes the segments before the offset, and `release` ends the
# sidecar.
offset=$1
cd /.yard/spool || exit

# Prints the spool from `offset` on, as the spool grows, until its end.
send_output() {
  idle_rounds=0
  while :; do
    # The file `end.OFFSET` marks the end of the output. It is looked for before the segments are listed, since the
    # segments have stopped growing once that file exists.
    set -- end.*
    end_file=$1
    idle_rounds=$((idle_rounds + 1))
    # shellcheck disable=SC2046
    set -- $(stat -c '%n %s %Y' [0-9]* 2>/dev/null)
    while [ $# -gt 0 ]; do
      start=$1 stop=$(($1 + $2)) time=$3
      shift 3
      if [ $stop -le "$offset" ] || [ $stop -le "$start" ]; then continue; fi
      [ "$start" -le "$offset" ] || offset=$start
      echo "data $offset $((stop - offset)) $time"
      dd if="$start" bs=65536 iflag=skip_bytes,count_bytes skip=$((offset - start)) count=$((stop - offset)) \
        status=none || return
      offset=$stop idle_rounds=0
    done
    if [ -e "$end_file" ]; then
      echo "end ${end_file#end.}"
      return
    fi
    if [ $idle_rounds -lt 20 ]; then usleep 50000; else usleep 400000; fi
  done
}

# Removes the segments that lie wholly before the offset $1. Each segment ends where the next begins, and the newest
# segment stays because it may still grow.
remove_stored() {
  previous=
  for segment in [0-9]*; do
    [ "$segment" -le "$1" ] || break
    [ -z "$previous" ] || rm -f "$previous"
    previous=$segment
  done
}

{ send_output || kill $$; } &
trap '' PIPE
while read -r request argument; do
  case $request in
    stored) remove_stored "$argument" ;;
    release)
      echo released
      # An empty line in this FIFO ends the sidecar. `<>` opens it without blocking.
      echo 1<>release
      ;;
  esac
done
kill $! 2>/dev/null
