"""Every bug of the third set. Without a GPU, set TRITON_INTERPRET=1 before importing this module."""

from benchmarks.reported_bugs.third import (
    attention,
    indexing,
    losses,
    movement,
    norms,
    pointwise,
    products,
    reductions,
    resampling,
    selection,
)

_FAMILIES = (pointwise, reductions, selection, losses, norms, products, resampling, indexing, attention, movement)

BUGS = [bug for family in _FAMILIES for bug in family.BUGS]
