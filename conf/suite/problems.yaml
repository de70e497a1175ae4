# Fused operators defined by PyTorch code, which this suite runs. Without a path, the four that ship with the project.
name: problems
path: null
