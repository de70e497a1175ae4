"""Every bug of the second set. Without a GPU, set TRITON_INTERPRET=1 before importing this module."""

from benchmarks.reported_bugs.second import (
    attention,
    indexing,
    losses,
    movement,
    norms,
    pointwise,
    products,
    reductions,
    resampling,
)

BUGS = [
    bug
    for family in (pointwise, reductions, losses, norms, products, resampling, indexing, attention, movement)
    for bug in family.BUGS
]
