"""Which elements of a table some indices pick, and where those lie. Gathers and scatters share it.

The picked elements correspond one to one with those of a *dense* tensor: a gather's result, or a scatter's values. A
thread takes a *run*: up to 16 bytes that have the same indices, and lie side by side in both tensors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.lib.addressing import (
    Ints,
    Walk,
    collapse,
    needs_wide_offsets,
    offsets,
    runs_in_block,
    walk,
)
from orchestrator.backends.triton.lib.assertions import is_in_range
from orchestrator.backends.triton.lib.common import INTERPRETED, cdiv, interpreter_block, require

WARPS = 4


@dataclass(frozen=True)
class Lookup:
    shape: Ints  # The dense tensor's.
    along: tuple[int | None, ...]  # For each of its dimensions, the table's that moves with it, if any.
    indices: dict[int, Tensor]  # By the table's dimension that each one indexes. They are expanded to `shape`.
    wraps: bool = False  # Whether a negative index counts from the end.

    def table_strides(self, table: Tensor) -> Ints:
        return tuple(0 if dim is None else table.stride(dim) for dim in self.along)


def require_indices(table: Tensor, *indices: Tensor) -> None:
    for index in indices:
        require(index.dtype in (torch.int32, torch.int64), f"{index.dtype} tensors as indices")
        require(index.device == table.device, "tensors on several devices")


def at_least_vector(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() else tensor.unsqueeze(0)


def flat_walk(tensor: Tensor | None, wide: bool) -> Walk | None:
    return None if tensor is None else walk(tuple(tensor.shape), tensor.stride(), wide)


def _counted_from_start(dim: int, table: Tensor) -> int:
    require(-table.dim() <= dim < table.dim(), f"dimension {dim} of a tensor that has {table.dim()}")
    return dim % table.dim()


def of_elements(table: Tensor, dim: int, index: Tensor) -> Lookup:
    """An index for each element, as in `gather`."""
    require_indices(table, index)
    dim, index = _counted_from_start(dim, table), at_least_vector(index)
    along = tuple(None if at == dim else at for at in range(index.dim()))
    fits = index.dim() == table.dim() and all(at is None or index.shape[at] <= table.shape[at] for at in along)
    require(fits or not index.numel(), "an index that does not fit its tensor")
    return Lookup(tuple(index.shape), along, {dim: index})


def of_slices(table: Tensor, dim: int, index: Tensor) -> Lookup:
    """An index for each slice, as in `index_select`."""
    return _spliced(table, {_counted_from_start(dim, table): index}, wraps=False)


def of_subscript(table: Tensor, indices: Sequence[Tensor | None]) -> Lookup:
    """As in `table[indices]`, where None stands for a whole dimension."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(given and len(indices) <= table.dim(), "no indices, or more than there are dimensions")
    return _spliced(table, given, wraps=True)


def _spliced(table: Tensor, given: dict[int, Tensor], wraps: bool) -> Lookup:
    """The indices' own dimensions replace those that they index. If those are not adjacent, they come first."""
    require_indices(table, *given.values())
    indices = torch.broadcast_tensors(*given.values())
    kept = [dim for dim in range(table.dim()) if dim not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    before, after = kept[:first], kept[first:]
    shape = *(table.shape[dim] for dim in before), *indices[0].shape, *(table.shape[dim] for dim in after)
    lined_up = *[1] * len(before), *indices[0].shape, *[1] * len(after)
    spread = {dim: index.view(lined_up).expand(shape) for dim, index in zip(given, indices, strict=True)}
    return Lookup(shape, (*before, *[None] * indices[0].dim(), *after), spread, wraps)


@dataclass(frozen=True)
class Runs:
    """A lookup, divided into blocks of runs."""

    count: int
    blocks: int
    layout: tuple[Any, ...]  # The rest of `locate`'s arguments.


def runs_of(lookup: Lookup, table: Tensor, dense: Tensor) -> Runs:
    """They go in the dense tensor's order of memory, if it has one."""
    indices = tuple(lookup.indices.values())
    order = list(range(dense.dim()))
    if 0 not in dense.stride():
        order.sort(key=dense.stride, reverse=True)
    given = lookup.table_strides(table), dense.stride(), *(index.stride() for index in indices)
    sizes, strides = collapse([lookup.shape[dim] for dim in order], [[one[dim] for dim in order] for one in given])
    table_strides, dense_strides, *index_strides = strides
    steps = [table.stride(dim) for dim in lookup.indices]
    run = 1
    if table_strides[0] == dense_strides[0] == 1 and not any(one[0] for one in index_strides):
        most = 16 // max(table.itemsize, dense.itemsize)
        run = math.gcd(most, sizes[0], *steps, *table_strides[1:], *dense_strides[1:])
    wide, sizes = needs_wide_offsets(table, dense, *indices), (sizes[0] // run, *sizes[1:])

    def in_runs(found: Ints) -> Walk:
        return walk(sizes[::-1], (found[0], *(step // run for step in found[1:]))[::-1], wide)

    count = math.prod(sizes)
    block = runs_in_a_block(count, run)
    layout = (
        indices,
        tuple(walk(sizes[::-1], one[::-1], wide) for one in index_strides),
        tuple(table.shape[dim] for dim in lookup.indices),
        tuple(walk((2,), (step // run,), wide) for step in steps),
        in_runs(table_strides),
        in_runs(dense_strides),
        *map(tl.constexpr, (lookup.wraps, block, run, wide)),
    )
    return Runs(count, cdiv(count, block), layout)


def runs_in_a_block(count: int, run: int) -> int:
    """A run waits for its index and then for its data. Once the GPU is full, a thread needs several under way."""
    if INTERPRETED:
        return interpreter_block(count * run, 4096) // run
    return 32 * WARPS * (1 if count <= 2**17 else 2 if count <= 2**19 else 4)


@triton.jit
def locate(
    block: tl.tensor, count: tl.tensor, indices: tl.tuple, index_walks: tl.tuple, limits: tl.tuple, steps: tl.tuple,
    table_walk: tl.tuple, dense_walk: tl.tuple, WRAPS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's offsets in the table and in the dense tensor, each [RUNS, RUN]. Then which of its runs have their
    indices in range, and which exist at all, each [RUNS, 1]. A run that does not exist has the index 0.
    """
    run = runs_in_block(block, RUNS, WIDE)
    exists = run < count
    in_table, in_range = offsets(run, table_walk), tl.full([RUNS], True, tl.int1)
    for dim in tl.static_range(len(indices)):
        index = tl.load(indices[dim] + offsets(run, index_walks[dim]), exists, 0)
        if WRAPS:
            index = tl.where(index < 0, index + limits[dim], index)
        in_range &= is_in_range(index, limits[dim])
        in_table += offsets(index.to(run.dtype), steps[dim])
    place = tl.arange(0, RUN)[None, :]
    in_dense = offsets(run, dense_walk)[:, None] * RUN + place
    return in_table[:, None] * RUN + place, in_dense, in_range[:, None], exists[:, None]
