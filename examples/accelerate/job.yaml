# Accelerate on two pods. torchrun starts one process for each GPU, or one in each pod if there are no GPUs.
name: line-with-accelerate
image: registry.example.com/pytorch-with-accelerate
code: .
command: [torchrun, train.py]
pytorch: {nodes: 2}
