"""Finds a sum whose accumulator is in half precision, even if it is rounded only a few times.

A sound kernel may round once before it stores a result: the partial sums of split-K, or a product before it is scaled.
Where the terms have one sign, that errs by at most `eps / 2` of the total, however the sum is split. An accumulator
rounds the same terms again and again, and so takes some elements past that bound.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from orchestrator.engine.checking.emulation import NotEmulated
from orchestrator.operators.call import Call, mapped
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, schema_of

_SAMPLE, _NEIGHBOURS = 2**20, 8  # In elements; in rows.
_ONE_SIGN = 0.9  # The least mean of a result's signs. Under it, its terms may have cancelled.
_LEAST_NOISE = 1 / 16  # In `eps`. It leaves room for partial sums that are merged in two levels.
_NOISY = 0.15  # In `eps`. PyTorch errs by more in a row that it rounds twice itself, and such a row is not judged.
_STRAY_SHARE, _STRAYS = 1e-3, 4  # In attention, four roundings take 0.13% to 0.35% past the bound, and split-K none.


def excess(got: Tensor, truth: Tensor, in_half: Callable[[], Tensor | None], multiple: float) -> str | None:
    """Says how many elements err by more than two roundings can, if too many do.

    `in_half` gives PyTorch's result in half precision, which shows what the other roundings of the reference add.
    """
    got, truth, eps = _rows(got), _rows(truth), torch.finfo(got.dtype).eps
    if truth.sign().mean().abs() < _ONE_SIGN or _count_past(got, truth, _LEAST_NOISE * eps, multiple) <= _STRAYS:
        return None
    if (plain := in_half()) is None:
        return None
    # A small error changes a rounded value seldom, and by a whole step. So the mean change is the mean error.
    plain = _rows(plain)
    noise = (plain - truth.to(got.dtype)).abs().sum(1, dtype=truth.dtype) / truth.abs().sum(1)
    nearby = torch.avg_pool1d(noise[None].nan_to_num(0.0, 1.0), 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS, False, False)
    noise = noise.maximum(nearby[0]).clamp(min=_LEAST_NOISE * eps)
    quiet = noise < _NOISY * eps
    got, plain, truth, noise = got[quiet], plain[quiet], truth[quiet], noise[quiet, None]
    count, usual = (_count_past(one, truth, noise, multiple) for one in (got, plain))
    if count <= _STRAYS + _STRAY_SHARE * got.numel() + 3 * usual:
        return None
    return f"{count / got.numel():.1%} of its elements err by more than a sum that is rounded twice can"


def _count_past(got: Tensor, truth: Tensor, noise: Tensor | float, multiple: float) -> int:
    """A row may also share a factor that was rounded, such as the denominator of a softmax."""
    info, error = torch.finfo(got.dtype), got - truth
    shared = (error.sum(1, keepdim=True) / truth.sum(1, keepdim=True)).abs().clamp(max=info.eps / 2)
    last_rounding = info.eps / 2 * got.to(truth.dtype).abs().clamp(min=info.tiny).log2().floor().exp2()
    earlier = (info.eps / 2 + shared + noise) * truth.abs().clamp(min=info.tiny)
    return int((error.abs() > multiple * (last_rounding + earlier)).sum())


def _rows(tensor: Tensor) -> Tensor:
    rows = torch.atleast_2d(tensor.squeeze()).flatten(0, -2)
    return rows[:: rows.numel() // _SAMPLE | 1]


class InHalfPrecision(OperatorObserver):
    """Runs a reference with PyTorch's own kernels for `dtype`, whatever it casts to. Attention is plain products."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def run(self, compute: Callable[[Call], Any], call: Call) -> Any:
        try:
            with sdpa_kernel(SDPBackend.MATH), self:
                return compute(call)
        except torch.OutOfMemoryError:  # Attention has all its scores in memory. The check goes on without this run.
            raise NotEmulated from None

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.is_view:
            return op(*args, **kwargs)
        if kwargs.get("dtype") in (torch.int32, torch.int64) and _is_float(args[0]):
            raise NotEmulated  # It may be an index, which a rounding would take out of range.
        written = args[:1] if schema_of(op).is_mutable else ()
        read, kwargs = mapped((args[len(written) :], kwargs), torch.dtype, self._narrower)
        return op(*written, *mapped(read, Tensor, lambda tensor: tensor.to(self._narrower(tensor.dtype))), **kwargs)

    def _narrower(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype if dtype in (torch.float32, torch.float64) else dtype


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
