"""A product of matrices whose rows and columns each run over three dimensions of a tensor, with any strides.

The windows of an image are such a matrix, with a row for each output pixel and a column for each tap and channel. So a
convolution needs no kernel of its own, and the matrix is never written out.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.reduction import sum_into
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    MAX_NARROW,
    Ints,
    Walk,
    alignment,
    block_of,
    collapse,
    offsets,
    packed,
    run_of,
    unpacked,
    walk,
    with_levels,
)
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    architecture,
    can_overlap,
    cdiv,
    flatten_tile,
    let_next_start,
    load,
    multiprocessors,
    wait_for_previous,
)
from orchestrator.backends.triton.lib.product_tiles import (
    MatmulTile,
    Product,
    Schedule,
    quickest,
    side_for,
    tunable,
)


@dataclass(frozen=True)
class Matrices:
    """A matrix for each group. The seven dimensions are the group, three of rows, and three of columns."""

    start: Tensor  # A view that begins at the first element.
    shape: Ints
    strides: Ints  # Any but the innermost of the rows and of the columns may be negative.

    @classmethod
    def of(cls, tensor: Tensor) -> "Matrices":
        return cls(tensor, tuple(tensor.shape), tensor.stride())

    def transposed(self) -> "Matrices":
        shape, strides = ((found[0], *found[4:], *found[1:4]) for found in (self.shape, self.strides))
        return Matrices(self.start, shape, strides)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[1:4])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[4:])

    @property
    def reach(self) -> int:
        return sum((size - 1) * abs(step) for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def by_columns(self) -> bool:
        """Whether the elements of a column lie closer together than those of a row."""
        down, across = (self._collapsed(axis)[1][0] or math.inf for axis in (0, 1))
        return down < across

    @property
    def vector(self) -> int:
        """How many elements one access can take."""
        along, other = (self._collapsed(axis) for axis in ((0, 1) if self.by_columns else (1, 0)))
        group_step = self.strides[0] if self.shape[0] > 1 else 0
        return alignment(along[0][0], *along[1][1:], *other[1], group_step) if along[1][0] == 1 else 1

    def axis(self, axis: int) -> tuple[Ints, Ints]:
        dims = slice(1 + 3 * axis, 4 + 3 * axis)
        return self.shape[dims], self.strides[dims]

    def _collapsed(self, axis: int) -> tuple[Ints, Ints]:
        shape, strides = self.axis(axis)
        sizes, (steps,) = collapse(shape, [strides])
        return sizes, steps


class _Header(NamedTuple):
    tensor: Any
    vector: Any
    flipped: Any  # Whether the inner axis is the rows.
    group_step: Any  # In vectors.
    outer_runs: Any  # Each axis's length, in its walk's runs.
    inner_runs: Any


class _Operand(NamedTuple):
    """`Matrices` for the kernel. The inner axis is the one whose elements lie closer together."""

    header: _Header
    outer: Walk
    inner: Walk


@triton.jit
def _place(matrix: tl.tuple, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDE: tl.constexpr) -> tl.tuple:
    """A tile's addresses and mask, as [outer, inner]."""
    outer, inner = (columns, rows) if matrix.header.flipped else (rows, columns)
    start = matrix.header.tensor + group * unpacked(matrix.header.group_step, WIDE) * matrix.header.vector
    at = offsets(outer, matrix.outer)[:, None] + offsets(inner, matrix.inner)[None, :]
    inside = (outer < unpacked(matrix.header.outer_runs, WIDE) * matrix.outer[1])[:, None]
    return start + at, inside & (inner < unpacked(matrix.header.inner_runs, WIDE) * matrix.inner[1])[None, :]


