"""Arithmetic, comparisons and selections."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.common import require
from orchestrator.backends.triton.elementwise import elementwise, simple

Operand = Tensor | float


@triton.jit
def _add(x: tl.tensor, y: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return x + alpha * y


@elementwise("add.Tensor", "add.Scalar")
def add(self: Tensor, other: Operand, alpha: float = 1) -> tuple[Any, ...]:
    return _add, self, other, alpha


@elementwise("sub.Tensor", "sub.Scalar")
def sub(self: Tensor, other: Operand, alpha: float = 1) -> tuple[Any, ...]:
    return _add, self, other, -alpha


@elementwise("rsub.Tensor", "rsub.Scalar")
def rsub(self: Tensor, other: Operand, alpha: float = 1) -> tuple[Any, ...]:
    return _add, other, self, -alpha


@simple("mul.Tensor", "mul.Scalar")
@triton.jit
def _mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@simple("div.Tensor", "div.Scalar")
@triton.jit
def _div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y


@triton.jit
def _addcmul(x: tl.tensor, y: tl.tensor, z: tl.tensor, value: tl.tensor) -> tl.tensor:
    return x + value * y * z


@elementwise("addcmul")
def addcmul(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: float = 1) -> tuple[Any, ...]:
    return _addcmul, self, tensor1, tensor2, value


@elementwise("neg")
def neg(self: Tensor) -> tuple[Any, ...]:
    return _mul, self, -1


@elementwise("reciprocal")
def reciprocal(self: Tensor) -> tuple[Any, ...]:
    return _div, 1, self


@simple("abs")
@triton.jit
def _abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@simple("exp")
@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@simple("sqrt")
@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@simple("rsqrt")
@triton.jit
def _rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x)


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


@elementwise("clamp", "clamp_min")
def clamp(self: Tensor, min: float | None = None, max: float | None = None) -> tuple[Any, ...]:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    require(not (math.isnan(low) or math.isnan(high)), "NaN as a bound")
    return _clamp, self, low, high


@simple("where.self")
@triton.jit
def _where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0, x, y)


@elementwise("masked_fill.Scalar")
def masked_fill(self: Tensor, mask: Tensor, value: float) -> tuple[Any, ...]:
    return _where, mask, value, self


@simple("isnan", dtype=torch.bool)
@triton.jit
def _isnan(x: tl.tensor) -> tl.tensor:
    return x != x


@simple("isinf", dtype=torch.bool)
@triton.jit
def _isinf(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) == float("inf")
