"""PyTorch's type promotion: the dtype of an elementwise operator's result, and the one that its inputs are read as."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.backends.triton.lib.common import FLOATS, require

Operand = Tensor | float

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_COMPUTABLE = (*FLOATS, *INTEGERS, torch.bool)


class Types(NamedTuple):
    result: torch.dtype
    operands: torch.dtype  # Every input is converted to this. Half types are then widened to f32 to compute.


TypeRule = Callable[[Sequence[Operand]], Types]


def category(dtype: torch.dtype) -> int:
    """Bools rank below integers, and those below floats."""
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def promoted(inputs: Sequence[Operand]) -> torch.dtype:
    """Tensors with dimensions decide. 0-d tensors, and after them numbers, count only if of a higher category."""
    require(all(isinstance(value, Tensor | int | float) for value in inputs), "complex scalars")
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    for tensor in tensors:
        require(tensor.dtype in _COMPUTABLE, f"{tensor.dtype} tensors")
    groups = (
        [tensor.dtype for tensor in tensors if tensor.dim()],
        [tensor.dtype for tensor in tensors if not tensor.dim()],
        [_dtype_of_number(value) for value in inputs if not isinstance(value, Tensor)],
    )
    dtype = max((reduce(_holding_both, group) for group in groups if group), key=category)
    require(dtype in _COMPUTABLE, f"{dtype} results")
    return dtype


def _dtype_of_number(number: float) -> torch.dtype:
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else torch.int64


def _holding_both(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    """As `torch.promote_types`, which is an operator, and so would count as work left to PyTorch."""
    if {one, other} == {torch.float16, torch.bfloat16}:
        return torch.float32
    if {one, other} == {torch.uint8, torch.int8}:
        return torch.int16
    return max(one, other, key=lambda dtype: (category(dtype), dtype.itemsize))


def computing(dtype: torch.dtype) -> Types:
    """Floats are computed in f32, and rounded once."""
    require(dtype in _COMPUTABLE, f"{dtype} results")
    return Types(dtype, torch.float32 if dtype.is_floating_point else dtype)


def any_type(inputs: Sequence[Operand]) -> Types:
    return computing(promoted(inputs))


def without_bools(inputs: Sequence[Operand]) -> Types:
    require(not any(isinstance(value, Tensor) and value.dtype is torch.bool for value in inputs), "bools")
    return any_type(inputs)


def floats_only(inputs: Sequence[Operand]) -> Types:
    require(any(isinstance(value, Tensor) and value.is_floating_point() for value in inputs), "integers alone")
    return any_type(inputs)


def integers_only(inputs: Sequence[Operand]) -> Types:
    """Bools count as integers here."""
    require(not promoted(inputs).is_floating_point, "floats")
    return any_type(inputs)


def to_float(inputs: Sequence[Operand]) -> Types:
    """For operators such as `div` and `exp`, which give floats even for integers."""
    return any_type([*inputs, 0.0])


def to_bool(inputs: Sequence[Operand]) -> Types:
    """Eager rounds both sides to their common type before it compares them, so that an f16 0.1 equals 0.1."""
    return Types(torch.bool, promoted(inputs))
