"""What the kernels share: addressing, tiling, type promotion and the table of operators."""
