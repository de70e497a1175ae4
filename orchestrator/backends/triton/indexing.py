"""Kernels that follow indices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.addressing import block_of, needs_wide_offsets, offsets, walk
from orchestrator.backends.triton.common import INTERPRETED, cdiv, implements, load, require, require_floats
from orchestrator.backends.triton.layout import copy


@triton.jit
def _sample_dots(
    out: tl.tensor, grad: tl.tensor, weight: tl.tensor, indices: tl.tensor, bags: tl.tensor, count: tl.tensor,
    width: tl.tensor, padding: tl.tensor, steps: tl.tuple, SAMPLES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sample = block_of(tl.program_id(0), SAMPLES, True)
    row, bag = tl.load(indices + sample * steps[0], sample < count), tl.load(bags + sample * steps[1], sample < count)
    grad, weight = grad + bag.to(tl.int64)[:, None] * steps[2], weight + row.to(tl.int64)[:, None] * steps[4]
    total = tl.zeros([SAMPLES, BLOCK], tl.float32)
    block = tl.zeros([], tl.int64)
    while block * BLOCK < width:
        column = block_of(block, BLOCK, True)[None, :]
        inside = (sample < count)[:, None] & (column < width)
        total += load(grad + column * steps[3], inside) * load(weight + column * steps[5], inside)
        block += 1
    tl.store(out + sample, tl.where(row == padding, 0.0, tl.sum(total, 1)), sample < count)


@implements("_embedding_bag_per_sample_weights_backward")
def per_sample_weights_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, offset2bag: Tensor, mode: int, padding_idx: int = -1
) -> Tensor:
    require_floats(grad, weight)
    require(offset2bag.shape == indices.shape, "an offset2bag that is left out")
    out = grad.new_empty(indices.shape)
    samples = 4096 if INTERPRETED else 32
    steps = *indices.stride(), *offset2bag.stride(), *grad.stride(), *weight.stride()
    if count := out.numel():
        grid = (cdiv(count, samples),)
        _sample_dots[grid](
            out, grad, weight, indices, offset2bag, count, grad.shape[1], padding_idx, steps, samples, 64
        )
    return out


@triton.jit(do_not_specialize=["count"])
def _put(
    target: tl.tensor, values: tl.tensor, indices: tl.tuple, count: tl.tensor, walks: tl.tuple, limits: tl.tuple,
    steps: tl.tuple, ACCUMULATE: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """`walks` has the target's along the dimensions that are not indexed, the values', then each index's."""
    position = block_of(tl.program_id(0), BLOCK, WIDE)
    inside = position < count
    value = tl.load(values + offsets(position, walks[1]), inside).to(target.dtype.element_ty)
    at = offsets(position, walks[0]).to(tl.int64)
    for dim in tl.static_range(len(indices)):
        index = tl.load(indices[dim] + offsets(position, walks[dim + 2]), inside, 0).to(tl.int64)
        index = tl.where(index < 0, index + limits[dim], index)
        inside &= (index >= 0) & (index < limits[dim])
        at += index * steps[dim]
    if ACCUMULATE:
        tl.atomic_add(target + at, value, inside, sem="relaxed")
    else:
        tl.store(target + at, value, inside)


def _put_into(out: Tensor, self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """`out` is `self`, or empty."""
    require_floats(self, values)
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    require(dims and dims[-1] - dims[0] == len(dims) - 1, "indices with a slice between them")
    require(all(index.dtype in (torch.int32, torch.int64) for index in given), "masks as indices")
    require(all(tensor.device == self.device for tensor in (*given, values)), "tensors on several devices")
    given = list(torch.broadcast_tensors(*given))
    before, after, rank = dims[0], dims[-1] + 1, given[0].dim()
    shape = [*self.shape[:before], *given[0].shape, *self.shape[after:]]
    while values.dim() > len(shape):
        values = values[0]
    values = values.expand(shape)
    if not values.numel():
        return out if out is self else copy(out, self)
    # Adding in half precision would round once for each repeat of an index.
    target = torch.empty_like(self, dtype=torch.float32) if accumulate and self.dtype is not torch.float32 else out
    if target is not self:
        copy(target, self)
    plain = [*target.stride()[:before], *[0] * rank, *target.stride()[after:]]
    of_indices = [[*[0] * before, *index.stride(), *[0] * (self.dim() - after)] for index in given]
    wide = needs_wide_offsets(target, values, *given)
    walks = tuple(walk(tuple(shape), tuple(found), wide) for found in (plain, values.stride(), *of_indices))
    indexed = tuple(self.shape[before:after]), target.stride()[before:after]
    block = 32768 if INTERPRETED else 512
    grid = (cdiv(values.numel(), block),)
    _put[grid](target, values, tuple(given), values.numel(), walks, *indexed, accumulate, block, wide)
    return out if target is out else copy(out, target)


@implements("_index_put_impl_", "index_put_")
def index_put_in_place(
    self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    return _put_into(self, self, indices, values, accumulate)


@implements("index_put")
def index_put(self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return _put_into(torch.empty_like(self), self, indices, values, accumulate)
