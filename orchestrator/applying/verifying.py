"""One round of a sweep's check, on the values that a model really passes."""

from typing import Any

from orchestrator.applying.loading import Winner
from orchestrator.checking import settings
from orchestrator.checking.checker import CaseChecker
from orchestrator.checking.guard import CandidateGuard
from orchestrator.compat import OpOverload
from orchestrator.inputs.arguments import Arguments
from orchestrator.inputs.operands import Operands
from orchestrator.inputs.rounds import first_round


def require_same_as_eager(op: OpOverload, winner: Winner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Both sides run on copies. Routing must be paused, or the reference would be the kernel itself."""
    arguments, offer = Arguments.of(args, kwargs, None), winner.offer
    with settings.pinned():
        prepared, case_id = arguments.prepare(op, 0, lambda prepared: None)
        operands = Operands.allocate(prepared, arguments.device)
        operands.fill(first_round(0, case_id, arguments.given))
        checker = CaseChecker(CandidateGuard(arguments.device), operands, winner.kernel, tolerance=winner.tolerance)
        verdict = checker.check_call(lambda call: call.run(winner.kernel), None)
    if not verdict.passed:
        case = f"{offer.op}{offer.args}, case {offer.case_id} of run {offer.run_id}"
        raise AssertionError(f"On this program's values, the kernel differs from eager in {case}: {verdict.reason}")
