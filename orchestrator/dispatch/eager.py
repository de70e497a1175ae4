"""PyTorch's own kernel for an operator, callable after another has been registered over it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload

_NUMBERS = (bool, int, float, complex)
_TENSOR_TYPES = ("Tensor", "Optional[Tensor]")
_UNSIGNED = 2**63  # PyTorch wraps an integer from this one on as uint64.


class EagerKernel:
    def __init__(self, op: OpOverload, dispatch_key: str) -> None:
        self._call_boxed = torch.library.get_kernel(op, dispatch_key).call_boxed
        self._keys = torch.DispatchKeySet(getattr(torch.DispatchKey, dispatch_key))
        arguments = torch_compat.schema_of(op).arguments
        self._tensor_positions = {at for at, one in enumerate(arguments) if str(one.real_type) in _TENSOR_TYPES}
        self._templates = _wrapped_templates()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In `x * 2` PyTorch wraps the 2 as a tensor. A Python kernel gets the plain number, and must wrap it again."""
        tensors = self._tensor_positions
        wrapped = [self._wrap(one) if at in tensors and type(one) in _NUMBERS else one for at, one in enumerate(args)]
        return self._call_boxed(self._keys, *wrapped, **kwargs)

    def _wrap(self, number: Any) -> Tensor:
        template = self._templates["unsigned" if type(number) is int and number >= _UNSIGNED else type(number)]
        with torch_compat.without_modes():
            return template.detach().set_(torch.tensor(number, dtype=template.dtype, device="cpu"))  # type: ignore[call-overload]


@cache
def _wrapped_templates() -> dict[object, Tensor]:
    """Made beforehand, since that takes autograd, which is switched off inside a kernel."""
    numbers = {kind: kind(1) for kind in _NUMBERS} | {"unsigned": _UNSIGNED}
    return {kind: torch_compat.wrapped_number(number) for kind, number in numbers.items()}
