"""Every reported bug. Without a GPU, set TRITON_INTERPRET=1 before importing this module."""

from benchmarks.reported_bugs import convolution, matmul, movement, norms, pointwise, reductions, resampling, softmax

BUGS = [
    bug
    for family in (pointwise, reductions, softmax, norms, matmul, convolution, resampling, movement)
    for bug in family.BUGS
]