@triton.jit
def _read(matrix: tl.tuple, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    at, inside = _place(matrix, group, rows, columns, WIDE)
    if matrix.header.vector > 1:
        values = tl.load(at, inside, 0.0)
    else:
        values = tl.load(flatten_tile(at), flatten_tile(inside), 0.0).reshape(at.shape)
    return values.trans() if matrix.header.flipped else values


@triton.jit
def _write(
    matrix: tl.tuple, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, WIDE: tl.constexpr
) -> None:  # fmt: skip
    at, inside = _place(matrix, group, rows, columns, WIDE)
    values = (values.trans() if matrix.header.flipped else values).to(at.dtype.element_ty)
    if matrix.header.vector > 1:
        tl.store(at, values, inside)
    else:
        tl.store(flatten_tile(at), flatten_tile(values), flatten_tile(inside))


@triton.jit(
    do_not_specialize=["bias_step", "bias_group_step", "bias_spread", "width", "down", "across", "steps", "chunk"]
)
def _contract(
    out: tl.tuple, left: tl.tuple, right: tl.tuple, bias: tl.tensor, bias_group_step: tl.tensor, bias_step: tl.tensor,
    bias_spread: tl.tensor, width: tl.tensor, down: tl.tensor, across: tl.tensor, steps: tl.tensor, chunk: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, WIDE: tl.constexpr, UPCAST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each of a group's `down` by `across` tiles. Axis 1 of the grid splits the `steps` of the sum into
    runs of `chunk`, and each run writes groups of its own.
    """
    line = tl.program_id(0) // across
    rows, columns = block_of(line % down, ROWS, WIDE), block_of(tl.program_id(0) % across, COLUMNS, WIDE)
    group, first = (line // down).to(rows.dtype), tl.program_id(1) * chunk
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    wait_for_previous(OVERLAP)
    for step in range(tl.minimum(chunk, steps - first)):
        terms = block_of(first + step, TERMS, WIDE)
        a, b = _read(left, group, rows, terms, WIDE), _read(right, group, terms, columns, WIDE)
        if UPCAST:
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total, input_precision="ieee")
    let_next_start(OVERLAP)
    if bias is not None:
        bias += group * bias_group_step + columns // bias_spread * bias_step
        total += load(bias, (columns < width) & (first == 0))[None, :]
    groups = tl.num_programs(0) // (down * across)
    _write(out, tl.program_id(1) * groups + group, rows, columns, total, WIDE)


def _operand(matrices: Matrices, summed_axis: int | None, wide: bool) -> _Operand:
    vector, walks, runs = matrices.vector, [], []
    outer, inner = (1, 0) if matrices.by_columns else (0, 1)
    for axis in (outer, inner):
        shape, strides = matrices.axis(axis)
        found = walk(shape, strides, wide, vector)
        # Spare levels save builds. They cost too much in the loop, and where a thread has many addresses.
        is_hot = axis == summed_axis or (axis == outer and (summed_axis is None or vector == 1))
        walks.append(found if is_hot else with_levels(found, 2))
        runs.append(packed(math.prod(shape) // run_of(found), wide))
    constants = tl.constexpr(vector), tl.constexpr(matrices.by_columns)
    return _Operand(_Header(matrices.start, *constants, packed(matrices.strides[0] // vector, wide), *runs), *walks)


def _kernel_for(name: str, out: Matrices, left: Matrices, right: Matrices) -> str:
    """A sum over pixels, narrow loads and narrow stores each favour other tiles."""
    if name == "weight_gradient":
        return "contraction over pixels"
    if min(left.vector, right.vector) < 8:
        return "unaligned contraction"
    return "contraction" if out.vector > 1 else "scattering contraction"


def _schedule(name: str, product: Product, itemsize: int, kernel: str) -> Schedule:
    if INTERPRETED:
        by_rule = Schedule(MatmulTile(256, 32, 128, 1, 4), 1 if product.k <= 256 else 2)
    elif itemsize == 4 or product.n <= 32 or product.k <= 32:
        units = multiprocessors(product.device)
        is_tall = itemsize == 2 and product.tiles(MatmulTile(128, 64, 0, 0, 0)) >= units
        tile = MatmulTile(128 if is_tall else 64, side_for(product.n, 64), 32, 3 if itemsize == 4 else 4, 4)
        by_rule = Schedule(tile, product.split_among(tile, 4 * units, 16))
    else:  # Before sm_90 the factors pass through registers, and the largest tiles then spill beside their addresses.
        most = math.inf if architecture(product.device) >= 90 else 64 * 32
        by_rule = quickest(product, kernel, allowed=lambda tile: tile.m * tile.n <= most * tile.warps)
    return tunable(name, by_rule, product, itemsize, kernel)


def contract(name: str, out: Tensor, left: Matrices, right: Matrices, bias: Tensor | None = None) -> None:
    """`out` has the seven dimensions too. `bias` is [group, the first dimension of the columns].

    A factor may be padded with zeros, beyond the rows or columns that its partner or `out` has. `name` is for `tune`.
    """
    target, terms = Matrices.of(out), min(left.columns, right.rows)
    groups = len(out)
    product = Product(groups, target.rows, target.columns, terms, out.device)
    tile, splits, _ = _schedule(name, product, out.itemsize, _kernel_for(name, target, left, right))
    if left.vector == 1 and out.itemsize == 2:  # It is then held in registers, which a pipeline would refill too early.
        tile = tile._replace(stages=1)
    steps = cdiv(terms, tile.k)
    chunk = cdiv(steps, splits)
    if splits > 1:
        parts = _parts(out, splits, target.by_columns)
        target = Matrices.of(parts.flatten(0, 1))
    wide = any(max(one.reach, one.rows, one.columns) > MAX_NARROW for one in (target, left, right))
    down, across, overlap = cdiv(target.rows, tile.m), cdiv(target.columns, tile.n), can_overlap(out.device)
    bias_layout = (None,) * 4 if bias is None else (*bias.stride(), out.shape[5] * out.shape[6], target.columns)
    enqueue(_contract, (groups * down * across, splits))(
        _operand(target, None, wide), _operand(left, 1, wide), _operand(right, 0, wide), bias, *bias_layout,
        down, across, steps, chunk, *tile[:3], wide, INTERPRETED, overlap,
        num_stages=tile.stages, num_warps=tile.warps, launch_pdl=overlap,
    )  # fmt: skip
    if splits > 1:
        sum_into(out, parts, {0}, 1.0)


def _parts(out: Tensor, splits: int, by_columns: bool) -> Tensor:
    """Room in f32 for `splits` copies of `out`, each with whole rows or whole columns together."""
    order = (0, 4, 5, 6, 1, 2, 3) if by_columns else range(7)
    parts = out.new_empty((splits, *(out.shape[dim] for dim in order)), dtype=torch.float32)
    return parts.permute(0, *(1 + dim for dim in order))
