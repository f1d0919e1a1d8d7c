# shellcheck shell=sh
# The init container `prepare`. It installs the busybox for the other containers, and makes the task's owner the owner
# of a newly created home folder.
#
# Its argument is the home's owner as UID:GID. If the argument is empty or missing, the home is left alone.

# `cp` is itself the busybox.
cp -L /proc/self/exe /.yard/tools/busybox && chmod 755 /.yard/tools/busybox || exit

# The kubelet creates a missing home as root. `chown 0` tests whether root may change owners on this storage. If root
# may not, the home stays root's, and the folder's mode decides what the task can do in it.
# shellcheck disable=SC2015
[ -n "$1" ] && [ "$(stat -c %u /.yard/home)" = 0 ] && chown 0 /.yard/home || exit 0

# With -depth the home itself changes last, so that the next pod finishes a change that was interrupted.
find /.yard/home -depth -user 0 -exec chown -h "$1" {} + || true
