"""How exact the times are, and how fast the built-in kernels run."""
