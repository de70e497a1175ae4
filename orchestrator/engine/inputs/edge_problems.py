"""A problem's case from `suite=edge`. Planning has no values, so only here is it known whether the case is valid."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from orchestrator import notation
from orchestrator.engine.inputs.index_check import IndexCheck
from orchestrator.notation import TensorSpec
from orchestrator.operators import edges
from orchestrator.operators.call import Call
from orchestrator.operators.problems import naming
from orchestrator.operators.problems.problem import BrokenProblem, Instance
from orchestrator.records import Case


def is_derived(case: Case) -> bool:
    """Whether a failure of the reference is ours. Each problem's small case stays a failure, so a broken one shows."""
    return bool(naming.problem_name(case.op)) and notation.parse(case.args)[1].get(naming.EDGE, "small") != "small"


def observed_edge(observe: Callable[[Instance, Call], Call], instance: Instance, planned: Call, change: str) -> Call:
    if change in edges.GRADIENT_LAYOUTS:
        instance = replace(instance, gradient_layout=change)
    if change.endswith("broadcast") and (make := instance.own_inputs):
        instance = replace(instance, own_inputs=lambda: _broadcast(make(), planned))
    with IndexCheck():
        call = observe(instance, planned)
    for name, spec in call.leaves(TensorSpec) if change.endswith("expanded") else ():
        if call.operator.parameters[name].written and 0 in spec.strides:
            raise BrokenProblem(f"it writes '{name}', whose elements share memory")
    return call


def _broadcast(made: Mapping[str, Any], planned: Call) -> dict[str, Any]:
    shapes = {name: spec.shape for name, spec in planned.leaves(TensorSpec)}
    return {name: one.expand(shapes[name]) if isinstance(one, Tensor) else one for name, one in made.items()}
