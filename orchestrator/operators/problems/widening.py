"""Runs a chain of operators in a wider precision throughout, even where its code casts to a narrow one."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.operators.call import mapped
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, schema_of


class Widened(OperatorObserver):
    """Types of one byte stay, since a cast to one of them is what a quantising reference computes."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.view.dtype:
            if self._dtype in (args[0].dtype, self._wider(args[1])) and args[0].dtype is not args[1]:
                raise TypeError("the reference works on the bits of a float, which differ in a wider type")
            return op(*args, **kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        args, kwargs = mapped((args, kwargs), torch.dtype, self._wider)
        if schema_of(op).is_mutable:  # A write to a widened copy of a module's own tensor would be lost.
            return op(*args[:1], *mapped(args[1:], Tensor, self._widened), **kwargs)
        args, kwargs = mapped((args, kwargs), Tensor, self._widened)
        return mapped(op(*args, **kwargs), Tensor, self._widened)

    def _wider(self, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_complex:
            return torch.promote_types(dtype, self._dtype.to_complex())
        return self._dtype if dtype.is_floating_point and 1 < dtype.itemsize < self._dtype.itemsize else dtype

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor if (dtype := self._wider(tensor.dtype)) is tensor.dtype else tensor.to(dtype)
