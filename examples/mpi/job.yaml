# Two pods with two processes each. The image needs Open MPI and mpi4py, and neither an SSH server nor root.
name: pi
image: registry.example.com/openmpi-with-mpi4py
code: .
command: [python3, pi.py]
mpi: {nodes: 2, processes_per_node: 2}
