"""The `Operator` protocol: what a case computes, be it an aten operator, a function or a problem."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload

if TYPE_CHECKING:  # A rule's recipes take calls, and a call holds its operator.
    from orchestrator.operators.rules import Rule

Kernel = Callable[..., Any]
# Held while `apply` has kernels in eager's place. PyTorch has one table of them for the whole process.
EAGER_REPLACED = threading.Lock()


class NoSuchOperator(LookupError):
    pass


@dataclass(frozen=True)
class Parameter:
    position: int
    default: Any = None
    written: bool = False


@cache
def parameters_of(overload: OpOverload) -> Mapping[str, Parameter]:
    """The parameters in an overload's schema, by name."""
    return {
        found.name: Parameter(position, found.default_value, bool(found.alias_info and found.alias_info.is_write))
        for position, found in enumerate(torch_compat.schema_of(overload).arguments)
    }


class Operator(Protocol):
    """The reference of a case, with what the check has to know of it before it runs."""

    @property
    def name(self) -> str:
        """Such as `aten.add_.Tensor`."""

    @property
    def base_name(self) -> str:
        """Such as `add_`."""

    @property
    def reference(self) -> Kernel: ...

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    @property
    def may_be_random(self) -> bool: ...

    @property
    def reshapes_in_place(self) -> bool:
        """Whether it changes the shape or strides of an input, and moves no data."""

    def rule(self) -> "Rule": ...
