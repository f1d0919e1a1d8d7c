# MultiWorkerMirroredStrategy on a chief and a worker. On Kubernetes, the checkpoints need a home storage.
name: mirrored
image: docker.io/tensorflow/tensorflow:2.19.0
code: .
command: [python, mirrored.py]
tensorflow: {workers: 1}
checkpoint_dir: checkpoints
