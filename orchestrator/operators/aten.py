"""Operators that PyTorch's dispatcher knows."""

from functools import cache

import torch

from orchestrator.operators.operator import Kernel, NoSuchOperator, parameters_of
from orchestrator.operators.permitted import refusal
from orchestrator.operators.plain import PlainOperator
from orchestrator.operators.recipes import catalog
from orchestrator.operators.rules import Rule
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload


class AtenOperator(PlainOperator):
    """An overload in `torch.ops`, whether PyTorch's own or one from `torch.library`."""

    def __init__(self, overload: OpOverload) -> None:
        self.overload = overload
        self.reference: Kernel = overload
        self.name, self.base_name = str(overload), torch_compat.base_name(overload)
        self.reference_source = f"torch.ops.{overload}"
        self.may_be_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.reshapes_in_place = torch.Tag.inplace_view in overload.tags
        self.parameters = parameters_of(overload)

    def rule(self) -> Rule:
        return catalog.lookup(self.overload)


@cache
def aten_operator(overload: OpOverload) -> AtenOperator:
    return AtenOperator(overload)


def find_operator(name: str) -> AtenOperator:
    """Finds an overload by its full name, such as `aten.add.Tensor`."""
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
