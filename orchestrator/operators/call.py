"""An operator and its arguments, reachable by position and by the names of its parameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.notation import mapped
from orchestrator.operators.operator import Kernel, Operator


@dataclass
class Call:
    """Its tensors are `TensorSpec`s while a case is being prepared, and real ones afterwards."""

    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def op(self) -> Kernel:
        """The reference: an overload in `torch.ops`, or a function."""
        return self.operator.reference

    def __contains__(self, name: str) -> bool:
        return name in self.operator.parameters

    def __getitem__(self, name: str) -> Any:
        parameter = self.operator.parameters[name]
        if parameter.position < len(self.args):
            return self.args[parameter.position]
        return self.kwargs.get(name, parameter.default)

    def __setitem__(self, name: str, value: Any) -> None:
        position = self.operator.parameters[name].position
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value

    def get(self, name: str) -> Any:
        return self[name] if name in self else None  # noqa: SIM401

    def leaves(self, kind: type) -> Iterator[tuple[str, Any]]:
        """Every value of a kind, in containers too, with its parameter's name. `map` visits them in the same order."""
        for name, value in (*zip(self.operator.parameters, self.args, strict=False), *self.kwargs.items()):
            if isinstance(value, kind):
                yield name, value
            elif type(value) in _CONTAINERS:
                yield from ((name, leaf) for leaf in _contents(value) if isinstance(leaf, kind))

    def map(self, kind: type, change: Callable[[Any], Any]) -> "Call":
        return Call(self.operator, mapped(self.args, kind, change), mapped(self.kwargs, kind, change))

    def run(self, kernel: Kernel) -> Any:
        return kernel(*self.args, **self.kwargs)


_CONTAINERS = (list, tuple, dict)


def _contents(container: Any) -> list[Any]:
    items = container.values() if type(container) is dict else container
    return [leaf for item in items for leaf in (_contents(item) if type(item) in _CONTAINERS else (item,))]


def flatten(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in (flatten(item) if isinstance(item, list | tuple) else (item,))]
    return [value]
