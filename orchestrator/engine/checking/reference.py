"""What the reference's first call tells of a case."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orchestrator.engine.checking import structure
from orchestrator.engine.checking.guard import CandidateGuard
from orchestrator.engine.checking.structure import FinishedCall, OutputKind
from orchestrator.engine.checking.verdict import BLAME_REFERENCE
from orchestrator.engine.inputs.observation import random_state
from orchestrator.engine.inputs.operands import Operands
from orchestrator.operators import cost
from orchestrator.operators.operator import Cost
from orchestrator.operators.rules import Check
from orchestrator.platform.gpu_lease import LEASE


@dataclass(frozen=True)
class ReferenceFacts:
    check: Check  # The rule's own, unless the call turned out to draw random numbers.
    is_view: bool
    first_call_us: float
    created_bytes: tuple[int, ...]  # Of each output that is new memory.
    created_elements: frozenset[int]
    output_elements: int  # Of the largest output.
    output_kinds: dict[str, OutputKind]  # By label.
    cost: Cost


def first_call(guard: CandidateGuard, operands: Operands) -> tuple[FinishedCall, ReferenceFacts]:
    prepared, call = operands.prepared, operands.bind()
    state = random_state(guard.device) if call.operator.may_be_random else None
    guard.synchronize()
    started = LEASE.clock()
    with BLAME_REFERENCE:
        finished = FinishedCall(operands, call, call.run(call.op))
        guard.synchronize()
    first_call_us = (LEASE.clock() - started) * 1e6
    # Attention is tagged as random, and draws numbers only when it has dropout.
    drew = state is not None and not torch.equal(state, random_state(guard.device))
    check = Check.RANDOM if drew else prepared.rule.check

    found = structure.outputs(finished.result, structure.ignored_outputs(operands, call))
    tensors = [value for value in found.values() if isinstance(value, Tensor)]
    created = [t for t in tensors if t.layout is torch.strided and not operands.locate(t)]
    moves_nothing = not prepared.written or call.operator.reshapes_in_place
    returns_inputs = bool(tensors) and not created and check is not Check.SPARSE
    is_view = returns_inputs and moves_nothing and prepared.rule.aliasing_matters
    counted = call.operator.cost(call, tensors, created, prepared.written)
    return finished, ReferenceFacts(
        check=check,
        is_view=is_view,
        first_call_us=first_call_us,
        created_bytes=tuple(cost.distinct_bytes(tensor) for tensor in created),
        created_elements=frozenset(tensor.numel() for tensor in created),
        output_elements=max((tensor.numel() for tensor in tensors), default=0),
        output_kinds=structure.kinds_of(found),
        cost=replace(counted, bytes=0) if is_view else counted,
    )
