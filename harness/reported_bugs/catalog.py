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

# Sound kernels err as much as these, so a check that caught them would reject those too.
KNOWN_MISSES = {
    # By default PyTorch lets cuBLAS do the same.
    "A split product adds its partial sums in bfloat16",
    # Adding in order in f32 is what NumPy does.
    "A long running sum drifts in sequential float32",
    # It errs only on edges that f32 cannot hold, where sound formulas disagree too.
    "A histogram divides by a rounded bin width and misplaces edge values",
}
