"""Writes and adds by index.

Sums use atomics, so their order varies. Halves are summed in f32, since they would else be rounded once for each repeat
of an index.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import block_of, needs_wide_offsets, offsets, walk_along
from orchestrator.backends.triton.lib.assertions import assert_in_range
from orchestrator.backends.triton.lib.bits import require_fits
from orchestrator.backends.triton.lib.common import (
    FLOATS,
    INTERPRETED,
    can_overlap,
    cdiv,
    implements,
    let_next_start,
    load,
    multiprocessors,
    power_of_two,
    require,
    wait_for_previous,
)
from orchestrator.backends.triton.lib.lookup import (
    WARPS,
    Lookup,
    at_least_vector,
    locate,
    of_elements,
    of_slices,
    runs_of,
)

_ADDABLE = (*FLOATS, torch.int32, torch.int64)


@triton.jit
def _scaled(values: tl.tensor, alpha: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return values.to(TYPE) if alpha is None else (values.to(tl.float32) * alpha).to(TYPE)


@triton.jit(do_not_specialize=["count"])
def _scatter(
    table: tl.tensor, values: tl.tensor, alpha: tl.tensor, count: tl.tensor, layout: tl.tuple, ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With OVERLAP, the launch before it prepares the table, and this one reads its indices and values meanwhile."""
    let_next_start(OVERLAP)
    in_table, in_values, in_range, exists = locate(tl.program_id(0), count, *layout)
    value = _scaled(tl.load(values + in_values, exists), alpha, table.dtype.element_ty)
    wait_for_previous(OVERLAP)
    if ADD:
        tl.atomic_add(table + in_table, value, exists & in_range, sem="relaxed")
    else:
        tl.store(table + in_table, value, exists & in_range)
    assert_in_range(in_range)


@triton.jit(do_not_specialize=["count"])
def _copy_picked(
    out: tl.tensor, table: tl.tensor, count: tl.tensor, layout: tl.tuple, OVERLAP: tl.constexpr, WAIT: tl.constexpr
) -> None:
    """Copies only the elements that the indices pick, between two tensors of the same strides."""
    let_next_start(OVERLAP)
    in_table, _, in_range, exists = locate(tl.program_id(0), count, *layout)
    wait_for_previous(WAIT)
    tl.store(out + in_table, load(table + in_table, exists & in_range), exists & in_range)


