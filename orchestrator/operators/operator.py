"""What is computed: one protocol, and its form for an operator that PyTorch's dispatcher knows."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

import torch

from orchestrator.operators.permitted import refusal
from orchestrator.operators.problems.naming import problem_name
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload

if TYPE_CHECKING:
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


class AtenOperator:
    """An overload in `torch.ops`, whether PyTorch's own or one from `torch.library`."""

    def __init__(self, overload: OpOverload) -> None:
        self.overload = overload
        self.reference: Kernel = overload
        self.name, self.base_name = str(overload), torch_compat.base_name(overload)
        self.may_be_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.reshapes_in_place = torch.Tag.inplace_view in overload.tags
        schema = torch_compat.schema_of(overload)
        self.result_names = [result.name for result in schema.returns]
        self.parameters: Mapping[str, Parameter] = {
            found.name: Parameter(position, found.default_value, bool(found.alias_info and found.alias_info.is_write))
            for position, found in enumerate(schema.arguments)
        }

    def rule(self) -> "Rule":
        from orchestrator.operators.recipes import catalog  # The rules are written in terms of this module.

        return catalog.lookup(self.overload)


@cache
def aten_operator(overload: OpOverload) -> AtenOperator:
    return AtenOperator(overload)


def find_operator(name: str) -> AtenOperator:
    if why := refusal(name):
        raise NoSuchOperator(f"{name} is not allowed: {why}")
    namespace, packet, overload = name.split(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except (AttributeError, RuntimeError):
        found = None
    if not isinstance(found, OpOverload):
        hint = "" if namespace == "aten" else "; import the code that defines it with plugins=[...]"
        raise NoSuchOperator(f"torch {torch.__version__} has no operator {name}{hint}")
    return aten_operator(found)


def subject_of(name: str) -> Any:
    """What a backend is asked for a kernel of: an overload in `torch.ops`, or a problem."""
    if problem_name(name):
        from orchestrator.operators.problems import catalog  # Problems are written in terms of this module.

        return catalog.find(name)
    return find_operator(name).overload
