# PyTorch's own OpInfo samples, with their values.
name: opinfo
