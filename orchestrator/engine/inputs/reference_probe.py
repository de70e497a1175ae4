"""Runs a reference once, and notes what it did and any sign that it was not written for those arguments."""

import math
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.arguments import Arguments
from orchestrator.engine.inputs.dataflow import name_of
from orchestrator.engine.inputs.floats.domains import MASKED
from orchestrator.engine.inputs.integers.uses import COMPARISONS, ReferenceTrace, trace
from orchestrator.engine.inputs.observation import random_state
from orchestrator.operators import scalars
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.edges import Shape
from orchestrator.platform.torch_compat import OpOverload

_SLIDING = re.compile("convolution|pool|unfold|im2col")
_DIVERGING = 1e6  # Times the given call's result, as in a recurrence whose keys are no longer normalised.


@dataclass(frozen=True)
class Trial:
    """A call that the reference took."""

    outputs: list[Shape]
    calls: list[tuple[OpOverload, list[Any], int]]
    oddities: set[Any]
    norms: list[float]  # Of each output, with weights that tell its elements apart.
    dtypes: list[torch.dtype]
    trace: ReferenceTrace

    @property
    def compares(self) -> bool:
        """Whether the reference compares tensors, as it does to make a mask. Tests for infinity do not count."""
        return any(name_of(op) in COMPARISONS and math.inf not in plain for op, plain, _ in self.calls)

    def slides_by(self, number: int) -> bool:
        """Whether a convolution or pool takes it as a size, stride or padding. It checks that against its input."""
        return any(_SLIDING.search(name_of(op)) and number in plain for op, plain, _ in self.calls)

    def is_as_sound_as(self, own: "Trial") -> bool:
        diverges = max(self.norms, default=0) > _DIVERGING * max([*own.norms, 1])
        return self.oddities <= own.oddities and not diverges


class _Probe(scalars.CallLog):
    """Watches a call of the reference for signs that it was not written for these arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.oddities = set[Any]()

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().handle(op, args, kwargs)
        if op is torch.ops.aten.cat.default and len(args[0]) == 2:
            if args[0][0].shape[-1] - args[0][1].shape[-1] in (1, -1) and result.shape[:-1] == args[0][0].shape[:-1]:
                self.oddities.add("a rotary embedding of an odd width")
        elif op is torch.ops.aten.topk.default and result[0].is_floating_point() and (result[0] <= MASKED).any():
            self.oddities.add("a masked score among the best")
        elif name_of(op).startswith("_scaled_dot_product"):  # Its scores are its work, and a kernel may store them.
            _, plain, made = self.calls.pop()
            self.calls.append((op, plain, made + math.prod(args[0].shape[:-1]) * args[1].shape[-2]))
        return result


def probe_reference(call: Call, arguments: Arguments) -> Trial | None:
    state = random_state(arguments.device)
    with warnings.catch_warnings(action="ignore"), _Probe() as probe:
        found = trace(call, may_be_opaque=True)
    if not found:
        return None
    outputs = [one for one in flatten(found.result) if isinstance(one, Tensor)]
    oddities = probe.oddities | found.hazards
    oddities |= set() if all(one.numel() for one in outputs) else {"an empty output"}
    oddities |= set() if torch.equal(state, random_state(arguments.device)) else {"random numbers"}
    # An input that goes unused has no gradient, where a kernel would give zeros.
    oddities |= {("unread", at) for at, use in found.uses.items() if arguments.backward and not use.is_read}
    norms = list(map(_weighted_norm, outputs))
    return Trial(
        [tuple(one.shape) for one in outputs],
        probe.calls,
        oddities,
        norms,
        [one.dtype for one in outputs],
        replace(found, result=None),
    )


def _weighted_norm(output: Tensor) -> float:
    values = (output.view(torch.uint8) if output.itemsize == 1 else output).detach().flatten().abs().float()
    weights = torch.arange(len(values), device=values.device).remainder_(97)
    return float((values.nan_to_num_(0.0, 0.0, 0.0) * (weights + 1)).norm())
