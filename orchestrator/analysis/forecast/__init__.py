"""What a run's kernels are worth to whole models, and which calls `apply` gives them."""
