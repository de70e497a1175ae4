"""Every bug of the fourth set. Without a GPU, set TRITON_INTERPRET=1 before importing this module."""

from benchmarks.reported_bugs.fourth import indexing, movement, norms, pointwise, products, reductions, resampling

_FAMILIES = (indexing, movement, norms, pointwise, products, reductions, resampling)

BUGS = [bug for family in _FAMILIES for bug in family.BUGS]
