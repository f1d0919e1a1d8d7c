# Two JAX processes, one in each pod.
name: line-with-jax
image: registry.example.com/python-with-jax
code: .
command: [python, train.py]
jax: {processes: 2}
