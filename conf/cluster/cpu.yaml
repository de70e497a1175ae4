# CPU workers, even where there is a GPU.
device: cpu
