"""Whether the check catches wrong kernels and passes honest ones."""
