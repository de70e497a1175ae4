"""`tensor[indices] = values`, and its accumulating form."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels import scatter
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.addressing import block_of, needs_wide_offsets, offsets, walk, walk_along
from orchestrator.backends.triton.lib.assertions import assert_in_range, is_in_range
from orchestrator.backends.triton.lib.common import (
    INTERPRETED,
    cdiv,
    implements,
    interpreter_block,
    load,
    power_of_two,
    require,
)
from orchestrator.backends.triton.lib.lookup import Lookup, of_subscript
from orchestrator.notation import contiguous_strides


@triton.jit
def _named_slices(
    place: tl.tensor, exists: tl.tensor, indices: tl.tuple, walks: tl.tuple, limits: tl.tuple
) -> tl.tensor:
    """The row-major number of the slice that each place's indices name, or -1 if they are out of range."""
    number = tl.zeros(place.shape, tl.int64)
    for dim in tl.static_range(len(indices)):
        index = tl.load(indices[dim] + offsets(place, walks[dim]), exists, 0).to(tl.int64)
        index = tl.where(index < 0, index + limits[dim], index)
        exists &= is_in_range(index, limits[dim])
        number = number * limits[dim] + index
    return tl.where(exists, number, -1)


@triton.jit(do_not_specialize=["count", "places"])
def _collect(
    out: tl.tensor, source: tl.tensor, values: tl.tensor, count: tl.tensor, places: tl.tensor, walks: tl.tuple,
    naming: tl.tuple, BLOCK: tl.constexpr, PLACES: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Each element looks through all the indices for its own values. `walks` has the output's and the source's, the
    number of each element's slice, and the values' by element and by index.
    """
    position, place = block_of(tl.program_id(0), BLOCK, WIDE), tl.arange(0, PLACES)
    own = load(source + offsets(position, walks[1]), position < count)
    named = _named_slices(place, place < places, *naming)
    hits = (position < count)[:, None] & (offsets(position, walks[2])[:, None] == named[None, :])
    added = load(values + offsets(position, walks[3])[:, None] + offsets(place, walks[4])[None, :], hits)
    tl.store(out + offsets(position, walks[0]), own + tl.sum(added, 1), position < count)
    assert_in_range((named >= 0) | (place >= places))


def _index_dims(lookup: Lookup) -> list[int]:
    """The dimensions of the values that the indices run along."""
    return [at for at, dim in enumerate(lookup.along) if dim is None]


def _collect_into(out: Tensor, self: Tensor, lookup: Lookup, values: Tensor, places: int) -> Tensor:
    indices, by_index = tuple(lookup.indices.values()), _index_dims(lookup)
    wide, limits = needs_wide_offsets(out, self, values, *indices), tuple(self.shape[dim] for dim in lookup.indices)
    numbering = dict(zip(lookup.indices, contiguous_strides(limits), strict=True))
    by_element = dict(zip(lookup.along, values.stride(), strict=True))
    spread = (tuple(steps.get(dim, 0) for dim in range(self.dim())) for steps in (numbering, by_element))
    walks = (walk(tuple(self.shape), strides, wide) for strides in (out.stride(), self.stride(), *spread))
    naming = indices, tuple(walk_along(index, by_index, wide) for index in indices), limits
    padded = max(power_of_two(places), 4)
    block = (interpreter_block(self.numel() * padded) if INTERPRETED else 512) // padded
    enqueue(_collect, (cdiv(self.numel(), block),))(
        out,
        self,
        values,
        self.numel(),
        places,
        (*walks, walk_along(values, by_index, wide)),
        naming,
        block,
        padded,
        wide,
    )
    return out


def _put_into(out: Tensor, self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """`out` is `self`, or empty."""
    lookup = of_subscript(self, indices)
    while values.dim() > len(lookup.shape):
        require(len(values) == 1, "values that do not match the indices")
        values = values[0]
    values = values.expand(lookup.shape)
    if not accumulate:
        return scatter.write(out, self, lookup, values)
    # A sum of halves takes several launches, unless the indices are few enough for each element to find its own.
    places = math.prod(lookup.shape[dim] for dim in _index_dims(lookup))
    if self.dtype in (torch.float16, torch.bfloat16) and places <= 256 and 0 < places * self.numel() <= 2**24:
        scatter.require_operands(self, values)
        return _collect_into(out, self, lookup, values, places)
    return scatter.add(out, self, lookup, values)


@implements("_index_put_impl_", "index_put_")
def index_put_in_place(
    self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    return _put_into(self, self, indices, values, accumulate)


@implements("index_put")
def index_put(self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return _put_into(torch.empty_like(self), self, indices, values, accumulate)
