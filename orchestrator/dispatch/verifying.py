"""One round of a sweep's check, on the values that a model really passes.

It changes none of PyTorch's process-wide settings, since the program's other threads are running under them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from orchestrator.dispatch.selection import Winner
from orchestrator.engine.checking.checker import CaseChecker
from orchestrator.engine.checking.guard import NO_HOOKS, CandidateGuard
from orchestrator.engine.checking.verdict import ReferenceFailed
from orchestrator.engine.inputs.arguments import Arguments
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.errors import Unsupported
from orchestrator.platform.torch_compat import OpOverload
from orchestrator.records import Status


class _PlainGuard(CandidateGuard):
    """Looks for no tampering: it would blame the kernel for what other threads change, and undo that."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.hooks, self.announce = device, NO_HOOKS, NO_HOOKS.announce

    @contextlib.contextmanager
    def candidate(self, *, importing: bool = False, queued: bool = False) -> Iterator[None]:
        yield
        self.synchronize()


def require_same_as_eager(op: OpOverload, winner: Winner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Both sides run on copies. Call it through `as_in_a_sweep`, or the reference would be the kernel itself."""
    arguments, offer = Arguments.of(args, kwargs, None), winner.offer
    prepared, case_id = arguments.prepare(op, 0, lambda prepared: None)
    operands = Operands.allocate(prepared, arguments.device)
    operands.fill(first_round(0, case_id, arguments.given))
    checker = CaseChecker(_PlainGuard(arguments.device), operands, winner.kernel, tolerance=winner.tolerance)
    try:
        verdict = checker.check_call(lambda call: call.run(winner.kernel), None)
    except ReferenceFailed as error:  # Eager then takes the call, and raises its own error.
        raise Unsupported(str(error)) from None
    if verdict.status is Status.UNSUPPORTED:
        raise Unsupported(verdict.reason)
    if not verdict.passed:
        case = f"{offer.op}{offer.args}, case {offer.case_id} of run {offer.run_id}"
        raise AssertionError(f"On this program's values, the kernel differs from eager in {case}: {verdict.reason}")
