# Tries 16 settings of train.py, and stops the poor ones early.
name: tune-spirals
code: .
command: [python3, train.py]
env: {PAUSE: 0.02}
resources: {gpus: 1}
max_parallel: 2
search:
  trials: 16
  seed: 3
  parameters:
    LR: {log_uniform: [0.002, 0.5]}
    WIDTH: {choice: [4, 8, 16, 32]}
  metric: val_loss
  early_stopping: {min_step: 20, reduction_factor: 2}
