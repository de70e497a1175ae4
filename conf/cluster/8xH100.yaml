device: gpu
gpus: 8
gpu_type: H100
