#!/bin/sh
# Does a researcher's week of work in the current folder, with nothing but the wheel in ../../dist.
# The argument is the Python to install the wheel for. IMAGE names an image that has PyTorch and the same Python.
set -eux
week=$(dirname "$(realpath "$0")")
"$1" -m venv venv
venv/bin/pip install --quiet "$week"/../../dist/*.whl
PATH=$PWD/venv/bin:/usr/bin:/bin
cp -r "$week/project" project
cd project

yard run --name prepare --image "$IMAGE" --code . -- python prepare.py

# The trials of one size fail, so the search as a whole does too.
if yard run search.yaml --image "$IMAGE" --env BROKEN_HIDDEN=16; then exit 1; fi
failed=$(yard list --sweep tune --state failed -q | head -n 1)
yard get "$failed" | grep 'a bug in the program'
# shellcheck disable=SC2016
yard shell start --like "$failed" -- 'echo $HIDDEN; ls train.py $YARD_INPUT_DATA/points.pt' >shell.txt
[ "$(head -n 1 shell.txt)" = 16 ]
yard kill shell

yard rerun tune --failed --name repair --env BROKEN_HIDDEN=none
yard metrics --csv tune | tee trials.csv
grep -q STOPPED_EARLY trials.csv
# The table has the failed trials and their reruns, so that all 16 settings have a result.
[ "$(grep -c -e SUCCEEDED -e STOPPED_EARLY trials.csv)" = 16 ]

best=$(yard metrics tune | awk '$1 == 1 { print $2 }')
yard rerun "$best" --continue --name long --env STEPS=1400 --time 10s --set max_requeues=10
[ "$(yard get long | awk '$1 == "Requeues:" { print $2 }')" -ge 2 ]
# The curve has every tenth step from the trial's start to the continuation's end.
[ "$(yard metrics --csv long | tail -n +2 | cut -d , -f 4)" = "$(seq 10 10 1400)" ]

python "$week/search.py"
