"""An operator and its arguments, reachable by position and by the names in its schema."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from orchestrator.operators.permitted import refusal


class NoSuchOperator(LookupError):
    pass


@dataclass
class Call:
    """Its tensors are `TensorSpec`s while a case is being prepared, and real ones afterwards."""

    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]

    def __contains__(self, name: str) -> bool:
        return name in parameters(self.op)

    def __getitem__(self, name: str) -> Any:
        position, parameter = parameters(self.op)[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, parameter.default_value)

    def __setitem__(self, name: str, value: Any) -> None:
        position, _ = parameters(self.op)[name]
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value

    def get(self, name: str) -> Any:
        return self[name] if name in self else None  # noqa: SIM401

    def leaves(self, kind: type) -> Iterator[tuple[str, Any]]:
        """Every value of a kind, in lists too, with its parameter's name. `map` visits them in the same order."""
        for name, value in (*zip(parameters(self.op), self.args, strict=False), *self.kwargs.items()):
            if isinstance(value, kind):
                yield name, value
            elif type(value) is list:
                yield from ((name, leaf) for leaf in flatten(value) if isinstance(leaf, kind))

    def map(self, kind: type, change: Callable[[Any], Any]) -> "Call":
        args = _mapped(self.args, kind, change)
        return Call(self.op, args, {name: _mapped(value, kind, change) for name, value in self.kwargs.items()})

    def run(self, kernel: Callable[..., Any]) -> Any:
        return kernel(*self.args, **self.kwargs)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    # Not a closure: one that calls itself is a reference cycle, and would keep tensors alive until a collection.
    if isinstance(value, kind):
        return change(value)
    return [_mapped(item, kind, change) for item in value] if type(value) is list else value


def flatten(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in (flatten(item) if isinstance(item, list | tuple) else (item,))]
    return [value]


@cache
def parameters(op: OpOverload) -> dict[str, tuple[int, torch.Argument]]:
    return {parameter.name: (position, parameter) for position, parameter in enumerate(op._schema.arguments)}


def find_operator(name: str) -> OpOverload:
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
    return found
