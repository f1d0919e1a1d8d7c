# shellcheck shell=sh
# The init container `await-code`. It waits until the pod has the task's uploaded code.
#
# Its arguments are two files, either of which ends the wait: the archive that the server delivers, and the marker in a
# folder where the code is already unpacked.

# Process 1 ignores SIGTERM unless it has a handler.
trap 'exit 1' TERM

until [ -e "$1" ] || [ -e "$2" ]; do sleep 0.05; done
