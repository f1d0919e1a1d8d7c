# shellcheck shell=sh
# The init container `prepare`. It installs the busybox for the other containers, and gives a new home to its owner.
#
# Its argument is the home's owner as UID:GID. If the argument is empty or missing, the home is left alone.

# `cp` is itself the busybox.
cp -L /proc/self/exe /.yard/tools/busybox && chmod 755 /.yard/tools/busybox || exit

# The kubelet creates a missing home as root. `chown 0` tests whether root may change owners on this storage. Where it
# may not, the task has to make do with the folder's mode.
# shellcheck disable=SC2015
[ -n "$1" ] && [ "$(stat -c %u /.yard/home)" = 0 ] && chown 0 /.yard/home || exit 0

# With -depth the home itself changes last, so that the next pod finishes a change that was interrupted.
find /.yard/home -depth -user 0 -exec chown -h "$1" {} + || true
