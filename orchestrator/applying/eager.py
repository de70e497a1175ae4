"""PyTorch's own kernel for an operator, callable after another has been registered over it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orchestrator import compat
from orchestrator.compat import OpOverload

_NUMBERS = (bool, int, float, complex)


class EagerKernel:
    def __init__(self, op: OpOverload, dispatch_key: str) -> None:
        self._call_boxed = torch.library.get_kernel(op, dispatch_key).call_boxed
        self._keys = torch.DispatchKeySet(getattr(torch.DispatchKey, dispatch_key))
        arguments = compat.schema_of(op).arguments
        self._tensor_positions = [at for at, argument in enumerate(arguments) if str(argument.type) == "Tensor"]
        # Made now, since it takes autograd, which is switched off inside a kernel.
        self._wrapped = {kind: compat.wrapped_number(kind(1)) for kind in _NUMBERS}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.for_numbers_of(args)(*args, **kwargs)

    def for_numbers_of(self, example: tuple[Any, ...]) -> Callable[..., Any]:
        """For calls with the same numbers as this one.

        In `x * 2` PyTorch wraps the 2 as a tensor. A Python kernel gets the plain number, and must wrap it again.
        """
        call_boxed, keys = self._call_boxed, self._keys
        positions = [at for at in self._tensor_positions if at < len(example) and type(example[at]) in _NUMBERS]
        wrapped = {at: self._wrap(example[at]) for at in positions}

        def plain(*args: Any, **kwargs: Any) -> Any:
            return call_boxed(keys, *args, **kwargs)

        def with_numbers(*args: Any, **kwargs: Any) -> Any:
            return call_boxed(keys, *(wrapped.get(at, value) for at, value in enumerate(args)), **kwargs)

        return with_numbers if wrapped else plain

    def _wrap(self, number: complex) -> Tensor:
        like = self._wrapped[type(number)]
        return like.detach().set_(torch.tensor(number, dtype=like.dtype, device="cpu"))  # type: ignore[call-overload]
