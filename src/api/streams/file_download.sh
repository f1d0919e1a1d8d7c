# shellcheck shell=sh disable=SC2086
# Writes the file or folder $1 to standard output as a tar archive. Exits with 44 if $1 does not exist.
box=/.yard/tools/busybox
[ -x $box ] || box=
case $1 in /*) path=$1 ;; *) path=./$1 ;; esac
[ -e "$path" ] || exit 44
[ ! -d "$path" ] || { cd "$path" && exec $box tar -cf - .; exit; }
cd "${path%/*}/" && exec $box tar -chf - "./${path##*/}"
