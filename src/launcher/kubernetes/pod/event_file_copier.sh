# shellcheck shell=sh disable=SC2016
# Keeps copies of what TensorBoard reads in some folders, and of nothing else there. Takes `once` or `always`, then for
# each folder its path, its copy, and what to say if it is missing: nothing, if it may yet come.

# A line for each file: inode, size, time and name. A name with a line break would be two.
list() {
  find . -name '.?*' -prune -o -name '*
*' -prune -o -type f \( -name '*tfevents*' -o -path '*/plugins/profile/*' -o -name '*.pt.trace.json*' \
    -o -name projector_config.pbtxt -o -name tensors.tsv -o -name metadata.tsv -o -name sprite.png \) \
    -exec stat -c '%i %s %Y %n' {} +
}

# From two lists to a line for each file that has `grown`, is `new` or is `gone`. Only event files are appended to.
CHANGES='
  { name = substr($0, index($0, " ./") + 1) }
  FILENAME == ARGV[1] { was[name] = $0; inode[name] = $1; size[name] = $2; next }
  was[name] != $0 { print (name ~ /tfevents[^\/]*$/ && inode[name] == $1 && size[name] < $2 + 0 ? "grown" : "new"), name }
  { delete was[name] }
  END { for (name in was) print "gone", name }'

copy() {
  list >"$1/.now"
  touch "$1/.before"
  awk "$CHANGES" "$1/.before" "$1/.now" | while IFS= read -r line; do
    name=${line#* }
    case $line in
      grown*) have=$(stat -c %s "$1/$name") && tail -c +$((have + 1)) "$name" >>"$1/$name" ;;
      new*) mkdir -p "$1/${name%/*}" && cat "$name" >"$1/.part" && mv "$1/.part" "$1/$name" ;;
      gone*) rm -f "$1/$name" ;;
    esac
  done
  mv "$1/.now" "$1/.before"
}

round() {
  while [ $# -gt 0 ]; do
    if cd "$1" 2>/dev/null; then
      copy "$2"
    elif [ "$mode" = once ] && [ -n "$3" ]; then
      printf 'yard-folder: %s' "$3" >/dev/termination-log
      exit 1
    fi
    shift 3
  done
}

mode=$1
shift
trap 'exit 0' TERM
umask 022
while round "$@"; [ "$mode" = always ]; do
  sleep 3 &
  wait $!
done
