# shellcheck shell=sh disable=SC2086
# Describes each entry of the folder $1, or the file $1. Exits with 44 if $1 does not exist.
# $2 is the path of the helper image's busybox, which only a pod has.
#
# Each entry is its mode in hex, its size, the time of its last change, and `./NAME/`. No name contains a slash.
box=$2 format='%f %s %Y %n/'
[ -x $box ] || box=
case $1 in /*) path=$1 ;; *) path=./$1 ;; esac
[ -e "$path" ] || exit 44
[ -d "$path" ] || { cd "${path%/*}/" && exec $box stat -L -c "$format" "./${path##*/}"; exit; }
cd "$path" && exec $box find . -mindepth 1 -maxdepth 1 -exec $box stat -c "$format" {} +
