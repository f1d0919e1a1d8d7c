# Two pods under torchrun. On Kubernetes, the checkpoints need a virtual cluster with a home storage.
name: line
image: docker.io/pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime
code: .
command: [torchrun, train.py]
pytorch: {nodes: 2}
checkpoint_dir: checkpoints
max_retries: 2
