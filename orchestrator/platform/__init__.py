"""The machine and the libraries beneath us: GPUs, cores, files, and PyTorch's private names."""
