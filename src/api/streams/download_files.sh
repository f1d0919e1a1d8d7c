# shellcheck shell=sh disable=SC2086
# Writes the file or folder $1 to standard output as a tar archive. Exits with 44 if $1 does not exist.
# $2 is the path of the helper image's busybox, which only a pod has.
# If $3 is a pattern, the archive has only what matches it in the folder $1. Exits with 44 if nothing does.
box=$2
[ -x $box ] || box=
case $1 in /*) path=$1 ;; *) path=./$1 ;; esac
[ -e "$path" ] || exit 44

if [ -n "$3" ]; then
  cd "$path" || exit
  # With an empty IFS, the shell expands the pattern and does not split it at spaces.
  IFS=
  set -- ./$3
  [ -e "$1" ] || [ -L "$1" ] || exit 44
  exec $box tar -cf - "$@"
fi
[ ! -d "$path" ] || { cd "$path" && exec $box tar -cf - .; exit; }
cd "${path%/*}/" && exec $box tar -chf - "./${path##*/}"
