# Lightning on two pods. torchrun starts one process for each GPU, or one in each pod if there are no GPUs.
name: line-with-lightning
image: registry.example.com/pytorch-with-lightning
code: .
command: [torchrun, train.py]
pytorch: {nodes: 2}
