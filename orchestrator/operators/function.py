"""A plain Python function as the reference.

One call of it shows whether it is one aten operator under another name, as `torch.softmax` is. If so, it gets that
operator's recipe and check. Any other function is a problem.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from orchestrator.errors import UserError
from orchestrator.notation import TensorSpec
from orchestrator.operators.aten import aten_operator
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.draw import Draw
from orchestrator.operators.operator import Kernel, Parameter
from orchestrator.operators.plain import PlainOperator
from orchestrator.operators.rules import Check, Rule
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload


@dataclass(frozen=True)
class FunctionOperator(PlainOperator):
    reference: Kernel
    name: str
    parameters: Mapping[str, Parameter]
    known_rule: Rule
    may_be_random: bool = True
    reshapes_in_place: bool = False

    @property
    def base_name(self) -> str:
        return self.name.split(".")[-2]

    def rule(self) -> Rule:
        return self.known_rule

    @classmethod
    def of(cls, function: Kernel, positional: int, keywords: Sequence[str]) -> "FunctionOperator":
        """What is known before it has been called with this many positional arguments and these keywords."""
        names = positional_names(function, positional)
        parameters = {name: Parameter(position) for position, name in enumerate([*names, *keywords])}
        return cls(function, f"function.{getattr(function, '__name__', 'reference')}.default", parameters, Rule())

    def as_one_operator(self, call: Call) -> "FunctionOperator | None":
        """Makes the call. If that was a single call of an operator, it gives the function with that operator's rule."""
        inputs = list(call.leaves(Tensor))
        before = [(tensor.clone(), torch_compat.version_of(tensor)) for _, tensor in inputs]
        with _Trace() as trace:
            result = call.run(self.reference)
        if (only := trace.only_call([tensor for _, tensor in inputs], result)) is None:
            return None
        written = {name for (name, tensor), was in zip(inputs, before, strict=True) if _was_written(tensor, *was)}
        require_comparable(result, written)
        parameters = {name: replace(found, written=name in written) for name, found in self.parameters.items()}
        rule = _borrowed_rule(only, [name for name, _ in inputs])
        return replace(self, name=only.call.operator.name, parameters=parameters, known_rule=rule)


@dataclass(frozen=True)
class _Input:
    """Stands for one of the function's tensors, by its place among them."""

    index: int


@dataclass(frozen=True)
class _OnlyCall:
    call: Call  # Its tensors are `_Input`s.
    returned_whole: bool  # `F.layer_norm` returns one of its operator's three outputs.

    def within(self, outer: Call) -> Call:
        tensors = [tensor for kind in (Tensor, TensorSpec) for _, tensor in outer.leaves(kind)]
        return self.call.map(_Input, lambda found: tensors[found.index])


class _Trace(torch_compat.OperatorObserver):
    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self._last: tuple[Call, Any] | None = None

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        # `F.batch_norm` makes a buffer that it never uses.
        if not op.is_view and torch_compat.base_name(op) != "empty":
            self._count += 1
            self._last = Call(aten_operator(op), list(args), kwargs), result
        return result

    def only_call(self, inputs: list[Tensor], returned: Any) -> _OnlyCall | None:
        """The one operator call that the function made, if it passed its own tensors and returned what came back."""
        if self._count != 1 or self._last is None:
            return None
        call, result = self._last
        places = {id(tensor): _Input(index) for index, tensor in enumerate(inputs)}
        ours, theirs = ([id(value) for value in flatten(found)] for found in (returned, result))
        if not (all(id(tensor) in places for _, tensor in call.leaves(Tensor)) and set(ours) <= set(theirs)):
            return None
        return _OnlyCall(call.map(Tensor, lambda tensor: places[id(tensor)]), ours == theirs)


def _borrowed_rule(only: _OnlyCall, names: list[str]) -> Rule:
    """The operator's rule, translated to the function's arguments. `names` has the parameter of each tensor."""
    rule = only.call.operator.rule()

    def renamed(parameters: Any) -> list[str]:
        return [names[found.index] for name, found in only.call.leaves(_Input) if name in parameters]

    def translated(function: Callable[..., Any] | None) -> Any:
        return function and (lambda call, *rest: function(only.within(call), *rest))

    def fill(draw: Draw) -> None:
        if rule.fill:
            inner = draw.for_call(only.within(draw.call))
            rule.fill(inner)
            draw.guessed_integers |= inner.guessed_integers

    fields: dict[str, Any] = {name: renamed(getattr(rule, name)) for name in ("scratch", "unread", "gathered")}
    fields |= {name: translated(getattr(rule, name)) for name in ("rounds", "flops", "ignored", "any_shape", "observe")}
    borrowed = replace(rule, fill=fill, adapt=None, mutates=None, formula=None, operator_call=only.within, **fields)
    if only.returned_whole:
        return borrowed
    check = Check.EXACT if rule.check is Check.TIES else rule.check
    return replace(borrowed, check=check, ignored=None, observe=None, statistics=(), any_shape=None)


def _was_written(tensor: Tensor, before: Tensor, version: int) -> bool:
    """Batch norm and Triton kernels write without moving the version counter, and a write may change no value."""
    unchanged = (tensor == before) | ((tensor != tensor) & (before != before))
    return torch_compat.version_of(tensor) != version or not unchanged.all()


def require_comparable(result: Any, written: set[str]) -> None:
    outputs = [value for value in flatten(result) if value is not None]
    if not (outputs or written):
        raise UserError("The reference returned nothing and changed no argument, so there is nothing to compare.")
    for value in outputs:
        if not isinstance(value, Tensor | bool | int | float):
            kind = type(value).__name__
            raise UserError(f"The reference returned a {kind}. Return tensors or numbers, alone or in a tuple or list.")


def positional_names(function: Kernel, count: int) -> list[str]:
    try:
        found = inspect.signature(function).parameters.values()
        names = [one.name for one in found if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):  # Built-in functions have no signature.
        names = []
    return [names[at] if at < len(names) else f"args[{at}]" for at in range(count)]
