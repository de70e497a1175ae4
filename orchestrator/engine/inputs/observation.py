"""What calling a problem's reference shows of it: its results, its costs, what it writes, and whether it repeats."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.dataflow import name_of
from orchestrator.engine.inputs.operands import Operands
from orchestrator.operators import cost
from orchestrator.operators.call import flatten
from orchestrator.operators.operator import Kernel
from orchestrator.operators.problems.gradients import Differentiation, can_have_gradient, is_tracked
from orchestrator.operators.problems.problem import BrokenProblem
from orchestrator.platform import torch_compat

_ROUNDINGS = 4  # Two results that differ by no more than this many, on the whole, are the same.
_ANOTHER_RESULT = 0.25  # Of a result's size. The order of atomic additions does not move it so far.


@dataclass(frozen=True)
class Observation:
    outputs: list[Any]
    gradients: list[Tensor | None]
    operators: set[str]
    flops: int
    bus_bytes: float
    is_lone: bool = False  # Whether the result was one value, and no sequence.

    @classmethod
    def of(cls, reference: Kernel, args: list[Any], how: Differentiation | None, costs: bool = True) -> "Observation":
        with _Tally(costs) as tally, torch.set_grad_enabled(bool(how)):
            if not how:
                result = reference(*args)
                is_lone = not isinstance(result, list | tuple)
                return cls(flatten(result), [], tally.operators, tally.flops, tally.bus_bytes, is_lone)
            outputs, leaves = how.forward(reference, args)
            if not (roots := list(filter(is_tracked, outputs))):
                raise BrokenProblem("it has backward set, and none of its outputs has a gradient")
            gradients = torch.autograd.grad(roots, leaves, list(map(torch.ones_like, roots)), allow_unused=True)
        return cls(outputs, list(gradients), tally.operators, tally.flops, tally.bus_bytes)


class _Tally(torch_compat.OperatorObserver):
    """The operators that are called, and the FLOPs of the matrix products, convolutions and attention among them."""

    def __init__(self, count_flops: bool) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self.operators, self.flops, self.bus_bytes = set[str](), 0, 0.0
        self._formulas = flop_registry if count_flops else {}

    def handle(self, op: torch_compat.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.operators.add(name_of(op))
        if torch_compat.is_collective(op):
            self.bus_bytes += cost.bus_bytes(name_of(op), [*args, result], torch_compat.group_size(args))
        if formula := self._formulas.get(op.overloadpacket):
            try:
                self.flops += int(formula(*args, **kwargs, out_val=result))
            except AssertionError:  # Some of them know only the most usual shapes.
                self._formulas, self.flops = {}, 0
        return result


def changed_inputs(before: Operands, after: Operands) -> set[str]:
    """Names the inputs whose values or version counters changed. A write may change only one of the two."""
    fresh, used = ([torch_compat.version_of(one) for _, one in side.bind().leaves(Tensor)] for side in (before, after))
    return {
        slot.name
        for slot, was, now in zip(after.slots, fresh, used, strict=True)
        if was != now or not torch.equal(before.bytes_of(slot), after.bytes_of(slot))
    }


def random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def is_random(seen: Observation, untouched: Operands, drew: bool) -> bool:
    """Calls the reference again. What it draws may not reach its result, as a long LSTM's first state does not."""
    call = untouched.bind()
    pairs = zip(seen.outputs, flatten(call.run(call.op)), strict=True)
    floats = [(one.detach(), other) for one, other in pairs if isinstance(one, Tensor) and can_have_gradient(one)]
    changes = [(_change(one, other), torch.finfo(one.dtype).eps) for one, other in floats]
    if not drew and any(change > _ANOTHER_RESULT for change, _ in changes):
        raise BrokenProblem("the reference gives another result when it is called again, so it keeps state")
    are_all_floats = len(floats) == len(seen.outputs)
    return drew and not (are_all_floats and all(change <= _ROUNDINGS * eps for change, eps in changes))


def _change(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    return 0.0 if torch.equal(first, second) else float((first - second).norm() / first.norm())
