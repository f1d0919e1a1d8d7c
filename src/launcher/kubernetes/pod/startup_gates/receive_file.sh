# shellcheck shell=sh
# Stores its standard input as a file in the init container that waits for the file. The file appears whole or not at
# all.
#
# Its arguments are the file's path and size. The size is checked because a connection that breaks looks like the end of
# the input.

cat >"$1.$$" && [ "$(stat -c %s "$1.$$")" = "$2" ] && exec mv "$1.$$" "$1"
rm -f "$1.$$"
exit 1
