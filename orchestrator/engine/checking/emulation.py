"""Runs the reference as a kernel of less precision would: with narrowed operands, or a half-precision accumulator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.operators.aten import aten_operator
from orchestrator.operators.call import Call, mapped
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, base_name, is_collective

Narrowing = Callable[[Tensor], Tensor]

# The arguments that each operator multiplies.
_MATRICES = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
FACTORS = _MATRICES | {
    "matmul": ("self", "other"),
    "linear": ("input", "weight"),
    "addbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "convolution": ("input", "weight"),
    "convolution_backward": ("grad_output", "input", "weight"),
}
_TF32_STEP = 2**13  # The 13 low bits of an f32, which TF32 lacks.
# An accumulator is emulated a block at a time. These limits keep that to a fraction of a second.
_MAX_BLOCKS, _MAX_ADDITIONS = 2048, {"cpu": 2**26, "cuda": 2**33}


class NotEmulated(Exception):
    """The reference has no step that the emulation changes, or is too large for it."""


def truncated_to_tf32(tensor: Tensor) -> Tensor:
    """As Triton's `tl.dot` does by default."""
    return (tensor.view(torch.int32) & -_TF32_STEP).view(torch.float32) if tensor.dtype is torch.float32 else tensor


def rounded_to_tf32(tensor: Tensor) -> Tensor:
    """As cuBLAS and cuDNN do."""
    if tensor.dtype is not torch.float32:
        return tensor
    return truncated_to_tf32((tensor.view(torch.int32) + _TF32_STEP // 2).view(torch.float32))


def through(dtype: torch.dtype) -> Narrowing:
    """Floats of one byte are narrow already, and converting packed ones is a fault on a GPU."""
    return partial(_through, dtype)


def _through(dtype: torch.dtype, one: Tensor) -> Tensor:
    return one.to(dtype).to(one.dtype) if one.is_floating_point() and one.itemsize > 1 else one


@dataclass(frozen=True)
class NarrowInputs:
    """Every float input is narrowed before the call."""

    narrow: Narrowing

    def __call__(self, call: Call) -> Any:
        return call.map(Tensor, lambda tensor: self.narrow(tensor.clone())).run(call.op)


@dataclass(frozen=True)
class NarrowFactors:
    """The factors of every matrix product and convolution are narrowed, those within a function or attention too."""

    narrow: Narrowing

    def __call__(self, call: Call) -> Any:
        return _Rewriter(self._rewrite).run(call)

    def _rewrite(self, call: Call) -> Any:
        if not call.operator.name.startswith("aten."):  # What a custom operator multiplies cannot be seen.
            return NarrowInputs(self.narrow)(call)
        if not (names := FACTORS.get(call.operator.base_name.removesuffix("_"))):
            return None
        for name in names:
            call[name] = self.narrow(call[name])
        return call.run(call.op)


@dataclass(frozen=True)
class HalfResults:
    """The result of every matrix product, convolution, sum and mean is rounded to `dtype`."""

    dtype: torch.dtype

    def __call__(self, call: Call) -> Any:
        return _Rewriter(self._rewrite).run(call)

    def _rewrite(self, call: Call) -> Any:
        is_rounded = call.operator.base_name in (*FACTORS, "sum", "mean")
        return mapped(call.run(call.op), Tensor, through(self.dtype)) if is_rounded else None


@dataclass(frozen=True)
class HalfAccumulator:
    """Matrix products, sums and means add `block` terms at a time to a total that is kept in `dtype`."""

    dtype: torch.dtype
    block: int
    lanes: bool = False  # Whether a sum keeps a total for each place in the block, and adds those up at the end.

    def __call__(self, call: Call) -> Any:
        return _Rewriter(self._rewrite).run(call)

    def _rewrite(self, call: Call) -> Tensor | None:
        name = call.operator.base_name
        if name in _MATRICES and not self.lanes:
            left, right = (call[factor] for factor in _MATRICES[name])
            pairs = zip(self._blocks(left), self._blocks(right.mT), strict=True)
            total = self._total(left.shape[-1], (a @ b.mT for a, b in pairs)).float()
            if "beta" in call:
                total = call["alpha"] * total + (call["beta"] and call["beta"] * call["self"].float())
            return total.to(left.dtype)
        if name in ("sum", "mean") and call["self"].is_floating_point() and call["self"].numel():
            plain = call.run(call.op)
            dims = call.get("dim") or list(range(call["self"].dim()))
            terms = call["self"].movedim(dims, list(range(-len(dims), 0))).reshape(plain.numel(), -1)
            count = terms.shape[1]
            blocks = self._blocks(torch.nn.functional.pad(terms, (0, -count % self.block)))
            total = self._total(count, (block if self.lanes else block.sum(1, keepdim=True) for block in blocks))
            return (total.float().sum(1) / (count if name == "mean" else 1)).view(plain.shape).to(plain.dtype)
        return None

    def _blocks(self, tensor: Tensor) -> tuple[Tensor, ...]:
        if tensor.shape[-1] > _MAX_BLOCKS * self.block:
            raise NotEmulated
        return tensor.float().split(self.block, -1)

    def _total(self, terms: int, parts: Any) -> Tensor:
        total = next(parts).to(self.dtype)
        if total.numel() * terms // self.block > _MAX_ADDITIONS[total.device.type]:
            raise NotEmulated
        for part in parts:
            total = (part + total).to(self.dtype)
        return total


class _Rewriter(OperatorObserver):
    """`rewrite` gives an operator's result in its place, or None to let it run."""

    def __init__(self, rewrite: Callable[[Call], Any]) -> None:
        super().__init__()
        self._rewrite, self._rewrote = rewrite, False

    def run(self, call: Call) -> Any:
        with self:
            result = call.run(call.op)
        if not self._rewrote:
            raise NotEmulated
        return result

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_collective(op):
            return op(*args, **kwargs)
        call = Call(aten_operator(op), list(args), dict(kwargs))
        if "attention" in base_name(op) and (formula := call.operator.rule().formula):
            with self:
                return formula(call)
        if (result := self._rewrite(call)) is None:
            return op(*args, **kwargs)
        self._rewrote = True
        return result
