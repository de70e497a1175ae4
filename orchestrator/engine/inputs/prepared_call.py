"""A call whose tensors are still `TensorSpec`s, with its rule and the arguments that it writes."""

import math
import re
from dataclasses import dataclass, replace

import torch

from orchestrator.notation import Symbol, TensorSpec
from orchestrator.operators.call import Call
from orchestrator.operators.rules import Rule
from orchestrator.operators.specs import torch_value

_GPU = re.compile(r"cuda(:\d+)?")
# Operators with one of these arguments make a tensor of that size, however small their inputs are.
_SIZES = ("size", "input_sizes", "input_size")


@dataclass(frozen=True)
class PreparedCall:
    call: Call  # of TensorSpecs
    rule: Rule
    written: frozenset[str]  # the arguments that the operator may change
    adaptation: str | None
    reshapes_inputs: bool
    turn: int | None = None  # Of many cases that share the later rounds, each gets one of them in turn.
    may_decline: bool = False  # Whether a candidate that refuses a set of special values is checked on the others.

    def completed(self) -> "PreparedCall":
        """Finds out what a pending operator has left open, which takes as much memory as a call."""
        call = self.call.operator.complete(self.call)
        rule = call.operator.rule()
        return replace(self, call=call, rule=rule, written=_written(call, rule))

    @property
    def input_bytes(self) -> int:
        return sum(spec.span * spec.itemsize for _, spec in self.call.leaves(TensorSpec))

    @property
    def has_values(self) -> bool:
        """Whether the row gives its tensors' values, and so leaves nothing to draw."""
        return any(spec.data is not None for _, spec in self.call.leaves(TensorSpec))

    @property
    def elements(self) -> int:
        """Of the largest tensor that the arguments tell of."""
        sizes = [self.call[name] for name in _SIZES if isinstance(self.call.get(name), list)]
        return max([spec.numel for _, spec in self.call.leaves(TensorSpec)] + [math.prod(s) for s in sizes], default=0)

    @property
    def visits(self) -> int:
        """Roughly how many elements a kernel goes through: an embedding reads a whole row for each index."""
        table, indices = self.call.get("weight"), self.call.get("indices")
        if isinstance(table, TensorSpec) and isinstance(indices, TensorSpec):
            return max(self.elements, indices.numel * math.prod(table.shape[1:]))
        return self.elements


def with_torch_values(call: Call, device: torch.device) -> Call:
    """Replaces the notation's names of dtypes, layouts and devices. A recorded GPU stands for this device."""
    call = call.map(Symbol, lambda symbol: torch_value(symbol.name))
    if isinstance(recorded := call.get("device"), str):
        call["device"] = device if _GPU.fullmatch(recorded) else torch.device(recorded)
    return call


def prepare_call(call: Call, device: torch.device) -> PreparedCall:
    operator = call.operator
    rule = operator.rule()
    adaptation = rule.adapt(call, device) if rule.adapt else None
    written = _written(call, rule)
    return PreparedCall(call, rule, written, adaptation, operator.reshapes_in_place or "out" in written)


def _written(call: Call, rule: Rule) -> frozenset[str]:
    declared = [name for name, parameter in call.operator.parameters.items() if parameter.written]
    undeclared = rule.mutates(call) if rule.mutates else ()
    return frozenset([*declared, *undeclared, *rule.scratch])
