"""Finds a half-precision result that was truncated, which errs by less than the bound but always towards zero."""

import torch
from torch import Tensor

_SAMPLE = 2**16  # In elements.
# A rounded scalar can look like truncation within one power of two, or on a few values, and no further.
_MIN_VALUES, _MIN_EXPONENTS = 64, 3
_STRAYS = 0.02  # The share that may be explained by neither, since a wider result has an error of its own.


def is_suspect(got: Tensor, eager: Tensor) -> bool:
    """Whether many elements are nearer to zero than eager's, and few are further. This is cheap."""
    if got.dtype not in (torch.float16, torch.bfloat16) or got.numel() < _MIN_VALUES:
        return False
    ours, theirs = _sample(got).abs(), _sample(eager).abs()
    nearer, further = torch.stack([(ours < theirs).sum(), (ours > theirs).sum()]).tolist()
    return bool(nearer >= max(_MIN_VALUES, 4 * further, ours.numel() // 16))


def is_truncated(got: Tensor, wide: Tensor) -> bool:
    """Whether it is the wider result with its last bits dropped, on enough values where rounding gives another."""
    got, wide = _sample(got), _sample(wide)
    rounded = wide.to(got.dtype)
    finite = rounded.isfinite()
    rounded_up = finite & (rounded.abs() > wide.abs())
    truncated = (rounded.view(torch.int16) - rounded_up.short()).view(got.dtype)
    telling = got[rounded_up & (got == truncated)].float()
    return (
        int((finite & (got != truncated)).sum()) <= _STRAYS * len(telling)
        and len(telling.unique()) >= _MIN_VALUES
        and len(telling.frexp().exponent.unique()) >= _MIN_EXPONENTS
        and _spans_mantissas(telling)
        and _spans_mantissas(got[finite & (rounded.abs() < wide.abs())].float())
    )


def _spans_mantissas(values: Tensor) -> bool:
    """What a factor rounded down to 1 loses grows with the mantissa. What truncation loses does not."""
    high = int((values.frexp().mantissa.abs() >= 0.75).sum())
    return min(high, len(values) - high) > len(values) / 10


def _sample(tensor: Tensor) -> Tensor:
    """A corner of the tensor, as a view."""
    shape = list(tensor.shape)
    while torch.Size(shape).numel() > _SAMPLE:
        shape[shape.index(max(shape))] //= 2
    return tensor[tuple(map(slice, shape))]
