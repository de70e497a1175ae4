"""Decorators that implement an elementwise operator from its formula for one element."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orchestrator.backends.triton.launch.aliasing import SELF_ELEMENTWISE
from orchestrator.backends.triton.lib.common import implements, require
from orchestrator.backends.triton.lib.elementwise import apply
from orchestrator.backends.triton.lib.promotion import TypeRule, category, floats_only

Translator = Callable[..., tuple[Any, ...]]


def elementwise(*ops: str, types: TypeRule = floats_only, in_place: bool = True) -> Callable[[Translator], Translator]:
    """Decorates a function that takes the operator's arguments, and returns a Triton formula followed by its inputs.

    With `in_place`, it serves the forms like `add_` too.
    """

    def register(translate: Translator) -> Translator:
        @functools.wraps(translate)
        def kernel(*args: Any, **kwargs: Any) -> Tensor:
            function, *inputs = translate(*args, **kwargs)
            found = types(inputs)
            return apply(function, *inputs, dtype=found.result, read_as=found.operands)

        def in_place_kernel(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            function, *inputs = translate(self, *args, **kwargs)
            found = types(inputs)
            require(category(found.result) <= category(self.dtype), f"a {found.result} result in place of {self.dtype}")
            return apply(function, *inputs, out=self, read_as=found.operands)

        for op in ops:
            name, dot, overload = op.partition(".")
            implements(op)(kernel)
            if in_place and hasattr(getattr(torch.ops.aten, f"{name}_", None), overload or "default"):
                implements(f"{name}_{dot}{overload}", writes=SELF_ELEMENTWISE)(in_place_kernel)
        return translate

    return register


def simple(*ops: str, types: TypeRule = floats_only, in_place: bool = True) -> Callable[[Any], Any]:
    """Decorates a Triton formula of the operator's arguments. If the schema has defaults, use `elementwise` instead."""

    def register(function: Any) -> Any:
        elementwise(*ops, types=types, in_place=in_place)(lambda *args, **kwargs: (function, *args, *kwargs.values()))
        return function

    return register
