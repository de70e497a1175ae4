"""The gradients of embedding bags: of the table, and of the per-sample weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.embedding_backward import SampleGradients, table_gradient
from orchestrator.backends.triton.kernels.embedding_bag import MAX, MEAN, SUM
from orchestrator.backends.triton.kernels.fills import fill
from orchestrator.backends.triton.kernels.layout import copy
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import block_of
from orchestrator.backends.triton.lib.assertions import assert_in_range, is_in_range
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    cdiv,
    implements,
    interpreter_block,
    load,
    require,
    require_floats,
)
from orchestrator.backends.triton.lib.lookup import require_indices


@triton.jit(do_not_specialize=["rows", "width", "across", "padding"])
def _add_at_maxima(
    sums: tl.tensor, grad: tl.tensor, max_indices: tl.tensor, bag_size: tl.tensor, rows: tl.tensor, width: tl.tensor,
    across: tl.tensor, padding: tl.tensor, steps: tl.tuple, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK columns of one bag. `steps` has the strides of `grad`, `max_indices` and `bag_size`."""
    bag, column = (tl.program_id(0) // across).to(tl.int64), block_of(tl.program_id(0) % across, BLOCK, True)
    row = tl.load(max_indices + bag * steps[2] + column * steps[3], column < width, -1).to(tl.int64)
    value = load(grad + bag * steps[0] + column * steps[1], column < width)
    wanted = (row >= 0) & (row != padding)
    if bag_size is not None:
        wanted &= tl.load(bag_size + bag * steps[4]) > 0
    tl.atomic_add(sums + row * width + column, value, wanted & (row < rows), sem="relaxed")
    assert_in_range((row < rows) | ~wanted)


def _gradient_of_maxima(grad: Tensor, bag_size: Tensor, max_indices: Tensor, rows: int, padding: int) -> Tensor:
    require_floats(grad)
    require_indices(grad, max_indices)
    require(max_indices.shape == grad.shape, "maxima that do not match the gradient")
    bags, width = grad.shape
    sums = fill(grad.new_empty((rows, width), dtype=torch.float32), 0)
    if grad.numel():
        across, steps = cdiv(width, 128), (*grad.stride(), *max_indices.stride(), *bag_size.stride())
        sizes = bag_size if grad.is_cpu else None  # CUDA marks an empty bag's maxima with -1, and a CPU does not.
        enqueue(_add_at_maxima, (bags * across,))(
            sums, grad, max_indices, sizes, rows, width, across, padding, steps, 128
        )
    return sums if grad.dtype is torch.float32 else copy(grad.new_empty(sums.shape), sums)


@implements("_embedding_bag_dense_backward")
def dense_backward(
    grad: Tensor,
    indices: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    require(grad.dim() == 2 and indices.dim() == 1 and mode in (SUM, MEAN, MAX), "tensors of these ranks, or this mode")
    if mode != SUM:
        require_indices(grad, bag_size)
        require(bag_size.dim() == 1 and len(bag_size) >= len(grad), "fewer sizes than bags")
    if mode == MAX:
        return _gradient_of_maxima(grad, bag_size, maximum_indices, num_weights, padding_idx)
    _require_bag_of_each(grad, indices, offset2bag)
    if per_sample_weights is not None:
        require(per_sample_weights.shape == indices.shape, "per-sample weights other than one for each index")
    # Eager's two devices count an index's repeats differently here, and these kernels follow CUDA.
    require(not (scale_grad_by_freq and grad.is_cpu), "scale_grad_by_freq on a CPU")
    samples = SampleGradients(
        grad, indices, padding_idx, offset2bag, bag_size if mode == MEAN else None, per_sample_weights
    )
    return table_gradient(samples, num_weights, scale_grad_by_freq)


@implements("_embedding_bag_backward")
def backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    require(not sparse, "sparse gradients")
    books = offset2bag, bag_size, maximum_indices
    return dense_backward(grad, indices, *books, num_weights, scale_grad_by_freq, mode, per_sample_weights, padding_idx)


def _require_bag_of_each(grad: Tensor, indices: Tensor, offset2bag: Tensor) -> None:
    require_indices(grad, indices, offset2bag)
    require(offset2bag.shape == indices.shape, "an offset2bag that is left out")


@triton.jit(do_not_specialize=["count", "padding", "rows", "bag_count"])
def _sample_dots(
    out: tl.tensor, grad: tl.tensor, weight: tl.tensor, indices: tl.tensor, bags: tl.tensor, count: tl.tensor,
    rows: tl.tensor, bag_count: tl.tensor, width: tl.tensor, padding: tl.tensor, steps: tl.tuple, SAMPLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each sample's row times its bag's gradient. `steps` has the strides of `indices`, `bags`, `grad` and `weight`."""
    sample = block_of(tl.program_id(0), SAMPLES, True)
    row, bag = tl.load(indices + sample * steps[0], sample < count), tl.load(bags + sample * steps[1], sample < count)
    wanted = (sample < count) & (row != padding) & (bag_count > 0)  # With no bags, `bags` was never written.
    in_range = is_in_range(row, rows) & is_in_range(bag, bag_count)
    grad, weight = grad + bag.to(tl.int64)[:, None] * steps[2], weight + row.to(tl.int64)[:, None] * steps[4]
    total = tl.zeros([SAMPLES, BLOCK], tl.float32)
    block = tl.zeros([], tl.int64)
    while block * BLOCK < width:
        column = block_of(block, BLOCK, True)[None, :]
        inside = (wanted & in_range)[:, None] & (column < width)
        total += load(grad + column * steps[3], inside) * load(weight + column * steps[5], inside)
        block += 1
    tl.store(out + sample, tl.sum(total, 1), sample < count)
    assert_in_range(in_range | ~wanted)


@implements("_embedding_bag_per_sample_weights_backward")
def per_sample_weights_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, offset2bag: Tensor, mode: int, padding_idx: int = -1
) -> Tensor:
    require_floats(grad, weight)
    _require_bag_of_each(grad, indices, offset2bag)
    require(grad.dim() == 2 and grad.shape[1:] == weight.shape[1:] and indices.dim() == 1, "tensors of these shapes")
    out = grad.new_empty(indices.shape)
    samples = interpreter_block(out.numel(), 4096) if INTERPRETED else 32
    steps = *indices.stride(), *offset2bag.stride(), *grad.stride(), *weight.stride()
    if count := out.numel():
        grid = (cdiv(count, samples),)
        enqueue(_sample_dots, grid)(
            out, grad, weight, indices, offset2bag, count, len(weight), *grad.shape, padding_idx, steps, samples, 64
        )
    return out
