"""The gradient of an embedding table: each sample's gradient, added in f32 to the row that its index names.

There are two ways to add:

- In a table of a few rows, every sample would wait for the same atomics. So each row looks for its own samples.
- Otherwise three kernels clear some f32 sums, add to them with atomics, and write the result. If there are more rows
  than samples, only the samples get sums: those that name one row share the *slot* of any one of them.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.fills import fill
from orchestrator.backends.triton.kernels.reduction import add_parts
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    MAX_NARROW,
    aligned,
    alignment,
    block_of,
    divisor,
    needs_wide_offsets,
    offsets,
    quotient,
    runs_in_block,
    walk_along,
)
from orchestrator.backends.triton.lib.assertions import assert_in_range, is_in_range
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    can_overlap,
    cdiv,
    implements,
    interpreter_block,
    let_next_start,
    load,
    multiprocessors,
    power_of_two,
    require,
    require_floats,
    wait_for_previous,
)
from orchestrator.backends.triton.lib.lookup import flat_walk, require_indices, runs_in_a_block

_SIZES = ["count", "rows", "padding", "width", "bags", "chunk", "elements", "runs", "across"]


@dataclass(frozen=True)
class SampleGradients:
    """Without bags, `grad` has a row for each index, in the same order."""

    grad: Tensor
    indices: Tensor
    padding: int
    offset2bag: Tensor | None = None
    bag_size: Tensor | None = None  # To divide by, for a mean.
    weights: Tensor | None = None

    def needs_wide_offsets(self, out: Tensor) -> bool:
        tensors = out, self.grad, self.indices, self.offset2bag, self.bag_size, self.weights
        return needs_wide_offsets(*tensors) or self.indices.numel() * out.shape[1] > MAX_NARROW

    def naming(self, rows: int, wide: bool) -> tuple[Any, ...]:
        """The last arguments of `_named_rows`."""
        return self.indices, self.indices.numel(), rows, self.padding, flat_walk(self.indices, wide)

    def source(self, wide: bool, align: int) -> tuple[Any, ...]:
        """The last arguments of `_gradients`."""
        grad, last = self.grad, self.grad.dim() - 1
        walks = walk_along(grad, range(last), wide, align), walk_along(grad, [last], wide, align)
        vectors = self.offset2bag, self.bag_size, self.weights
        bags = None if self.offset2bag is None else len(grad)
        # Triton 3.6 loses the constants of nested tuples in a loop, unless the outer tuple also ends with one.
        mean = tl.constexpr(self.bag_size is not None)
        return grad, *walks, bags, *vectors, *(flat_walk(one, wide) for one in vectors), mean


@triton.jit
def _named_rows(
    sample: tl.tensor, indices: tl.tensor, count: tl.tensor, rows: tl.tensor, padding: tl.tensor, walk: tl.tuple
) -> tl.tuple:
    """Each sample's row, or -1 if it has none to add to. Then whether its index is valid."""
    exists = (sample >= 0) & (sample < count)
    row = tl.load(indices + offsets(sample, walk), exists, -1)
    wanted, in_range = exists & (row != padding), is_in_range(row, rows)
    return tl.where(wanted & in_range, row, -1).to(sample.dtype), in_range | ~wanted


