"""What this machine has, and whether it is set up for a sweep. Nothing here imports PyTorch or Ray."""
