"""From a recorded case to a call that today's PyTorch can run on this device."""

from typing import Any

import torch

from orchestrator import notation
from orchestrator.engine.inputs.prepared_call import PreparedCall, prepare_call, with_torch_values
from orchestrator.engine.inputs.problems import prepare_problem
from orchestrator.operators.aten import find_operator
from orchestrator.operators.call import Call
from orchestrator.operators.migration import current_arguments, current_name
from orchestrator.operators.problems import catalog
from orchestrator.operators.problems.naming import BROKEN, problem_name
from orchestrator.operators.problems.problem import BrokenProblem
from orchestrator.records import Case


def require_planned(case: Case) -> None:
    """Raises for a problem that broke as it was planned. Its file might hang or kill this process too."""
    if problem_name(case.op) and (why := notation.parse(case.args)[1].get(BROKEN)):
        raise BrokenProblem(why)


def subject_of(name: str) -> Any:
    """Finds what `Backend.kernel` is given for an operator's name: an overload in `torch.ops`, or a problem."""
    return catalog.find(name) if problem_name(name) else find_operator(name).overload


def prepare(case: Case, device: torch.device) -> PreparedCall:
    if problem_name(case.op):
        return prepare_problem(case, device)
    positional, keywords = notation.parse(case.args)
    operator, positional = find_operator(current_name(case.op)), current_arguments(case.op, positional)
    return prepare_call(with_torch_values(Call(operator, positional, keywords), device), device)
