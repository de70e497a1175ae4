device: gpu
gpus: 8
gpu_type: A100
