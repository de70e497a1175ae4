"""The kernels, a file or a folder for each kind of operator."""
