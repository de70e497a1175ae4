"""Whole rows of one value, which real programs meet as padding, masks and missing data."""

import math
from collections.abc import Sequence

from torch import Tensor

from orchestrator.notation import index_at
from orchestrator.operators.call import flatten
from orchestrator.operators.draw import Draw, overlaps


def _rows(tensor: Tensor, dims: int | Sequence[int] | None) -> tuple[Tensor, Sequence[int]]:
    """A view with the given dimensions last, and the shape of those before them. None stands for all."""
    along = [dim for dim in flatten(dims) if dim is not None]
    if not (along and tensor.dim()):
        return tensor, ()
    rows = tensor.movedim(along, list(range(-len(along), 0)))
    return rows, rows.shape[: -len(along)]


def _can_fill(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0 and not overlaps(tensor)


def fill_last_rows(tensor: Tensor, dims: int | Sequence[int] | None, values: Sequence[float], spare: int = 1) -> None:
    """One row for each value, from the end, as far as `spare` rows stay as they are."""
    rows, shape = _rows(tensor, dims)
    count = math.prod(shape) if _can_fill(tensor) else 0
    for at, value in zip(range(count - 1, spare - 1, -1), values, strict=False):
        rows[index_at(at, shape)].fill_(value)


def empty_out(draw: Draw, value: float) -> None:
    """The last row of `self` has nothing but the value, and the first has one other element, at its end."""
    source, dims = draw["self"], draw.call.get("dim")
    if _can_fill(source):
        rows, shape = _rows(source, dims)
        draw.put(rows[index_at(0, shape)].fill_(value), {-1: 0.5})
        fill_last_rows(source, dims, [value], spare=0)
