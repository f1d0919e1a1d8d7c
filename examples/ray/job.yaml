# A Ray head and one worker. The program runs on the head, and the job ends with it.
name: line-on-ray
image: docker.io/rayproject/ray:2.54.0
code: .
command: [python, train.py]
ray: {workers: 1}
