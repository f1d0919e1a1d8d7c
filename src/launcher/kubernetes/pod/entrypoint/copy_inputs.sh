# shellcheck shell=sh
# The init container `input-N`. It copies the folders of another user's jobs out of that user's home, which is at /work.
#
# The first argument is the folder to copy into. The other arguments are the folders, as paths relative to the home.
# A symlink inside a folder is copied as a symlink. A missing folder is left out, and the entrypoint reports it.
root=$1
shift

fail() { printf 'yard-folder: %s' "$1" >/dev/termination-log; exit 1; }

for folder; do
  [ -d "/work/$folder" ] || continue
  # A symlink in the path could lead to a part of the home that is not the job's.
  [ "$(realpath "/work/$folder")" = "/work/$folder" ] || fail "the input $folder lies behind a symlink"
  why=$(mkdir -p "$root/$folder" 2>&1 && cp -RP "/work/$folder/." "$root/$folder" 2>&1) ||
    fail "cannot copy an input: $why"
done
chmod -R a+rX "$root"/* "$root"/.[!.]* 2>/dev/null
exit 0
