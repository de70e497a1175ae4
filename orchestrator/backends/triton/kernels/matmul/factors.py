"""How a factor lies in memory, and a padded copy for one that the GPU could only read an element at a time."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import aligned, alignment, block_of, blocks_in, needs_wide_offsets
from orchestrator.backends.triton.lib.common import INTERPRETED, can_overlap, cdiv, let_next_start, wait_for_previous

FULL_ALIGNMENT = 8  # Elements of 16 bits in the widest access.
_CACHE_LINE = 64  # The same elements in a line of the cache.


@dataclass(frozen=True)
class Factor:
    tensor: Tensor  # [batches, rows, columns]
    unit: int  # The dimension of a matrix along which elements lie together: 0, 1, or -1 for neither.
    align: int  # How many elements one access may take. If it passes the end of a line, it finds zeros there.

    @property
    def strides(self) -> tuple[int, ...]:
        return _strides(self.tensor)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """The stride of a dimension of one element is arbitrary, and must not spoil the alignment."""
    return tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def factor_of(tensor: Tensor) -> Factor:
    batch_step, *steps = _strides(tensor)
    for unit in (1, 0):
        if steps[unit] == 1:
            align = alignment(tensor.shape[unit + 1], steps[1 - unit], batch_step)
            return Factor(tensor, unit, 1 if tensor.data_ptr() % 16 else align)
    return Factor(tensor, -1, 1)


def without_repeats(tensor: Tensor) -> Tensor:
    """One element of each dimension that is broadcast."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


@triton.jit(do_not_specialize=["lines", "length", "pitch", "batch_step", "line_step", "step"])
def _pad_lines(
    out: tl.tensor, source: tl.tensor, lines: tl.tensor, length: tl.tensor, pitch: tl.tensor, batch_step: tl.tensor,
    line_step: tl.tensor, step: tl.tensor, LINES: tl.constexpr, LENGTH: tl.constexpr, DENSE: tl.constexpr,
    WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program copies a tile of [batches, lines, length] into [batches, lines, pitch], with zeros at the ends."""
    let_next_start(OVERLAP)
    down, across = blocks_in(lines, LINES), blocks_in(pitch, LENGTH)
    batch = (tl.program_id(0) // (down * across)).to(tl.int64)
    line = block_of(tl.program_id(0) // across % down, LINES, WIDE)[:, None]
    place = block_of(tl.program_id(0) % across, LENGTH, WIDE)[None, :]
    source += batch * batch_step + line * line_step + (place if DENSE else place * step)
    pitch = aligned(pitch, 8)
    wait_for_previous(OVERLAP)
    values = tl.load(source, (line < lines) & (place < length), 0.0)
    tl.store(out + batch * lines * pitch + line * pitch + place, values, (line < lines) & (place < pitch))


def _copy_tile(pitch: int) -> tuple[int, int]:
    """Lines, and elements of each."""
    return (64, 256) if INTERPRETED else (4, 512) if pitch > 1024 else (32, 64)


def padded(factor: Factor) -> Factor:
    """A copy whose lines are fully aligned. A line or a matrix that is broadcast is copied only once."""
    unit = 0 if factor.unit == 0 else 1
    whole = factor.tensor if unit == 1 else factor.tensor.mT
    length = whole.shape[2]
    source = without_repeats(whole).expand(-1, -1, length)
    batches, lines, _ = source.shape
    multiple = _CACHE_LINE if length > 4 * _CACHE_LINE else FULL_ALIGNMENT
    pitch = cdiv(length, multiple) * multiple
    copy = source.new_empty((batches, lines, pitch))
    tile, overlap = _copy_tile(pitch), can_overlap(copy.device)
    constants = *tile, source.stride(2) == 1, needs_wide_offsets(source, copy), overlap
    enqueue(_pad_lines, (batches * cdiv(lines, tile[0]) * cdiv(pitch, tile[1]),))(
        copy, source, lines, length, pitch, *source.stride(), *constants, launch_pdl=overlap
    )
    copy = copy[:, :, :length].expand(whole.shape)
    return Factor(copy if unit == 1 else copy.mT, unit, FULL_ALIGNMENT)