@triton.jit
def _gradients(
    sample: tl.tensor, wanted: tl.tensor, column: tl.tensor, in_width: tl.tensor, grad: tl.tensor, row_walk: tl.tuple,
    column_walk: tl.tuple, bags: tl.tensor, offset2bag: tl.tensor, bag_size: tl.tensor, weights: tl.tensor,
    bag_walk: tl.tuple, size_walk: tl.tuple, weight_walk: tl.tuple, MEAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """[samples, columns], with 0 for the samples that are not wanted. Then whether each sample's bag is valid."""
    line, valid = sample, tl.full(sample.shape, True, tl.int1)
    if offset2bag is not None:
        bag = tl.load(offset2bag + offsets(sample, bag_walk), wanted, -1)
        in_range = is_in_range(bag, bags)
        line, wanted, valid = bag.to(sample.dtype), in_range, in_range | ~wanted
    values = load(grad + offsets(line, row_walk)[:, None] + offsets(column, column_walk), wanted[:, None] & in_width)
    if weights is not None:
        values *= load(weights + offsets(sample, weight_walk), wanted)[:, None]
    if MEAN:
        values *= (1.0 / tl.load(bag_size + offsets(line, size_walk), wanted, 1).to(tl.float32))[:, None]
    return values, valid


@triton.jit(do_not_specialize=_SIZES)
def _collect_rows(
    parts: tl.tensor, indices: tl.tensor, count: tl.tensor, rows: tl.tensor, padding: tl.tensor, walk: tl.tuple,
    source: tl.tuple, width: tl.tensor, chunk: tl.tensor, SAMPLES: tl.constexpr, COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr, WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (blocks of columns, rows + 1, chunks of samples), and `parts` is [chunks, rows, width].

    The programs of the extra row only check the indices.
    """
    let_next_start(OVERLAP)
    column, width = block_of(tl.program_id(0), COLUMNS, WIDE), aligned(width, ALIGN)
    row, part = tl.program_id(1), tl.program_id(2).to(column.dtype)
    start = part * chunk
    end = start + tl.minimum(chunk, count - start)
    if row == rows:
        while (start < end) & (tl.program_id(0) == 0):
            checked = start + tl.arange(0, 512)
            checked_row, valid_row = _named_rows(checked, indices, end, rows, padding, walk)
            _, valid_bag = _gradients(checked, checked_row >= 0, tl.zeros([1, 1], column.dtype), False, *source)
            assert_in_range(valid_row & valid_bag)
            start += 512
    else:
        total = tl.zeros([SAMPLES, COLUMNS], tl.float32)
        while start < end:
            sample = start + tl.arange(0, SAMPLES)
            own = _named_rows(sample, indices, count, rows, padding, walk)[0] == row
            total += _gradients(sample, own, column[None, :], (column < width)[None, :], *source)[0]
            start += SAMPLES
        tl.store(parts + (part * rows + row) * width + column, tl.sum(total, 0), column < width)


@triton.jit(do_not_specialize=_SIZES)
def _clear_and_claim(
    sums: tl.tensor, slots: tl.tensor, indices: tl.tensor, count: tl.tensor, rows: tl.tensor, padding: tl.tensor,
    walk: tl.tuple, elements: tl.tensor, BLOCK: tl.constexpr, SAMPLES: tl.constexpr, ALIGN: tl.constexpr,
    WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each sample offers its own number as its row's slot, and whichever is written last stays."""
    let_next_start(OVERLAP)
    position = block_of(tl.program_id(0), BLOCK, WIDE)
    tl.store(sums + position, 0.0, position < aligned(elements, ALIGN))
    if slots is not None:
        sample = block_of(tl.program_id(0), SAMPLES, WIDE)
        row, _ = _named_rows(sample, indices, count, rows, padding, walk)
        tl.store(slots + row, sample, row >= 0)


@triton.jit
def _lines_and_columns(
    across: tl.tensor, by_across: tl.tensor, RUNS: tl.constexpr, RUN: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """Where a program's runs are, in a matrix with `across` runs in each line: [RUNS] and [RUNS, RUN]."""
    run = runs_in_block(tl.program_id(0), RUNS, WIDE)
    line = quotient(run, by_across, WIDE)
    return line, (run - line * across)[:, None] * RUN + tl.arange(0, RUN)[None, :]


@triton.jit(do_not_specialize=_SIZES)
def _add_samples(
    sums: tl.tensor, slots: tl.tensor, repeats: tl.tensor, indices: tl.tensor, count: tl.tensor, rows: tl.tensor,
    padding: tl.tensor, walk: tl.tuple, source: tl.tuple, across: tl.tensor, by_across: tl.tensor, RUNS: tl.constexpr,
    RUN: tl.constexpr, WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    sample, column = _lines_and_columns(across, by_across, RUNS, RUN, WIDE)
    row, valid_row = _named_rows(sample, indices, count, rows, padding, walk)
    values, valid_bag = _gradients(sample, row >= 0, column, True, *source)
    wait_for_previous(OVERLAP)
    slot = row if slots is None else tl.load(slots + row, row >= 0, 0).to(row.dtype)
    tl.atomic_add(sums + (slot * across)[:, None] * RUN + column, values, (row >= 0)[:, None], sem="relaxed")
    if repeats is not None:
        tl.atomic_add(repeats + slot, 1.0, (row >= 0) & (tl.min(column, 1) == 0), sem="relaxed")
    assert_in_range(valid_row & valid_bag)


@triton.jit(do_not_specialize=_SIZES)
def _write_rows(
    out: tl.tensor, sums: tl.tensor, slots: tl.tensor, repeats: tl.tensor, rows: tl.tensor, across: tl.tensor,
    by_across: tl.tensor, RUNS: tl.constexpr, RUN: tl.constexpr, WIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _lines_and_columns(across, by_across, RUNS, RUN, WIDE)
    slot, has_sum = row, row < rows
    wait_for_previous(OVERLAP)
    if slots is not None:
        slot = tl.load(slots + row, row < rows, -1).to(row.dtype)
        has_sum = slot >= 0
    total = load(sums + (slot * across)[:, None] * RUN + column, has_sum[:, None])
    if repeats is not None:
        total /= tl.maximum(load(repeats + slot, has_sum), 1.0)[:, None]
    tl.store(out + (row * across)[:, None] * RUN + column, total, (row < rows)[:, None])


def table_gradient(samples: SampleGradients, rows: int, by_frequency: bool) -> Tensor:
    require_floats(samples.grad, samples.weights)
    require_indices(samples.grad, samples.indices)
    out = samples.grad.new_empty((rows, samples.grad.shape[-1]))
    if not (out.numel() and samples.indices.numel() and samples.grad.numel()):  # With no bags, no index is in one.
        return fill(out, 0)
    if _has_few_rows(rows) and not by_frequency:
        _collect(out, samples)
    else:
        _add_atomically(out, samples, by_frequency)
    return out


def _has_few_rows(rows: int) -> bool:
    """Every row goes through all the indices."""
    return rows <= 8


def _collecting_tile(count: int, rows: int, width: int, device: torch.device) -> tuple[int, int, int]:
    """Samples and columns in a tile, and samples in a chunk."""
    if INTERPRETED:
        return 64, min(power_of_two(width), 256), 128
    if count <= 1024:
        return 256, 16, 1024
    columns = min(power_of_two(width), 64)
    samples = 4096 // max(columns, 8)
    chunks = cdiv(8 * multiprocessors(device), rows * cdiv(width, columns))
    return samples, columns, cdiv(count, samples * min(chunks, 128)) * samples


def _collect(out: Tensor, samples: SampleGradients) -> None:
    (rows, width), count, wide = out.shape, samples.indices.numel(), samples.needs_wide_offsets(out)
    tile_samples, columns, chunk = _collecting_tile(count, rows, width, out.device)
    chunks, align = cdiv(count, chunk), alignment(width)
    parts = out if chunks == 1 else out.new_empty((chunks, out.numel()), dtype=torch.float32)
    constants = tile_samples, columns, align, wide, chunks > 1 and can_overlap(out.device)
    enqueue(_collect_rows, (cdiv(width, columns), rows + 1, chunks))(
        parts, *samples.naming(rows, wide), samples.source(wide, align), width, chunk, *constants
    )
    if chunks > 1:
        add_parts(parts, out)


def _add_atomically(out: Tensor, samples: SampleGradients, by_frequency: bool) -> None:
    (rows, width), count = out.shape, samples.indices.numel()
    wide, overlap = samples.needs_wide_offsets(out) or by_frequency, can_overlap(out.device)
    naming, direct = samples.naming(rows, wide), out.dtype is torch.float32 and not by_frequency
    slots = None
    if rows > 2 * count and not direct:
        slots = fill(out.new_empty(rows, dtype=torch.int64 if wide else torch.int32), -1)
    lines = rows if slots is None else count
    # The count of each line's samples follows the sums, so that one pass clears both.
    sums = out if direct else out.new_empty(lines * (width + by_frequency), dtype=torch.float32)
    repeats = sums[lines * width :] if by_frequency else None

    block, claims = interpreter_block(sums.numel()) if INTERPRETED else 2048, 128
    programs = max(cdiv(sums.numel(), block), 0 if slots is None else cdiv(count, claims))
    enqueue(_clear_and_claim, (programs,))(
        sums, slots, *naming, sums.numel(), block, claims, alignment(sums.numel()), wide, overlap
    )

    def in_runs(height: int, run: int) -> tuple[tuple[int], tuple[Any, ...]]:
        across = width // run
        block = runs_in_a_block(height * across, run)
        return (cdiv(height * across, block),), (across, divisor(across, wide), block, run, wide, overlap)

    run = math.gcd(width, 4)  # One atomic adds up to four f32.
    grid, layout = in_runs(count, run)
    enqueue(_add_samples, grid)(sums, slots, repeats, *naming, samples.source(wide, run), *layout, launch_pdl=overlap)
    if not direct:
        grid, layout = in_runs(rows, math.gcd(width, 16 // out.itemsize))
        enqueue(_write_rows, grid)(out, sums, slots, repeats, rows, *layout, launch_pdl=overlap)


@implements("embedding_dense_backward")
def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    require(grad_output.dim() and math.prod(grad_output.shape[:-1]) == indices.numel(), "a gradient of this shape")
    return table_gradient(SampleGradients(grad_output, indices, padding_idx), num_weights, scale_grad_by_freq)
