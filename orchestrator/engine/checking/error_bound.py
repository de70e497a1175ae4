"""Bounds every element of one tensor. docs/checking.md#the-bound has the formula."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.notation import index_at
from orchestrator.operators import narrow
from orchestrator.operators.rules import Check

_CHUNK = 2**24  # elements at a time, which keeps temporaries to a few hundred megabytes
_MANY = 2**22  # Elements that are worth comparing as 64-bit words, which takes half as long.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# In machine epsilons: the bound relative to the element, and the bound relative to the output's scale.
# Half types are computed in f32 and rounded once or twice. Wider types round at every step, yet stay far below TF32.
# bf16 in place of f16 errs by up to 4 epsilons, and TF32 in place of f32 by up to 4,096, so both fail.
_HALF = {Check.POINTWISE: (2.0, 1 / 32), Check.SUMMED: (1.0, 1.0)}
_FULL = {Check.POINTWISE: (64.0, 16.0), Check.SUMMED: (64.0, 256.0)}
EAGER_MULTIPLE = 3.0  # how many times eager's own worst error a candidate may err by
# The noise of an f32 accumulator, relative to the size of the terms before they cancel.
ACCUMULATOR_NOISE = 64 * 2.0**-23


@dataclass(frozen=True)
class Bound:
    """An element passes if it errs by less than `relative` times its true size, plus `absolute`."""

    relative: float
    absolute: float


EQUAL = Bound(0.0, 0.0)


@dataclass(frozen=True)
class Difference:
    count: int  # Of the elements that are out of bounds.
    max_abs: float
    max_rel: float
    worst: str
    bound: Bound
    worst_ratio: float  # The multiple of the bound that would let every element pass.


def real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if narrow.is_narrow(tensor.dtype):
        return narrow.decoded(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*_as_bits(first, second))


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """`identical` as a tensor, which waits for nothing."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return first.new_zeros((), dtype=torch.bool)
    return torch.eq(*_as_bits(first, second)).all()


