name: hello
script: |
  echo "Hello from attempt $YARD_ATTEMPT of a Marshalyard job."
  for step in $(seq "$STEPS"); do echo "step $step of $STEPS"; done
env:
  STEPS: 3
max_run_time: 5m
