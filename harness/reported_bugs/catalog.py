"""Every reported bug. Without a GPU, set TRITON_INTERPRET=1 before importing this module."""

from harness.reported_bugs import (
    attention,
    indexing,
    layout,
    losses,
    norm,
    pointwise,
    pooling,
    products,
    reduction,
    selection,
    softmax,
)

_FAMILIES = (attention, indexing, layout, losses, norm, pointwise, pooling, products, reduction, selection, softmax)
BUGS = [bug for family in _FAMILIES for bug in family.BUGS]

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
