"""Arithmetic and selections."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.launch.aliasing import SELF_ELEMENTWISE
from orchestrator.backends.triton.lib.bits import require_fits
from orchestrator.backends.triton.lib.common import implements, require
from orchestrator.backends.triton.lib.elementwise import apply
from orchestrator.backends.triton.lib.formulas import elementwise, simple
from orchestrator.backends.triton.lib.promotion import (
    INTEGERS,
    Operand,
    any_type,
    computing,
    integers_only,
    promoted,
    to_float,
    without_bools,
)


@triton.jit
def _add(x: tl.tensor, y: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return x + alpha * y


@elementwise("add.Tensor", "add.Scalar", types=any_type)
def add(self: Tensor, other: Operand, alpha: float = 1) -> tuple[Any, ...]:
    return _add, self, other, bool(alpha) if promoted([self, other]) is torch.bool else alpha  # Bools stay bools.


@elementwise("sub.Tensor", "sub.Scalar", types=without_bools)
def sub(self: Tensor, other: Operand, alpha: float = 1) -> tuple[Any, ...]:
    return _add, self, other, -alpha


@elementwise("rsub.Tensor", "rsub.Scalar", types=without_bools)
def rsub(self: Tensor, other: Operand, alpha: float = 1) -> tuple[Any, ...]:
    return _add, other, self, -alpha


@simple("mul.Tensor", "mul.Scalar", types=any_type)
@triton.jit
def _mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@simple("div.Tensor", "div.Scalar", types=to_float)
@triton.jit
def _div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y


@triton.jit
def _addcmul(x: tl.tensor, y: tl.tensor, z: tl.tensor, value: tl.tensor) -> tl.tensor:
    return x + value * y * z


@elementwise("addcmul")
def addcmul(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: float = 1) -> tuple[Any, ...]:
    return _addcmul, self, tensor1, tensor2, value


@elementwise("neg", types=without_bools)
def neg(self: Tensor) -> tuple[Any, ...]:
    return _mul, self, -1


@elementwise("reciprocal", types=to_float)
def reciprocal(self: Tensor) -> tuple[Any, ...]:
    return _div, 1, self


@simple("abs", types=any_type)
@triton.jit
def _abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@simple("exp", types=to_float)
@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@simple("sqrt", types=to_float)
@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@simple("rsqrt", types=to_float)
@triton.jit
def _rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x)


@simple("sin", types=to_float, in_place=False)
@triton.jit
def _sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x)


@simple("cos", types=to_float, in_place=False)
@triton.jit
def _cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x)


@simple("erf", types=to_float, in_place=False)
@triton.jit
def _erf(x: tl.tensor) -> tl.tensor:
    return tl.erf(x)


@simple("sgn", types=any_type, in_place=False)
@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@simple("floor_divide", types=integers_only, in_place=False)
@triton.jit
def _floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    truncated = x // y  # Triton rounds towards zero.
    return truncated - ((truncated * y != x) & ((x < 0) != (y < 0))).to(x.dtype)


@triton.jit
def _square(x: tl.tensor) -> tl.tensor:
    return x * x


@triton.jit
def _cube(x: tl.tensor) -> tl.tensor:
    return x * x * x


@elementwise("pow.Tensor_Scalar")
def power(self: Tensor, exponent: float) -> tuple[Any, ...]:
    forms = {1: (_mul, self, 1), 2: (_square, self), 3: (_cube, self), 0.5: (_sqrt, self), -1: (_div, 1, self)}
    require(exponent in forms, f"the exponent {exponent}")
    return forms[exponent]


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    x = tl.where(x < low, low, x)  # comparisons, unlike tl.minimum and tl.maximum, let NaN through
    return tl.where(x > high, high, x)


@elementwise("clamp", "clamp_min", types=any_type)
def clamp(self: Tensor, min: float | None = None, max: float | None = None) -> tuple[Any, ...]:
    bounds = [bound for bound in (min, max) if bound is not None]
    lowest, highest = -math.inf, math.inf
    if not promoted([self, *bounds]).is_floating_point:
        require(self.dtype in INTEGERS, "bools")
        lowest, highest = torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max
    require(all(lowest <= bound <= highest for bound in bounds), "a bound that is NaN or out of range")
    return _clamp, self, lowest if min is None else min, highest if max is None else max


@simple("minimum", types=any_type)
@triton.jit
def _minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@simple("maximum", types=any_type)
@triton.jit
def _maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def _where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0, x, y)


@elementwise("where.self", types=any_type)
def where(condition: Tensor, self: Tensor, other: Tensor) -> tuple[Any, ...]:
    require(condition.dtype is torch.bool, "a condition that is not bool")
    return _where, condition, self, other


@implements("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(self: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Unlike an elementwise operator's result, eager's is contiguous, and of `self`'s dtype whatever the value's."""
    return _masked_fill_into(self.new_empty(torch.broadcast_tensors(self, mask)[0].shape), self, mask, value)


@implements("masked_fill_.Scalar", "masked_fill_.Tensor", writes=SELF_ELEMENTWISE)
def masked_fill_in_place(self: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return _masked_fill_into(self, self, mask, value)


def _masked_fill_into(out: Tensor, self: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require(mask.dtype is torch.bool, "a mask that is not bool")
    require(isinstance(value, Tensor | int | float), "complex scalars")
    if isinstance(value, Tensor):  # Eager reads it on the host, and raises if it does not fit. A kernel cannot.
        require(value.dtype is self.dtype, f"a {value.dtype} value for a {self.dtype} tensor, which it may overflow")
    elif self.dtype is not torch.bool:
        require_fits(value, self.dtype)
    return apply(_where, mask, value, self, out=out, read_as=computing(self.dtype).operands)
