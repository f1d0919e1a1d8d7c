# shellcheck shell=sh disable=SC2086,SC2317
# Runs the command line that an scp client from before OpenSSH 9.0 has sent. Usage: BUSYBOX COMMAND_LINE
# If the image has no scp, this script speaks the scp protocol itself. It uses busybox ($box) if the replica has it, and
# otherwise the image's own programs.
box=$1 failed=0
command -v scp >/dev/null && exec /bin/sh -c "$2"
[ -x "$box" ] || box=

# `agree` tells the client that a step has succeeded, and `complain` sends it an error.
agree() { printf '\000'; }
complain() { printf '\001scp: %s\n' "$(echo "$1" | $box tr '\n' ' ')" && failed=1; }
# Reads the client's answer: a zero byte for success, or a line that says what is wrong.
agreed() {
  case $($box dd bs=1 count=1 status=none | $box tr '\000' 0) in
    0) ;;
    '') exit 1 ;;
    *) read -r _ && failed=1 && return 1 ;;
  esac
}
# Copies $1 bytes from standard input to standard output.
bytes() { [ "$1" = 0 ] || $box dd bs=1M count="$1" iflag=count_bytes,fullblock status=none; }
# Sets the mode of the received $path and, with -p, its modification time.
finish() {
  if [ -n "$preserve" ]; then
    $box chmod "$mode" "$path" && $box touch -c -d "@${time:-$($box date +%s)}" "$path"
  elif [ -n "$is_new" ] && [ -f "$path" ]; then
    $box chmod "$(printf %o $((mode & ~$(umask))))" "$path"
  fi
}

receive() {
  agree
  while IFS= read -r line; do
    case $line in
      E) agree && break ;;
      T*) line=${line#T} && time=${line%% *} && agree && continue ;;
      [CD][0-7][0-7][0-7][0-7]' '*) rest=${line#?} ;;
      *) failed=1 && continue ;;
    esac
    mode=0${rest%% *} rest=${rest#* }
    size=${rest%% *} path=$1 is_new=
    [ -d "$1" ] && path=$1/${rest#* }
    [ -e "$path" ] || is_new=yes
    if [ "${line%%[0-7]*}" = D ]; then
      why=$(umask "$(printf %o $((077 & ~mode | $(umask))))" && [ -d "$path" ] || $box mkdir "$path" 2>&1) || { complain "$why" && continue; }
      (receive "$path") || failed=1
      finish
    else
      why=$( (umask 077 && true >"$path") 2>&1) || { complain "$why" && continue; }
      agree
      why=$(bytes "$size" | { $box cat 2>&1 >"$path" || { $box cat >/dev/null; false; }; })
      stored=$?
      agreed
      if [ $stored = 0 ]; then finish; agree; else complain "$path: $why"; fi
    fi
  done
  return $failed
}

send() {
  facts=$($box stat -L -c '%a %s %Y' "$1" 2>&1) || { complain "$facts"; return; }
  [ -r "$1" ] || { complain "$1: Permission denied"; return; }
  [ -f "$1" ] || { [ -d "$1" ] && [ -n "$recursive" ]; } || { complain "$1: not a regular file"; return; }
  set -- "${1%/}" $facts
  case ${1##*/} in *'
'*) complain "$1: its name has a line break"; return ;; esac
  [ -z "$preserve" ] || { printf 'T%s 0 %s 0\n' "$4" "$4" && agreed; } || return
  if [ -d "$1" ]; then
    printf 'D%04d 0 %s\n' "$2" "${1##*/}" && agreed || return
    for inner in "$1"/* "$1"/.[!.]* "$1"/..?*; do
      [ ! -e "$inner" ] || send "$inner"
    done
    echo E && agreed
  else
    printf 'C%04d %s %s\n' "$2" "$3" "${1##*/}" && agreed || return
    # Exit if fewer bytes were sent than announced, because the client could not find the start of the next message.
    bytes "$3" <"$1" && [ "$($box stat -L -c %s "$1")" -ge "$3" ] || exit 1
    agree && agreed
  fi
}

# $way is f to send files to the client, and t to receive files.
scp() {
  while getopts dfprtv flag; do
    case $flag in f | t) way=$flag ;; p) preserve=yes ;; r) recursive=yes ;; d) needs_folder=yes ;; *) ;; esac
  done
  shift $((OPTIND - 1))
  [ -n "$way" ] || { echo 'scp: not found' >&2 && exit 127; }
  [ "$way" = t ] || agreed || exit 1
  for name; do
    case $name in /*) ;; *) name=./$name ;; esac
    if [ "$way" = f ]; then
      send "$name"
    elif [ $# != 1 ] || { [ -n "$needs_folder" ] && [ ! -d "$name" ]; }; then
      complain "$*: not a directory" && exit 1
    else
      receive "$name"
    fi
  done
  exit $failed
}

eval "$2"
