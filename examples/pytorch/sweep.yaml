# Six jobs, two at a time. `yard metrics SWEEP` ranks them.
name: line
image: docker.io/pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime
code: .
command: [python, train.py]
pytorch: {nodes: 1}
checkpoint_dir: checkpoints
env: {STEPS: 20}
matrix:
  LR: [0.1, 0.01]
  SEED: [1, 2, 3]
max_parallel: 2
