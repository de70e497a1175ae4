"""Every reported bug, of every set. Without a GPU, set TRITON_INTERPRET=1 before importing this module."""

from benchmarks.reported_bugs import convolution, matmul, movement, norms, pointwise, reductions, resampling, softmax
from benchmarks.reported_bugs.fourth import catalog as fourth
from benchmarks.reported_bugs.second import catalog as second
from benchmarks.reported_bugs.third import catalog as third

_FIRST = (pointwise, reductions, softmax, norms, matmul, convolution, resampling, movement)
SETS = {
    "first": [bug for family in _FIRST for bug in family.BUGS],
    "second": second.BUGS,
    "third": third.BUGS,
    "fourth": fourth.BUGS,
}
BUGS = [bug for bugs in SETS.values() for bug in bugs]

# Sound kernels err as much as all but the last of these, so a check that caught them would reject those too.
KNOWN_MISSES = {
    # A tanh that is built from an exponential loses the same tail.
    "Mish adds one before the logarithm and loses its negative tail",
    # By default PyTorch lets cuBLAS do the same.
    "A split product adds its partial sums in bfloat16",
    # Adding in order in f32 is what NumPy does.
    "A long running sum drifts in sequential float32",
    # It errs only on edges that f32 cannot hold, where sound formulas disagree too.
    "A histogram divides by a rounded bin width and misplaces edge values",
    # Every planted NaN has the same sign.
    "A maximum drops NaN of one sign",
}
