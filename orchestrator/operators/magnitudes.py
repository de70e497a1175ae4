"""How large, how small and how far from zero each dtype's values are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Means lie between 64 and 128, so that they all have the same step between neighbouring values.
_LEVEL = 96.0


@dataclass(frozen=True)
class Reach:
    """Both are powers of two, so that scaling by them changes no rounding."""

    huge: float
    tiny: float


def reach(dtype: torch.dtype, general: bool) -> Reach | None:
    """Past the range of the next narrower type, while cubes, and long sums of squares, stay finite and normal.

    An operator of which nothing is known may raise its input to any power, so it goes no further than it must.
    """
    largest = torch.finfo(dtype).max
    if largest <= torch.finfo(torch.float16).max:
        return None
    if largest <= torch.finfo(torch.float32).max:
        return Reach(2.0**17, 2.0**-26) if general else Reach(2.0**32, 2.0**-32)
    return Reach(2.0**129, 2.0**-151) if general else Reach(2.0**160, 2.0**-160)


def far_from_zero(noise: Tensor) -> Tensor:
    """Standard normal noise, narrowed and moved far from zero."""
    return _deviations(noise, ()).add_(_LEVEL)


def offset_groups(noise: Tensor, dims: Sequence[int], generator: torch.Generator, exact_mean: bool = False) -> Tensor:
    """The same, with a mean of either sign for each group along `dims`. No group is constant."""
    if math.prod(noise.shape[dim] for dim in dims) < 2 or not noise.is_floating_point():
        return noise
    shape = [1 if dim in dims else size for dim, size in enumerate(noise.shape)]
    signs, sizes = torch.randint(6, [2, *shape], generator=generator, device=noise.device)
    levels = (signs % 2 * 2 - 1) * (_LEVEL + 16 * (sizes % 3 - 1))
    deviations = _deviations(noise, dims)
    if exact_mean:
        deviations = deviations - deviations.flip(list(dims))
    return deviations.add_(levels)


def _deviations(noise: Tensor, dims: Sequence[int]) -> Tensor:
    """A spread that is small beside the level. Each group along `dims` starts above it, and ends below.

    With a mean of R deviations, a sound variance errs by about R roundings and E[x^2] - E[x]^2 by R^2. R is about 750,
    and for bf16 1,300, which it can hold only as a few steps among equal values. The values have 11 bits at most, so
    that their sums are exact in f32. f64 has no such grid, and an R of 3,000.
    """
    if noise.dtype is torch.float64:
        return noise / 32
    step, spread = (1 / 2, 0.22) if noise.dtype is torch.bfloat16 else (1 / 16, 2.0)
    steps = (noise * spread).round_()
    for corner, value in ((slice(1), 1), (slice(-1, None), -1)) if dims else ():
        steps[tuple(corner if dim in dims else slice(None) for dim in range(steps.dim()))] = value
    return steps.mul_(step)
