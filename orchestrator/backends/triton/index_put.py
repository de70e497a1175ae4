"""Kernels that follow indices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.addressing import block_of, needs_wide_offsets, offsets, walk, walk_along
from orchestrator.backends.triton.common import (
    INTERPRETED,
    cdiv,
    implements,
    load,
    power_of_two,
    require,
    require_floats,
)
from orchestrator.backends.triton.layout import copy
from orchestrator.backends.triton.plan import enqueue
from orchestrator.notation import contiguous_strides


@triton.jit
def _pointed_at(
    position: tl.tensor, inside: tl.tensor, indices: tl.tuple, walks: tl.tuple, limits: tl.tuple, steps: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """The offsets that the indices give, and which of them are in range."""
    at = tl.zeros(position.shape, tl.int64)
    for dim in tl.static_range(len(indices)):
        index = tl.load(indices[dim] + offsets(position, walks[dim]), inside, 0).to(tl.int64)
        index = tl.where(index < 0, index + limits[dim], index)
        inside &= (index >= 0) & (index < limits[dim])
        at += index * steps[dim]
    return at, inside


@triton.jit(do_not_specialize=["count"])
def _put(
    target: tl.tensor, values: tl.tensor, count: tl.tensor, walks: tl.tuple, pointing: tl.tuple,
    ACCUMULATE: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A thread for each value. `walks` has the target's along the dimensions that are not indexed, and the values'."""
    position = block_of(tl.program_id(0), BLOCK, WIDE)
    value = tl.load(values + offsets(position, walks[1]), position < count).to(target.dtype.element_ty)
    at, inside = _pointed_at(position, position < count, *pointing)
    at += offsets(position, walks[0])
    if ACCUMULATE:
        tl.atomic_add(target + at, value, inside, sem="relaxed")
    else:
        tl.store(target + at, value, inside)


@triton.jit(do_not_specialize=["count", "places"])
def _collect(
    out: tl.tensor, source: tl.tensor, values: tl.tensor, count: tl.tensor, places: tl.tensor, walks: tl.tuple,
    pointing: tl.tuple, BLOCK: tl.constexpr, PLACES: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Each element looks through all the indices for its own values. `walks` has the output's and the source's, the
    elements' as an index would name them, and the values' by element and by index.
    """
    position, place = block_of(tl.program_id(0), BLOCK, WIDE), tl.arange(0, PLACES)
    own = load(source + offsets(position, walks[1]), position < count)
    named, valid = _pointed_at(place, place < places, *pointing)
    hits = (position < count)[:, None] & valid[None, :] & (offsets(position, walks[2])[:, None] == named[None, :])
    added = load(values + offsets(position, walks[3])[:, None] + offsets(place, walks[4])[None, :], hits)
    tl.store(out + offsets(position, walks[0]), own + tl.sum(added, 1), position < count)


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
    # Adding in half precision would round once for each repeat of an index. The sums need a copy in f32, unless the
    # indices are few enough for each element to find its own.
    halves, places = accumulate and self.dtype is not torch.float32, power_of_two(given[0].numel())
    if halves and places <= 256 and 0 < places * self.numel() <= 2**24:
        return _collect_into(out, self, given, values, range(before, after))
    target = torch.empty_like(self, dtype=torch.float32) if halves else out
    if target is not self:
        copy(target, self)
    plain = [*target.stride()[:before], *[0] * rank, *target.stride()[after:]]
    of_indices = [[*[0] * before, *index.stride(), *[0] * (self.dim() - after)] for index in given]
    wide = needs_wide_offsets(target, values, *given)
    walks = tuple(walk(tuple(shape), tuple(found), wide) for found in (plain, values.stride(), *of_indices))
    pointing = tuple(given), walks[2:], tuple(self.shape[before:after]), target.stride()[before:after]
    block = 32768 if INTERPRETED else 512
    enqueue(_put, (cdiv(values.numel(), block),))(
        target, values, values.numel(), walks[:2], pointing, accumulate, block, wide
    )
    return out if target is out else copy(out, target)


def _collect_into(out: Tensor, self: Tensor, given: list[Tensor], values: Tensor, dims: range) -> Tensor:
    wide, by_index = needs_wide_offsets(out, self, values, *given), range(dims.start, dims.start + given[0].dim())
    limits = tuple(self.shape[dims.start : dims.stop])
    steps, before, after = contiguous_strides(limits), (0,) * dims.start, (0,) * (self.dim() - dims.stop)
    by_element = *values.stride()[: dims.start], *(0 for _ in dims), *values.stride()[by_index.stop :]
    strides = out.stride(), self.stride(), (*before, *steps, *after), by_element
    walks = *(walk(tuple(self.shape), found, wide) for found in strides), walk_along(values, by_index, wide)
    pointing = tuple(given), tuple(walk_along(index, range(index.dim()), wide) for index in given), limits, steps
    places = max(power_of_two(given[0].numel()), 4)
    block = (32768 if INTERPRETED else 512) // places
    counts = self.numel(), given[0].numel()
    enqueue(_collect, (cdiv(self.numel(), block),))(out, self, values, *counts, walks, pointing, block, places, wide)
    return out


@implements("_index_put_impl_", "index_put_")
def index_put_in_place(
    self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    return _put_into(self, self, indices, values, accumulate)


@implements("index_put")
def index_put(self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return _put_into(torch.empty_like(self), self, indices, values, accumulate)
