# shellcheck shell=sh disable=SC2086
# Writes the file or folder $1 to standard output as a tar archive. Exits with 44 if $1 does not exist.
# $2 is the path of the helper image's busybox, which only a pod has.
box=$2
[ -x $box ] || box=
case $1 in /*) path=$1 ;; *) path=./$1 ;; esac
[ -e "$path" ] || exit 44
[ ! -d "$path" ] || { cd "$path" && exec $box tar -cf - .; exit; }
cd "${path%/*}/" && exec $box tar -chf - "./${path##*/}"
