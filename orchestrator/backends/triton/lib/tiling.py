"""How a reduction walks tensors of any strides: tiles of kept positions by reduced positions, split among programs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.lib.addressing import (
    Walk,
    aligned,
    alignment,
    block_of,
    collapse,
    needs_wide_offsets,
    offsets,
    walk_along,
)
from orchestrator.backends.triton.lib.common import cdiv, load, multiprocessors, power_of_two

COUNTS = ["kept_count", "reduced_count", "chunk"]  # kernels' arguments that must not cause builds


@dataclass(frozen=True)
class Layout:
    kept: int
    reduced: int
    across: bool  # the kept positions are the ones that lie together
    vector: int  # the elements in one access to the first tensor, which divides whichever count lies together
    wide: bool
    walks: list[tuple[Walk, Walk]]  # kept and reduced, for each tensor
    multiprocessors: int


class ReductionTile(NamedTuple):
    kept: int
    reduced: int
    depth: int  # tiles that are loaded before the first is needed
    warps: int
    splits: int  # at most this many programs share a kept position
    registers: int | None = None  # a thread may use


@dataclass(frozen=True)
class ReductionLaunch:
    grid: tuple[int, int]  # tiles of kept positions, and splits
    counts: tuple[int, int, int]  # as in COUNTS
    constants: dict[str, Any]


def layout_of(tensors: Sequence[Tensor], dims: Collection[int]) -> Layout:
    """Positions are counted in the order in which they lie in the first tensor."""
    first, wide = tensors[0], needs_wide_offsets(*tensors)
    order = sorted(range(first.dim()), key=lambda dim: first.stride(dim) or math.inf, reverse=True)
    kept_dims, reduced_dims = [dim for dim in order if dim not in dims], [dim for dim in order if dim in dims]
    (kept_sizes, (kept_steps,)), (reduced_sizes, (reduced_steps,)) = (
        collapse([first.shape[dim] for dim in found], [[first.stride(dim) for dim in found]])
        for found in (kept_dims, reduced_dims)
    )
    across = kept_steps[0] == 1
    size, along, others = (
        (kept_sizes[0], kept_steps, reduced_steps) if across else (reduced_sizes[0], reduced_steps, kept_steps)
    )
    vector = alignment(size, *along[1:], *others) if along[0] == 1 else 1
    walks = [(walk_along(t, kept_dims, wide, vector), walk_along(t, reduced_dims, wide, vector)) for t in tensors]
    counts = math.prod(kept_sizes), math.prod(reduced_sizes)
    return Layout(*counts, across, vector, wide, walks, multiprocessors(first.device))


def interpreter_tile(layout: Layout) -> ReductionTile:
    """The interpreter's time goes by programs and tiles, and hardly by their size."""
    reduced = min(power_of_two(layout.reduced), 256 if layout.across else 16384)
    return ReductionTile(min(power_of_two(layout.kept), 16384 // reduced), reduced, 2, 1, layout.multiprocessors)


def launch(layout: Layout, tile: ReductionTile) -> ReductionLaunch:
    """With WHOLE, one round covers a kept position, so a kernel needs no loop and can hold all its terms."""
    rounds = max(cdiv(layout.reduced, tile.reduced * tile.depth), 1)
    chunk = cdiv(rounds, max(tile.splits, 1))
    constants: dict[str, Any] = {"KEPT": tile.kept, "REDUCED": tile.reduced, "DEPTH": tile.depth, "WHOLE": rounds == 1}
    constants |= {"ACROSS": layout.across, "ALIGN": layout.vector, "WIDE": layout.wide}
    constants |= {"num_warps": tile.warps, "maxnreg": tile.registers}
    grid = cdiv(layout.kept, tile.kept), cdiv(rounds, chunk)
    return ReductionLaunch(grid, (layout.kept, layout.reduced, chunk * tile.depth), constants)


@triton.jit
def own_part(
    kept_count: tl.tensor, reduced_count: tl.tensor, chunk: tl.tensor, KEPT: tl.constexpr, REDUCED: tl.constexpr,
    ACROSS: tl.constexpr, ALIGN: tl.constexpr, WIDE: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's kept positions, which of them exist, and the range of its blocks of terms."""
    kept = block_of(tl.program_id(0), KEPT, WIDE)
    first = tl.zeros([], kept.dtype) if WHOLE else tl.program_id(1).to(kept.dtype) * chunk
    last = tl.minimum(first + chunk, tl.cdiv(reduced_count.to(kept.dtype), REDUCED))
    return kept, kept < aligned(kept_count, ALIGN if ACROSS else 1), first, last


@triton.jit
def terms_of(
    block: tl.tensor, exists: tl.tensor, reduced_count: tl.tensor, REDUCED: tl.constexpr, ACROSS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's reduced positions, and the mask of its tile."""
    reduced = block_of(block, REDUCED, False)  # `block` is already as wide as it needs to be
    return reduced, exists[:, None] & (reduced < aligned(reduced_count, 1 if ACROSS else ALIGN))[None, :]


@triton.jit
def read(
    source: tl.tensor, walks: tl.tuple, block: tl.tensor, kept: tl.tensor, exists: tl.tensor, reduced_count: tl.tensor,
    REDUCED: tl.constexpr, DEPTH: tl.constexpr, ACROSS: tl.constexpr, ALIGN: tl.constexpr, LAST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A round: DEPTH tiles from `block` on."""
    tiles = ()
    for ahead in tl.static_range(DEPTH):
        reduced, inside = terms_of(block + ahead, exists, reduced_count, REDUCED, ACROSS, ALIGN)
        tiles += (load(tile_of(source, kept, reduced, walks), inside, LAST),)  # type: ignore[assignment]
    return tiles


@triton.jit
def tile_of(tensor: tl.tensor, kept: tl.tensor, reduced: tl.tensor, walks: tl.tuple) -> tl.tensor:
    """The addresses of a tile. Axis 0 is kept."""
    return (tensor + offsets(kept, walks[0]))[:, None] + offsets(reduced, walks[1])[None, :]
