# shellcheck shell=sh
# The container `link`. A main container that does not run as root cannot write to its own `/`, so this container makes
# /job and /work there through /proc, and exits.
#
# Its arguments are the targets of /job and /work. It runs as root, so it mounts no storage, and the only input that it
# accepts from the main container is a process id. The function `link` comes from link_functions.sh.

until [ -s /.yard/tools/pid ]; do sleep 0.05; done
read -r pid </.yard/tools/pid
case $pid in ''|*[!0-9]*) ;; *) link "/proc/$pid/root" "$1" "$2" 2>/dev/null ;; esac

# The entrypoint waits for this folder to appear. The entrypoint checks the symlinks itself.
mkdir /.yard/tools/linked
