"""The negative log-likelihood loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import (
    aligned,
    block_of,
    divisor,
    needs_wide_offsets,
    quotient,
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
    power_of_two,
    require,
    require_floats,
    wait_for_previous,
    warps_for,
)

_NONE, _MEAN = 0, 1  # Reductions, as aten numbers them.
_SIZES = ["count", "classes", "ignored", "target_step", "weight_step", "row_step", "class_step", "grad_step"]


@triton.jit
def _weights(weight: tl.tensor, step: tl.tensor, label: tl.tensor, counts: tl.tensor) -> tl.tensor:
    return counts.to(tl.float32) if weight is None else load(weight + label * step, counts)


@triton.jit(do_not_specialize=_SIZES)
def _losses(
    out: tl.tensor, total_weight: tl.tensor, scores: tl.tensor, target: tl.tensor, weight: tl.tensor, count: tl.tensor,
    classes: tl.tensor, ignored: tl.tensor, target_step: tl.tensor, weight_step: tl.tensor, row_step: tl.tensor,
    class_step: tl.tensor, SUM: tl.constexpr, MEAN: tl.constexpr, ZERO_IF_IGNORED: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK rows. With SUM it writes their totals, at its own place in `out` and `total_weight`.

    With OVERLAP, its twin along the grid's second axis only checks the targets.
    """
    let_next_start(OVERLAP)
    program = tl.program_id(0)
    row = block_of(program, BLOCK, True)
    label = tl.load(target + row * target_step, row < count, 0).to(tl.int64)
    wanted = (row < count) & (label != ignored)
    counts = wanted & is_in_range(label, classes)
    if OVERLAP and tl.program_id(1) == 1:
        assert_in_range(counts | ~wanted)
        return
    score = load(scores + row * row_step + label * class_step, counts)
    weights = _weights(weight, weight_step, label, counts)
    loss = tl.where(wanted, -score * weights, 0.0)
    if SUM:
        total, weight_sum = tl.sum(loss), tl.sum(weights)
        tl.store(total_weight + program, weight_sum)
        if ZERO_IF_IGNORED:
            weight_sum += 1 - tl.max(wanted.to(tl.int32))
        tl.store(out + program, total / weight_sum if MEAN else total)
    else:
        tl.store(out + row, loss, row < count)
        tl.store(total_weight, 0.0, program == 0)
    if not OVERLAP:
        assert_in_range(counts | ~wanted)


