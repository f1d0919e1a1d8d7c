name: tune
code: .
command: [python, train.py]
inputs: {data: prepare}
checkpoint_dir: checkpoints
max_parallel: 4
search:
  trials: 16
  seed: 1
  parameters:
    LR: {log_uniform: [1e-3, 2e-1]}
    HIDDEN: {choice: [4, 8, 16, 32, 64]}
  metric: val_loss
  early_stopping: {min_step: 50, reduction_factor: 3}
