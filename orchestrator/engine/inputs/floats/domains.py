"""The domain that a sample of a float input shows. A kernel may rely on it, so drawn values keep to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MASKED = -1e4  # A logit this low stands for -inf.
_ENOUGH_FOR_A_SIGN = 8  # In elements. Noise has one sign by chance once in 128 times.
_ENOUGH = 32  # For any other property.
_MANY_ZEROS = 1 / 64  # `torch.rand` in bf16 gives a quarter as many.
_NEAR_ONE = 0.02  # The share of a signed sample above 0.9, if 1 is its bound. Normal noise that stays under 1 has less.
_UNIT_ERROR = 0.01  # Of a sum or norm that was 1 before it was rounded to bf16.


def _repeated_halves(values: Tensor) -> Tensor:
    return torch.cat([values.chunk(2, -1)[0]] * 2, -1) if values.shape[-1] % 2 == 0 else values


def _repeated_pairs(values: Tensor) -> Tensor:
    return values[..., ::2].repeat_interleave(2, -1)[..., : values.shape[-1]]


def _symmetric(values: Tensor) -> Tensor:
    return values.triu() + values.triu(1).mT if _is_square(values) else values


def _is_square(values: Tensor) -> bool:
    return values.dim() > 1 and values.shape[-1] == values.shape[-2]


# What is 1 in each row of a normalised input, and how any values come to be so.
_NORMALISATIONS: list[tuple[Callable[[Tensor, int], Tensor], Callable[[Tensor, int], Tensor]]] = [
    (lambda values, dim: values.sum(dim) * (values.amin(dim) >= 0), torch.softmax),
    (lambda values, dim: values.exp().sum(dim), torch.log_softmax),
    (lambda values, dim: values.norm(dim=dim), lambda values, dim: values / values.norm(dim=dim, keepdim=True)),
]


@dataclass(frozen=True)
class Domain:
    """By default, any numbers."""

    sign: int = 0
    is_bounded: bool = False  # By 1, in magnitude.
    whole: tuple[float, float] | None = None  # The least and the greatest, for whole numbers.
    normalised: tuple[Callable[[Tensor, int], Tensor], int] | None = None  # How, and along which dimension.
    order: tuple[int, bool] | None = None  # The dimension that is sorted, and whether it descends.
    copies: Callable[[Tensor], Tensor] | None = None  # It makes those elements equal that have to be.
    fixed: tuple[Tensor, Tensor] | None = None  # Which elements never change, and the sample that holds them.

    @classmethod
    def of(cls, sample: Tensor, is_scalar_like: bool = False) -> "Domain":
        """A few numbers beside a large tensor are `is_scalar_like`: scales or rates, whose sign is no chance either."""
        values = _widened(sample.detach())
        fixed = _fixed_elements(values)
        free = values if fixed is None else values[~fixed]
        kept = None if fixed is None else (fixed, sample.detach().clone())
        if not free.numel():
            return cls(fixed=kept)
        low, high = torch.stack(free.aminmax()).tolist()
        has_sign = free.numel() >= _ENOUGH_FOR_A_SIGN or is_scalar_like
        sign = (low >= 0) - (high <= 0) if has_sign else 0
        is_fraction = sign > 0 and high <= 1 and low < 1
        if low == high and fixed is None:  # Ones or zeros are what people write for any weight or state.
            return cls(sign, is_fraction)
        peak, is_large = max(-low, high), values.numel() >= _ENOUGH
        is_whole = has_sign and peak * torch.finfo(sample.dtype).eps <= 2 and torch.equal(free, free.round())
        if is_whole or (is_large and low == high):
            return cls(whole=(low, high), fixed=kept)
        reaches_one = is_large and not sign and peak <= 1 and float((free.abs() > 0.9).float().mean()) > _NEAR_ONE
        return cls(
            sign,
            is_fraction or reaches_one,
            normalised=_normalisation(values) if values.numel() >= _ENOUGH_FOR_A_SIGN else None,
            order=_order(values) if is_large and fixed is None else None,
            copies=_copies(values) if is_large else None,
            fixed=kept,
        )

    @property
    def is_structured(self) -> bool:
        """Whether moving its elements, or scaling them down, would leave it."""
        return any((self.whole, self.normalised, self.order, self.copies, self.fixed))

    @property
    def is_free(self) -> bool:
        return not (self.sign or self.is_bounded or self.is_structured)

    @property
    def holds_zero(self) -> bool:
        """Whether any element may be 0, as after a ReLU."""
        if not self.fixed or any((self.whole, self.normalised, self.copies)):
            return self.is_free
        where, sample = self.fixed
        return not _widened(sample)[where].any()

    def confined(self, noise: Tensor, to_both_ends: bool, zeros: bool) -> Tensor:
        """Maps noise of any size into the domain. Small noise gives small values, and large noise extreme ones.

        A fraction goes `to_both_ends` of its range, or else follows the noise's magnitude. With `zeros`, a third of a
        distribution's probabilities are 0.
        """
        info, values = torch.finfo(noise.dtype), _widened(noise)
        fixed = self.fixed if self.fixed and self.fixed[0].shape == noise.shape else None
        where, sample = (one.to(noise.device) for one in fixed) if fixed else (None, None)
        if self.whole:
            low, high = self.whole
            values = (low + (high - low) * torch.special.ndtr(values)).round_() if low < high else values * 0 + low
        elif self.normalised:
            normalise, dim = self.normalised
            if where is not None:
                values = values.masked_fill(where, -math.inf if normalise in (torch.softmax, torch.log_softmax) else 0)
            if zeros and normalise is torch.softmax:
                values = values.index_fill(dim, torch.arange(values.size(dim), device=values.device)[1::3], -math.inf)
            values = normalise(values, dim).nan_to_num_(0.0)
        elif self.is_bounded:
            values = values.sigmoid() if to_both_ends and self.sign else torch.erf(values * math.sqrt(0.5))
            values = values.clamp_(info.eps - 1, 1 - info.eps)
        if self.sign and not (zeros and self.normalised and self.normalised[0] is torch.softmax):
            values = values.abs().clamp_(min=info.tiny).mul_(self.sign)
        if self.order:
            values = values.sort(dim=self.order[0], descending=self.order[1]).values
        if self.copies:
            values = self.copies(values)
        return values if where is None or sample is None else torch.where(where, sample.to(values.dtype), values)


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _fixed_elements(values: Tensor) -> Tensor | None:
    """Infinities and their stand-ins, zeros that are too many for chance, and a diagonal of ones."""
    fixed, zeros = ~values.isfinite(), values == 0
    if (lowest := float(values.nan_to_num(0.0, 0.0, 0.0).min())) <= MASKED * 0.99:  # bf16 rounds it.
        stand_ins = values == lowest
        if not ((values < lowest / 2) & ~stand_ins & ~fixed).any() and (stand_ins.sum() > 1 or zeros.any()):
            fixed |= stand_ins
    count = int(zeros.sum())
    if max(2, _MANY_ZEROS * values.numel()) < count < values.numel() or ((zeros | fixed).all() and fixed.any()):
        fixed |= zeros
    if _is_square(values) and values.shape[-1] > 1 and (values.diagonal(0, -2, -1) == 1).all() and values.std() > 0:
        fixed.diagonal(0, -2, -1).fill_(True)
    return fixed if fixed.any() else None


def _normalisation(values: Tensor) -> tuple[Callable[[Tensor, int], Tensor], int] | None:
    for dim in reversed(range(values.dim())):
        for measure, normalise in _NORMALISATIONS if values.shape[dim] > 1 else ():
            totals = measure(values, dim)
            is_one, is_padding = (totals - 1).abs() < _UNIT_ERROR, ~values.any(dim)
            if is_one.any() and (is_one | is_padding).all():
                return normalise, dim
    return None


def _order(values: Tensor) -> tuple[int, bool] | None:
    for dim in reversed(range(values.dim())):
        if values.shape[dim] > 1:
            least, most = torch.stack(values.diff(dim=dim).aminmax()).tolist()
            if (least >= 0) != (most <= 0):
                return dim, most <= 0
    return None


def _copies(values: Tensor) -> Callable[[Tensor], Tensor] | None:
    for tie in (_repeated_halves, _repeated_pairs, _symmetric) if values.shape[-1] > 1 else ():
        if (tied := tie(values)) is not values and torch.equal(tied, values):
            return tie
    return None
