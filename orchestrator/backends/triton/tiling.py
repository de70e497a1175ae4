"""How a reduction walks tensors of any strides: tiles of kept positions by reduced positions, split among programs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.common import (
    INTERPRETED,
    Ints,
    aligned,
    alignment,
    block_of,
    cdiv,
    collapse,
    needs_wide_offsets,
    offsets,
    power_of_two,
    programs_to_fill,
    warps_for,
)


@dataclass(frozen=True)
class Tiling:
    """Kernels take `shape`, then `strides` for each tensor, then the constants. Axis 0 of a tile is kept."""

    kept: int
    splits: int
    grid: Ints
    shape: tuple[Any, ...]  # kept, reduced, blocks for one program, kept sizes, reduced sizes
    strides: list[tuple[Ints, Ints]]  # kept and reduced
    constants: dict[str, Any]


def plan(tensors: Sequence[Tensor], dims: Collection[int], unsplit: int, max_splits: int = 128) -> Tiling:
    """The first tensor's layout decides. A tile's reduction is split only if it has more than `unsplit` elements."""
    first = tensors[0]
    kept_dims = [dim for dim in range(first.dim()) if dim not in dims]
    reduced_dims = sorted(dims, key=first.stride().__getitem__, reverse=True)
    (kept_sizes, kept_strides), (reduced_sizes, reduced_strides) = (
        collapse([first.shape[dim] for dim in found], [[tensor.stride(dim) for dim in found] for tensor in tensors])
        for found in (kept_dims, reduced_dims)
    )
    kept, reduced = math.prod(kept_sizes), math.prod(reduced_sizes)
    across = kept > 1 and kept_strides[0][0] == 1  # the kept positions are the ones that lie together
    size, along, others = (
        (kept_sizes[0], kept_strides, reduced_strides) if across else (reduced_sizes[0], reduced_strides, kept_strides)
    )
    outer = [step for found in along for step in found[1:]] + [step for found in others for step in found]
    align = alignment(size, *outer) if all(found[0] == 1 for found in along) else 1

    # Without wide accesses, each element costs an address, so a thread takes fewer.
    per_thread = 16 if align >= 4 else 8
    tile = 32768 if INTERPRETED else 256 * per_thread if reduced > 512 else 128 * per_thread
    if across and kept_sizes[0] >= 2**16:  # positions enough for each thread to sum its own, with no exchange
        tile_kept, tile_reduced, per_thread = 512, min(power_of_two(reduced), 4), 8 * min(power_of_two(reduced), 4)
    elif across:
        few_terms = tile // power_of_two(reduced) if reduced <= 16 else 0
        tile_kept = min(power_of_two(kept), max(64 if kept * reduced > 2**22 else 32, few_terms))
        tile_reduced = min(power_of_two(reduced), tile // tile_kept)
    else:
        tile_reduced = min(power_of_two(reduced), tile)
        tile_kept = 1 if tile_reduced > 512 else min(power_of_two(kept), tile // tile_reduced)
    tiles = cdiv(kept, tile_kept)
    splits = 1
    if reduced * tile_kept > unsplit:
        splits = max(1, min(cdiv(programs_to_fill(first.device) * 2, tiles), reduced // (2 * tile_reduced), max_splits))
    blocks = max(cdiv(reduced, tile_reduced), 1)
    chunk = cdiv(blocks, splits)
    splits = cdiv(blocks, chunk)
    constants = {"KEPT": tile_kept, "REDUCED": tile_reduced, "ACROSS": across, "ALIGN": align}
    constants |= {"WIDE": needs_wide_offsets(*tensors), "num_warps": warps_for(tile_kept * tile_reduced, per_thread)}
    shape = kept, reduced, chunk, kept_sizes, reduced_sizes
    return Tiling(
        kept, splits, (tiles, splits), shape, list(zip(kept_strides, reduced_strides, strict=True)), constants
    )


@triton.jit
def own_part(
    shape: tl.tuple, KEPT: tl.constexpr, REDUCED: tl.constexpr, ACROSS: tl.constexpr, ALIGN: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's kept positions, which of them exist, and the range of its blocks of terms."""
    kept = block_of(tl.program_id(0), KEPT, WIDE)
    first = tl.program_id(1) * shape[2]
    last = tl.minimum(first + shape[2], tl.cdiv(shape[1], REDUCED)).to(tl.int32)
    return kept, kept < aligned(shape[0], ALIGN if ACROSS else 1), first, last


@triton.jit
def terms_of(
    block: tl.tensor, exists: tl.tensor, shape: tl.tuple, REDUCED: tl.constexpr, ACROSS: tl.constexpr,
    ALIGN: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's reduced positions, and the mask of its tile."""
    reduced = block_of(block, REDUCED, WIDE)
    return reduced, exists[:, None] & (reduced < aligned(shape[1], 1 if ACROSS else ALIGN))[None, :]


@triton.jit
def tile_of(
    kept: tl.tensor, reduced: tl.tensor, shape: tl.tuple, strides: tl.tuple, ACROSS: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The offsets of a tile in one tensor."""
    if ACROSS:
        rows, columns = (
            offsets(kept, shape[3], strides[0], ALIGN),
            aligned(offsets(reduced, shape[4], strides[1], 1), ALIGN),
        )
    else:
        rows, columns = (
            aligned(offsets(kept, shape[3], strides[0], 1), ALIGN),
            offsets(reduced, shape[4], strides[1], ALIGN),
        )
    return rows[:, None] + columns[None, :]
