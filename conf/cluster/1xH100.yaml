device: gpu
gpus: 1
gpu_type: H100
