# DeepSpeed on two pods. torchrun starts one process for each GPU, or one in each pod if there are no GPUs.
name: line-with-deepspeed
image: registry.example.com/pytorch-with-deepspeed
code: .
command: [torchrun, train.py]
pytorch: {nodes: 2}
