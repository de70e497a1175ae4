"""Comparisons, and logical and bitwise operators."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.lib.formulas import elementwise, simple
from orchestrator.backends.triton.lib.promotion import integers_only, to_bool

_predicate = partial(simple, types=to_bool, in_place=False)


@_predicate("eq.Tensor", "eq.Scalar")
@triton.jit
def _equal(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x == y


@_predicate("ne.Tensor", "ne.Scalar")
@triton.jit
def _unequal(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x != y


@_predicate("lt.Tensor", "lt.Scalar")
@triton.jit
def _less(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x < y


@_predicate("le.Tensor", "le.Scalar")
@triton.jit
def _at_most(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x <= y


@_predicate("gt.Tensor", "gt.Scalar")
@triton.jit
def _greater(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x > y


@_predicate("ge.Tensor", "ge.Scalar")
@triton.jit
def _at_least(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x >= y


@_predicate("isnan")
@triton.jit
def _isnan(x: tl.tensor) -> tl.tensor:
    return x != x


@_predicate("isinf")
@triton.jit
def _isinf(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) == float("inf")


@_predicate("logical_not")
@triton.jit
def _logical_not(x: tl.tensor) -> tl.tensor:
    return x == 0


@simple("logical_and", types=to_bool)
@triton.jit
def _logical_and(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x != 0) & (y != 0)


@simple("logical_or", types=to_bool)
@triton.jit
def _logical_or(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x != 0) | (y != 0)


@simple("logical_xor", types=to_bool)
@triton.jit
def _logical_xor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x != 0) ^ (y != 0)


@simple("bitwise_and.Tensor", "bitwise_and.Scalar", types=integers_only, in_place=False)
@triton.jit
def _bitwise_and(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x & y


@simple("bitwise_or.Tensor", "bitwise_or.Scalar", types=integers_only, in_place=False)
@triton.jit
def _bitwise_or(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x | y


@simple("bitwise_xor.Tensor", "bitwise_xor.Scalar", types=integers_only, in_place=False)
@triton.jit
def _bitwise_xor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x ^ y


@elementwise("bitwise_not", types=integers_only, in_place=False)
def bitwise_not(self: Tensor) -> tuple[Any, ...]:
    return _bitwise_xor, self, True if self.dtype is torch.bool else -1