def _as_bits(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    bits = _BITS[first.element_size()]
    if first.numel() > _MANY and first.shape == second.shape and _lies_in_words(first) and _lies_in_words(second):
        first, second, bits = first.view(-1), second.view(-1), torch.int64
    return first.view(bits), second.view(bits)


def _lies_in_words(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.nbytes % 8 or tensor.storage_offset() * tensor.itemsize % 8)


def compare(
    actual: Tensor, truth: Tensor, check: Check, eager: Tensor | None = None, slack: float = 0, multiple: float = 1
) -> Difference:
    """Bound `actual` around `truth`: eager's result, or a wider one. An element equal to `eager`'s always passes.

    `slack` is an absolute error that is allowed in any case, and `multiple` widens the whole bound.
    """
    rms, peak = size(truth, actual.dtype) if actual.is_floating_point() else (1.0, 1.0)
    allowed = _bound(actual.dtype, check, min(peak / 2, 2 * rms), slack)
    allowed = Bound(allowed.relative * multiple, allowed.absolute * multiple)
    count, max_abs, max_rel, worst, worst_excess, ratio = 0, 0.0, 0.0, "", -1.0, 0.0
    for origin, (got, wanted, *plain) in _chunks([actual, truth, *([] if eager is None else [eager])]):
        if got.dtype is torch.bool:  # As bytes, since an unwritten one is neither True nor False.
            got, wanted = got.view(torch.uint8), wanted.view(torch.uint8)
        good, error, magnitude, bound = _judged(got, wanted, plain, allowed)
        finite = error.nan_to_num(0.0, 0.0)
        share = (finite / magnitude.clamp_(min=rms or 1.0)).nan_to_num_(0.0)
        bad, top, top_share = torch.stack([(~good).count_nonzero().double(), finite.max(), share.max()]).tolist()
        max_abs, max_rel = max(max_abs, top), max(max_rel, top_share)
        if bad:
            count += int(bad)
            ratio = max(
                ratio, multiple * float((error / bound).nan_to_num_(math.inf, math.inf).masked_fill_(good, 0).max())
            )
            excess = (error - bound).nan_to_num_(math.inf).clamp_(min=0).masked_fill_(good, -1)
            at = index_at(int(excess.argmax()), excess.shape)
            if float(excess[at]) > worst_excess:
                worst_excess = float(excess[at])
                where = [start + index for start, index in zip(origin, at, strict=True)]
                limit = f", allowed error {float(bound[at]):.2g}" if allowed != EQUAL and bound[at].isfinite() else ""
                worst = f"worst at {where}: got {_show(got[at])}, expected {_show(wanted[at])}{limit}"
    return Difference(count, max_abs, max_rel, worst, allowed, ratio)


def out_of_bounds(actual: Tensor, truth: Tensor, eager: Tensor, allowed: Bound) -> Tensor:
    """Which elements `compare` counted, as a mask of their shape."""
    mask = torch.zeros(actual.shape, dtype=torch.bool, device=actual.device)
    for _, (got, wanted, plain, wrong) in _chunks([actual, truth, eager, mask]):
        if got.dtype is torch.bool:
            got, wanted = got.view(torch.uint8), wanted.view(torch.uint8)
        wrong.copy_(~_judged(got, wanted, [plain], allowed)[0])
    return mask


def _bound(dtype: torch.dtype, check: Check, scale: float, slack: float) -> Bound:
    if check not in _HALF or not dtype.is_floating_point:
        return EQUAL
    info = torch.finfo(dtype)
    relative, scaled = (bound * info.eps for bound in (_HALF if info.bits == 16 else _FULL)[check])
    # f16 keeps subnormals, in steps of tiny * eps. GPUs may flush those of the other types to zero.
    subnormal = info.tiny * (info.eps if dtype is torch.float16 else 1)
    return Bound(relative, subnormal + max(scaled * scale, slack))


def _judged(got: Tensor, wanted: Tensor, eager: list[Tensor], allowed: Bound) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each element: whether it passes, its error, its true magnitude, and the error that it is allowed."""
    good = got == wanted
    value, target = _widened(got, wanted), _widened(wanted, got)
    error, magnitude = (value - target).abs_(), target.abs()
    bound = magnitude * allowed.relative + allowed.absolute
    if allowed != EQUAL:
        good |= error < bound  # This is false where either is NaN or infinite.
    if not good.all() and got.is_floating_point():
        good |= _agree_beyond_range(got, wanted, magnitude + bound)
        for other in eager:
            good |= (got == other) | (got.isnan() & other.isnan())
    return good, error, magnitude, bound


def size(tensor: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """The RMS and the largest magnitude, over the elements that `dtype` can hold."""
    squares, peak = 0.0, 0.0
    for _, (chunk,) in _chunks([tensor]):
        magnitude = chunk.abs().nan_to_num_(0.0, 0.0)
        if chunk.dtype != dtype:
            magnitude.masked_fill_(magnitude > torch.finfo(dtype).max, 0)
        norm = torch.linalg.vector_norm(magnitude, dtype=torch.float64)
        length, top = torch.stack([norm, magnitude.max()]).tolist()
        squares, peak = squares + length * length, max(peak, top)
    return min(math.sqrt(squares / max(tensor.numel(), 1)), peak), peak


def own_error(eager: Tensor, wide: Tensor, dtype: torch.dtype | None = None) -> float:
    """Eager's worst error, beyond the final rounding that no kernel can avoid: to `dtype`, or else to its own."""
    worst = 0.0
    for _, (got, wanted) in _chunks([eager, wide]):
        excess = (got - wanted).abs_().sub_(wanted.abs(), alpha=torch.finfo(dtype or eager.dtype).eps / 2)
        worst = max(worst, float(excess.nan_to_num_(0.0, 0.0, 0.0).max()))
    return worst


def largest_difference(first: Tensor, second: Tensor) -> float:
    """Over the elements where both are finite."""
    gaps = ((_widened(one, other) - other).abs_() for _, (one, other) in _chunks([first, second]))
    return max((float(gap.nan_to_num_(0.0, 0.0).max()) for gap in gaps), default=0.0)


def _agree_beyond_range(got: Tensor, wanted: Tensor, reach: Tensor) -> Tensor:
    overflowed = got.isinf() & (reach >= torch.finfo(got.dtype).max) & ((got > 0) == (wanted > 0))
    return overflowed | (got.isnan() & wanted.isnan())


def _widened(tensor: Tensor, other: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and torch.float64 not in (tensor.dtype, other.dtype)
    return tensor.to(torch.float32 if narrow else torch.float64)


def _chunks(tensors: list[Tensor], origin: list[int] | None = None) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Matching blocks of tensors of one shape, with where each starts."""
    shape = tensors[0].shape
    origin = origin or [0] * len(shape)
    if shape.numel() <= _CHUNK:
        if shape.numel():
            yield origin, tensors
        return
    dim = next(dim for dim, length in enumerate(shape) if length > 1)
    step = max(1, _CHUNK // (shape.numel() // shape[dim]))
    for start in range(0, shape[dim], step):
        block = [tensor.narrow(dim, start, min(step, shape[dim] - start)) for tensor in tensors]
        yield from _chunks(block, [*origin[:dim], origin[dim] + start, *origin[dim + 1 :]])


def _show(element: Tensor) -> str:
    return f"{element.item():.7g}" if element.is_floating_point() else str(element.item())
