# One job over all GPUs, or over two CPU processes if there is none.
devices: all
