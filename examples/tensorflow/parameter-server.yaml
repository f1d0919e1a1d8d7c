# A chief, a worker and a parameter server. The job ends with the chief, and the others are stopped.
name: parameter-server
image: docker.io/tensorflow/tensorflow:2.19.0
code: .
command: [python, parameter_server.py]
tensorflow: {workers: 1, ps: 1}
roles:
  ps:
    resources: {gpus: 0}    # whatever --gpus gives the others
