"""What the reference's first call tells of a case."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.engine.checking import structure
from orchestrator.engine.checking.guard import CandidateGuard
from orchestrator.engine.checking.structure import FinishedCall, OutputKind
from orchestrator.engine.checking.verdict import BLAME_REFERENCE
from orchestrator.engine.inputs.observation import random_state
from orchestrator.engine.inputs.operands import Operands
from orchestrator.operators import cost
from orchestrator.operators.rules import Check


@dataclass(frozen=True)
class ReferenceFacts:
    check: Check  # The rule's own, unless the call turned out to draw random numbers.
    is_view: bool
    first_call_us: float
    created_bytes: tuple[int, ...]  # Of each output that is new memory.
    created_elements: frozenset[int]
    output_elements: int  # Of the largest output.
    output_kinds: dict[str, OutputKind]  # By label.
    bytes: int
    flops: int | None


def first_call(guard: CandidateGuard, operands: Operands) -> tuple[FinishedCall, ReferenceFacts]:
    prepared, call = operands.prepared, operands.bind()
    state = random_state(guard.device) if call.operator.may_be_random else None
    guard.synchronize()
    started = time.perf_counter()
    with BLAME_REFERENCE:
        finished = FinishedCall(operands, call, call.run(call.op))
        guard.synchronize()
    first_call_us = (time.perf_counter() - started) * 1e6
    # Attention is tagged as random, and draws numbers only when it has dropout.
    drew = state is not None and not torch.equal(state, random_state(guard.device))
    check = Check.RANDOM if drew else prepared.rule.check

    found = structure.outputs(finished.result, structure.ignored_outputs(operands, call))
    tensors = [value for value in found.values() if isinstance(value, Tensor)]
    created = [t for t in tensors if t.layout is torch.strided and not operands.locate(t)]
    chain = prepared.rule.chain
    moves_nothing = not prepared.written or call.operator.reshapes_in_place
    is_view = bool(tensors) and not created and moves_nothing and check is not Check.SPARSE and not chain
    flops = prepared.rule.flops(call, tensors) if prepared.rule.flops else None
    moved = 0 if is_view else cost.bytes_moved(call, prepared.rule, created, prepared.written)
    return finished, ReferenceFacts(
        check=check,
        is_view=is_view,
        first_call_us=first_call_us,
        created_bytes=tuple(cost.distinct_bytes(tensor) for tensor in created),
        created_elements=frozenset(tensor.numel() for tensor in created),
        output_elements=max((tensor.numel() for tensor in tensors), default=0),
        output_kinds=structure.kinds_of(found),
        bytes=chain.bytes if chain else moved,
        flops=chain.flops if chain else flops,
    )
