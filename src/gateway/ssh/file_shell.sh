# shellcheck shell=sh disable=SC2086,SC2317
# Runs the file operations of an SFTP session in a replica. Usage: DELIMITER BUSYBOX
# It uses busybox ($box) if the replica has it, and otherwise the image's own programs.
# A request is five lines, with `\` and line feeds escaped: the delimiter ($mark), an operation, a path ($a), and two
# more arguments ($b and $c).
# A reply is the operation's output, the delimiter, `-`, the error text, the delimiter again, and 0 (success) or 1.
mark=$1 box=$2 format='%f %s %u %g %X %Y'
[ -x "$box" ] || box=
export LC_ALL=C

# Reads one line of a request into $line, and undoes its escapes.
take() {
  IFS= read -r line || exit 0
  case $line in *\\*) line=$(printf '%b.' "$line") && line=${line%.} ;; esac
}
refuse() { echo "$1" >&2 && return 1; }
# Prints the mode $1 with the umask applied.
masked() { echo $(($1 & ~$(umask))); }
set_mode() { $box chmod "$(printf %o "$1")" "$a"; }

do_stat() { $box stat -L -c "$format" "$a"; }
do_lstat() { $box stat -c "$format" "$a"; }
# No name contains a slash, so slashes separate each name from the attributes.
do_list() { $box find "$a/." -maxdepth 0 >/dev/null && cd -P "$a" && $box find . -mindepth 1 -maxdepth 1 -exec $box stat -c "$format %n/" {} +; }
do_realpath() { $box readlink -f "$a" || refuse 'No such file or directory'; }
do_readlink() { $box readlink "$a"; }
do_symlink() { $box ln -sT -- "$b" "$a"; }
# The umask sets the mode, because `mkdir -m` would clear a set-group-id bit inherited from the parent folder.
do_mkdir() { umask "$(printf %o $((0777 & ~$(masked "$b"))))" && $box mkdir "$a"; }
do_rmdir() { $box rmdir "$a"; }
do_remove() { $box rm "$a"; }
do_replace() { $box mv -fT "$a" "$b"; }
do_rename() { if [ -e "$b" ] || [ -L "$b" ]; then refuse 'File exists'; else do_replace; fi; }
do_chmod() { set_mode "$b"; }
do_chown() { $box chown "$b:$c" "$a"; }
do_truncate() { $box truncate -c -s "$b" "$a"; }
do_touch() { $box touch -c -d "@$b" "$a"; }

# $b has the open flags as letters (write, create, truncate, exclusive), and $c is the mode for a new file. If the file
# is new, this prints the mode to set when the file is closed. Until then, the owner can write to the file.
do_open() {
  $box dd if=/dev/null iflag=fullblock status=none || return
  if [ -d "$a" ]; then
    refuse 'Is a directory'
  elif [ -e "$a" ]; then
    case $b in *x*) refuse 'File exists' ;; *t*) true >"$a" ;; *w*) true >>"$a" ;; *) true <"$a" ;; esac
  else
    case $b in
      *c*) (umask 077 && true >"$a") && masked "$c" && { set_mode $(($(masked "$c") | 0600)) || true; } ;;
      *) true <"$a" ;;
    esac
  fi
}
do_read() { $box dd if="$a" skip="$b" bs="$c" count=1 iflag=skip_bytes,fullblock status=none; }
# Pipes the $c bytes that follow the request into a command. All the bytes are read, even if the command fails.
receive() { $box dd bs="$c" count=1 iflag=fullblock status=none <&4 | { "$@" || { $box cat >/dev/null; false; }; }; }
add() { $box cat >>"$a"; }
do_write() { receive $box dd of="$a" seek="$b" bs=64k oflag=seek_bytes conv=notrunc status=none; }
do_append() { receive add; }

exec 3>&1 4<&0
while take && [ "$line" = "$mark" ]; do
  take && operation=$line
  take && a=$line
  take && b=$line
  take && c=$line
  errors=$("do_$operation" 2>&1 >&3 </dev/null)
  printf '%s-%s%s%d' "$mark" "$errors" "$mark" $(($? != 0))
done
