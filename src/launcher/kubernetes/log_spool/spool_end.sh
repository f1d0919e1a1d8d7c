# shellcheck shell=sh
# Runs in the sidecar container, and prints the offset at which the spool's content ends now, or 0 if it has none.
cd /.yard/spool || exit
end=0
for segment in [0-9]*; do
  [ -s "$segment" ] && end=$((segment + $(stat -c %s "$segment")))
done
echo "$end"
