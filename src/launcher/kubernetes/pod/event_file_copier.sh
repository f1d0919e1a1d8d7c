# shellcheck shell=sh disable=SC2016
# Copies the files that TensorBoard reads, and no other files, out of some log folders in a user's home folder.
#
# The first argument is `once`, or `always` to repeat the copy every few seconds. Three arguments follow for each
# folder: its path, the path of its copy, and the message to fail with if the folder is missing. The message is empty
# for a folder that may still appear.

# Prints a line for each file to copy: its inode, size, time and name. A name with a line break is skipped, since it
# would make two lines.
list() {
  find . -name '.?*' -prune -o -name '*
*' -prune -o -type f \( -name '*tfevents*' -o -path '*/plugins/profile/*' -o -name '*.pt.trace.json*' \
    -o -name projector_config.pbtxt -o -name tensors.tsv -o -name metadata.tsv -o -name sprite.png \) \
    -exec stat -c '%i %s %Y %n' {} +
}

# An awk program that compares two outputs of `list`, and prints a line for each file that has `grown`, is `new` or is
# `gone`. Only event files count as grown, since only they are appended to. Any other file that changed is `new`.
CHANGES='
  { name = substr($0, index($0, " ./") + 1) }
  FILENAME == ARGV[1] { was[name] = $0; inode[name] = $1; size[name] = $2; next }
  was[name] != $0 { print (name ~ /tfevents[^\/]*$/ && inode[name] == $1 && size[name] < $2 + 0 ? "grown" : "new"), name }
  { delete was[name] }
  END { for (name in was) print "gone", name }'

# Brings the copy in the folder $1 up to date with the current folder.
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

# Copies every folder once.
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
