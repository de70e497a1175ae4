"""A plain Python function as the reference.

It has no schema, so one call of it is observed: that shows which arguments it writes, and whether it is one aten
operator under another name, as `torch.softmax` is. If so, it gets that operator's recipe and check.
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
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.operator import Kernel, Parameter
from orchestrator.operators.plain import PlainOperator
from orchestrator.operators.rules import Check, Rule, always, general_rule
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OpOverload

# Common formulas for these subtract from 1, and so err near zero by as much as a trip through f16 would.
COARSE_NEAR_ZERO = {"tanh", "elu", "celu", "erf", "sin"}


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

    def observed(self, call: Call, given: Sequence[Tensor]) -> "FunctionOperator":
        """What one call adds to that. `given` are the user's own tensors, if there are any."""
        inputs = list(call.leaves(Tensor))
        before = [(tensor.clone(), torch_compat.version_of(tensor)) for _, tensor in inputs]
        with _Trace() as trace:
            result = call.run(self.reference)
        written = {name for (name, tensor), was in zip(inputs, before, strict=True) if _was_written(tensor, *was)}
        require_comparable(result, written)
        parameters = {name: replace(found, written=name in written) for name, found in self.parameters.items()}
        tensors = [tensor for _, tensor in inputs]
        if (only := trace.only_call(tensors, result)) is None:
            rule = general_rule(fill=_keeping_integers(given))
            if trace.names & COARSE_NEAR_ZERO:
                rule = replace(rule, rounds=always(Round.HUGE, Round.OFFSET))
            return replace(self, parameters=parameters, known_rule=rule)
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
        self.names: set[str] = set()  # Of the operators that were called.
        self._count = 0
        self._last: tuple[Call, Any] | None = None

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.names.add(torch_compat.base_name(op).removesuffix("_"))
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


def _keeping_integers(given: Sequence[Tensor]) -> Callable[[Draw], None]:
    """Integers and bools may be indices, lengths or masks, and only the given ones are known to be valid."""

    def fill(draw: Draw) -> None:
        for tensor, values in zip(draw.unfilled(), given, strict=False):
            if not (tensor.is_floating_point() or tensor.is_complex()):
                draw.assign(tensor, values)

    return fill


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
