# shellcheck shell=sh
# Lists a job's checkpoints, and changes nothing. Its arguments are the absolute path of the checkpoint folder, the name
# of TensorFlow's state file, and the subfolders to list.
#
# It prints the state file, and then the name of each file and non-empty folder, with a NUL after each. If the
# checkpoint folder is missing it prints nothing, and succeeds only if it can enter the nearest existing parent.
# Otherwise the folder might merely be hidden by a lack of permission.
top=$1
until [ -e "${top:-/}" ]; do top=${top%/*}; done
cd -- "${top:-/}" || exit
[ "$top" = "$1" ] || exit 0
[ ! -f "$2" ] || head -c 1048576 -- "$2" | tr -d '\000'
printf '\0'
shift 2
is_filled() {
  for inner in "$1"/* "$1"/.[!.]*; do [ ! -e "$inner" ] || return 0; done
  [ ! -r "$1" ]
}
for folder; do
  [ ! -d "./$folder" ] || [ -r "./$folder" ] || { echo "cannot read $PWD/$folder" >&2; exit 1; }
  for name in "${folder:+$folder/}"* "${folder:+$folder/}".[!.]*; do
    if [ -f "$name" ] || { [ -d "$name" ] && is_filled "$name"; }; then printf '%s\0' "$name"; fi
  done
done
