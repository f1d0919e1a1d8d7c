# shellcheck shell=sh disable=SC2154
# The functions that make the symlinks /job and /work. They are put in front of entrypoint.sh and link_container.sh.
#
# In entrypoint.sh, `yard_box` is the path of the busybox. In the link container it is unset, because the helper image
# has the commands itself.

# replace PATH TARGET: makes PATH a symlink to TARGET. A folder at PATH is removed only if it is empty.
replace() { $yard_box rmdir "$1" || $yard_box rm -f "$1"; $yard_box ln -sT "$2" "$1"; }

# link ROOT JOB WORK: makes ROOT/job lead to JOB, and ROOT/work lead to WORK unless the home is mounted at /work.
link() { replace "$1/job" "$2"; [ "$3" = /work ] || replace "$1/work" "$3"; }