@triton.jit(do_not_specialize=["count"])
def _add_totals(
    out: tl.tensor, total_weight: tl.tensor, parts: tl.tensor, count: tl.tensor, MEAN: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up `parts`, which is [2, count]: the losses, then the weights."""
    loss, weight, start = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), 0
    wait_for_previous(OVERLAP)
    while start < count:
        part = start + tl.arange(0, BLOCK)
        loss += load(parts + part, part < count)
        weight += load(parts + count + part, part < count)
        start += BLOCK
    tl.store(total_weight, tl.sum(weight))
    tl.store(out, tl.sum(loss) / tl.sum(weight) if MEAN else tl.sum(loss))


def _as_batch(scores: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scores as [rows, classes], and targets as [rows]."""
    require_floats(scores, weight)
    require(target.dtype in (torch.int64, torch.uint8), f"{target.dtype} targets")
    require(all(one is None or one.device == scores.device for one in (target, weight)), "tensors on several devices")
    rows = scores.unsqueeze(0) if scores.dim() == 1 else scores
    require(rows.dim() == 2 and target.dim() <= 1 and target.numel() == len(rows), "targets that do not match")
    require(weight is None or weight.shape == rows.shape[1:], "weights that do not match the classes")
    return rows, target.view(len(rows))


def _steps(target: Tensor, weight: Tensor | None) -> tuple[int, int]:
    return target.stride(0), 0 if weight is None else weight.stride(0)


def _rows_in_a_block(count: int) -> int:
    """Each row is a miss in the cache, and one multiprocessor has only so many under way."""
    return max(power_of_two(count), 32) if count <= 512 else 128


@implements("nll_loss_forward")
def nll_loss_forward(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    scores, target = _as_batch(self, target, weight)
    count, summed, mean = len(scores), reduction != _NONE or self.dim() == 1, reduction == _MEAN
    out, total_weight = self.new_empty(() if summed else (count,)), self.new_empty(())
    block = _rows_in_a_block(count)
    programs, warps = max(cdiv(count, block), 1), warps_for(block, 1)
    given = scores, target, weight, *scores.shape, ignore_index, *_steps(target, weight), *scores.stride()
    if programs == 1 or not summed:
        lone = self.dim() == 1 and not self.is_cpu  # The mean of no targets is NaN, except there on CUDA.
        enqueue(_losses, (programs,))(out, total_weight, *given, summed, mean, lone, block, False, num_warps=warps)
        return out, total_weight
    parts, overlap = self.new_empty((2, programs), dtype=torch.float32), can_overlap(self.device)
    grid = programs, 2 if overlap else 1
    enqueue(_losses, grid)(parts[0], parts[1], *given, True, False, False, block, overlap, num_warps=warps)
    enqueue(_add_totals, (1,))(out, total_weight, parts, programs, mean, 128, overlap, num_warps=1, launch_pdl=overlap)
    return out, total_weight


@triton.jit(do_not_specialize=[*_SIZES, "elements"])
def _gradient(
    out: tl.tensor, grad: tl.tensor, total_weight: tl.tensor, target: tl.tensor, weight: tl.tensor, count: tl.tensor,
    classes: tl.tensor, ignored: tl.tensor, target_step: tl.tensor, weight_step: tl.tensor, grad_step: tl.tensor,
    elements: tl.tensor, by_classes: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program clears BLOCK elements of the flat result, whatever rows they are in, so that its stores are wide. It
    then writes the targets that fall among them. At most ROWS rows reach into a block.
    """
    start = tl.program_id(0).to(tl.int64 if WIDE else tl.int32) * BLOCK
    row = quotient(start, by_classes, WIDE).to(tl.int64) + tl.arange(0, ROWS)
    label = tl.load(target + row * target_step, row < count, 0).to(tl.int64)
    value = -load(grad + row * grad_step, row < count)
    if total_weight is not None:
        value /= tl.load(total_weight).to(tl.float32)
    position, body = block_of(tl.program_id(0), BLOCK, WIDE), aligned(elements, ALIGN)
    tl.store(out + position, 0.0, position < body)
    tail = body + tl.arange(0, ALIGN)
    tl.store(out + tail, 0.0, (tail < elements) & (body - start < BLOCK))
    at = row * classes + label
    wanted, in_range = (row < count) & (label != ignored), is_in_range(label, classes)
    own = wanted & in_range & (at >= start) & (at - start < BLOCK)
    value *= _weights(weight, weight_step, label, own)
    tl.debug_barrier()
    tl.store(out + at, value, own)
    assert_in_range(in_range | ~wanted)


def _cleared_in_a_block(elements: int) -> int:
    return interpreter_block(elements) if INTERPRETED else 4096 if elements > 2**20 else 1024


@implements("nll_loss_backward")
def nll_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    scores, target = _as_batch(self, target, weight)
    require_floats(grad_output, total_weight)
    count, classes = scores.shape
    each = reduction == _NONE and self.dim() == 2
    require(grad_output.shape == (count,) if each else grad_output.numel() == 1, "a gradient of this shape")
    require(total_weight.numel() == 1, "more than one total weight")
    out = self.new_empty(self.shape)
    if elements := out.numel():
        block, wide = _cleared_in_a_block(elements), needs_wide_offsets(out)
        rows = max(power_of_two(cdiv(block, classes) + 1), 32)
        given = grad_output, total_weight if reduction == _MEAN else None, target, weight, count, classes, ignore_index
        steps = *_steps(target, weight), grad_output.stride(0) if each else 0
        enqueue(_gradient, (cdiv(elements, block),))(
            out, *given, *steps, elements, divisor(classes, wide), rows, block, 8, wide
        )
    return out