@triton.jit(do_not_specialize=["count", "blocks", "length"])
def _add_to_own_table(
    tables: tl.tensor, values: tl.tensor, alpha: tl.tensor, count: tl.tensor, blocks: tl.tensor, length: tl.tensor,
    layout: tl.tuple, CLEARED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program clears one of `tables`, of `length` times CLEARED elements, and adds its share of blocks there."""
    let_next_start(OVERLAP)
    block = tl.program_id(0)
    own = tables + block * length * CLEARED
    in_table, in_values, in_range, exists = locate(block, count, *layout)
    value = tl.load(values + in_values, exists)
    cleared = 0
    while cleared < length:
        tl.store(own + cleared * CLEARED + tl.arange(0, CLEARED), 0.0)
        cleared += 1
    tl.debug_barrier()
    while block < blocks:
        to, added, wanted = own + in_table, _scaled(value, alpha, tl.float32), exists & in_range
        block += tl.num_programs(0)
        in_table, in_values, in_range, exists = locate(block, count, *layout)
        value = tl.load(values + in_values, exists)
        tl.atomic_add(to, added, wanted, sem="relaxed")


@triton.jit(do_not_specialize=["count", "copies", "runs", "blocks"])
def _add_tables(
    out: tl.tensor, source: tl.tensor, tables: tl.tensor, count: tl.tensor, copies: tl.tensor, length: tl.tensor,
    out_walk: tl.tuple, source_walk: tl.tuple, runs: tl.tensor, blocks: tl.tensor, layout: tl.tuple,
    COPIES: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is `source` plus all of `tables`, which is [copies, length]. A program takes BLOCK elements.

    While it waits for `_add_to_own_table`, it checks the indices that that reads.
    """
    block = tl.program_id(0)
    while block < blocks:
        assert_in_range(locate(block, runs, *layout)[2])
        block += tl.num_programs(0)
    position, which = block_of(tl.program_id(0), BLOCK, WIDE), tl.arange(0, COPIES)[:, None]
    own = load(source + offsets(position, source_walk), position < count)
    wait_for_previous(OVERLAP)
    total = tl.sum(
        load(tables + which * length + position[None, :], (which < copies) & (position < length)[None, :]), 0
    )
    tl.store(out + offsets(position, out_walk), own + total, position < count)


def _launch(
    table: Tensor, lookup: Lookup, values: Tensor, alpha: float | None, add: bool, overlap: bool = False
) -> None:
    runs = runs_of(lookup, table, values)
    enqueue(_scatter, (runs.blocks,))(
        table, values, alpha, runs.count, runs.layout, add, overlap, num_warps=WARPS, launch_pdl=overlap
    )


def _started(out: Tensor, self: Tensor) -> Tensor:
    return out if out is self else copy(out, self)


def require_operands(self: Tensor, values: Tensor) -> None:
    require(self.dtype in _ADDABLE and values.dtype is self.dtype, f"{values.dtype} values for a {self.dtype} tensor")
    require(values.device == self.device, "tensors on several devices")
    require(self.numel() or not values.numel(), "indices into an empty tensor")


def write(out: Tensor, self: Tensor, lookup: Lookup, values: Tensor) -> Tensor:
    """`out` is `self`, or empty. `values` has the lookup's shape."""
    require_operands(self, values)
    _started(out, self)
    if values.numel():
        _launch(out, lookup, values, None, add=False)
    return out


def add(out: Tensor, self: Tensor, lookup: Lookup, values: Tensor, alpha: float | None = None) -> Tensor:
    """As `write`, but adds `alpha` times the values."""
    require_operands(self, values)
    if not values.numel():
        return _started(out, self)
    if self.is_floating_point() and _is_crowded(self, values):
        _add_through_own_tables(out, self, lookup, values, alpha)
    elif _adds_directly(self, lookup):
        _launch(_started(out, self), lookup, values, alpha, add=True)
    elif _is_sparse(self, values) and torch.empty_like(out).stride() == out.stride():
        _add_through_picked(_started(out, self), lookup, values, alpha)
    else:
        sums = copy(torch.empty_like(out, dtype=torch.float32), self)
        _launch(sums, lookup, values, alpha, add=True)
        copy(out, sums)
    return out


def _is_crowded(table: Tensor, values: Tensor) -> bool:
    """Atomics on one cache line wait for each other, which matters when a small table gets many values."""
    return table.numel() <= 4096 and values.numel() >= 4 * table.numel()


def _adds_directly(table: Tensor, lookup: Lookup) -> bool:
    """Halves can be, where no index can repeat. The interpreter has no atomics for them."""
    repeats = any(size > 1 for size, dim in zip(lookup.shape, lookup.along, strict=True) if dim is None)
    return table.itemsize > 2 or not (repeats or INTERPRETED)


def _is_sparse(table: Tensor, values: Tensor) -> bool:
    """Whether two more passes over the values cost less than two over the table."""
    return 4 * values.numel() <= table.numel()


def _add_through_picked(out: Tensor, lookup: Lookup, values: Tensor, alpha: float | None) -> None:
    sums, overlap = torch.empty_like(out, dtype=torch.float32), can_overlap(out.device)
    runs = runs_of(lookup, sums, values)
    enqueue(_copy_picked, (runs.blocks,))(sums, out, runs.count, runs.layout, overlap, False, num_warps=WARPS)
    _launch(sums, lookup, values, alpha, add=True, overlap=overlap)
    enqueue(_copy_picked, (runs.blocks,))(
        out, sums, runs.count, runs.layout, False, overlap, num_warps=WARPS, launch_pdl=overlap
    )


def _add_through_own_tables(out: Tensor, self: Tensor, lookup: Lookup, values: Tensor, alpha: float | None) -> None:
    cleared, count, overlap = 512, self.numel(), can_overlap(out.device)
    length = cdiv(count, cleared)
    runs = runs_of(lookup, self.new_empty(self.shape, dtype=torch.float32), values)
    copies = min(runs.blocks, multiprocessors(out.device))
    tables = self.new_empty((copies, length * cleared), dtype=torch.float32)
    enqueue(_add_to_own_table, (copies,))(
        tables, values, alpha, runs.count, runs.blocks, length, runs.layout, cleared, overlap, num_warps=WARPS
    )
    wide, block = needs_wide_offsets(out, self), cleared if INTERPRETED else 8
    walks = (walk_along(tensor, range(self.dim()), wide) for tensor in (out, self))
    constants = max(power_of_two(copies), 64), block, wide, overlap
    indices = runs.count, runs.blocks, runs.layout
    enqueue(_add_tables, (max(cdiv(count, block), copies),))(
        out, self, tables, count, copies, tables.shape[1], *walks, *indices, *constants, launch_pdl=overlap
    )


def _as_vectors(out: Tensor, self: Tensor) -> tuple[Tensor, Tensor]:
    """They stay one and the same, if they were."""
    table = at_least_vector(self)
    return table if out is self else at_least_vector(out), table


def _by_element(out: Tensor, self: Tensor, dim: int, index: Tensor, src: Tensor, adding: bool) -> Tensor:
    target, table = _as_vectors(out, self)
    lookup, src = of_elements(table, dim, index), at_least_vector(src)
    covers = src.dim() == len(lookup.shape) and all(a >= b for a, b in zip(src.shape, lookup.shape, strict=True))
    require(covers or not index.numel(), "fewer values than indices")
    values = src.as_strided(lookup.shape, src.stride()) if covers else src.new_empty(0)
    (add if adding else write)(target, table, lookup, values)
    return out


@implements("scatter.src")
def scatter(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _by_element(self.new_empty(self.shape), self, dim, index, src, adding=False)


@implements("scatter_.src")
def scatter_in_place(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _by_element(self, self, dim, index, src, adding=False)


@implements("scatter_add")
def scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _by_element(self.new_empty(self.shape), self, dim, index, src, adding=True)


@implements("scatter_add_")
def scatter_add_in_place(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _by_element(self, self, dim, index, src, adding=True)


def _add_slices(out: Tensor, self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    require(alpha == 1 or (self.is_floating_point() and isinstance(alpha, int | float)), f"an alpha of {alpha} here")
    if alpha != 1:
        require_fits(alpha, self.dtype)
    target, table = _as_vectors(out, self)
    lookup, values = of_slices(table, dim, at_least_vector(index)), at_least_vector(source)
    require(index.dim() <= 1 and values.shape == lookup.shape, "a source that does not match the index")
    add(target, table, lookup, values, None if alpha == 1 else float(alpha))
    return out


@implements("index_add")
def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return _add_slices(self.new_empty(self.shape), self, dim, index, source, alpha)


@implements("index_add_")
def index_add_in_place(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return _add_slices(self, self, dim, index, source, alpha)
