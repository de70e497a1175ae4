"""How a candidate with right values behaves: whether it stays in bounds, minds its stream, and repeats bit for bit."""

import threading
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from orchestrator.engine.checking import bounds, repeats
from orchestrator.engine.checking.checker import CaseChecker
from orchestrator.engine.checking.reference import ReferenceFacts
from orchestrator.engine.checking.repeats import Answer
from orchestrator.engine.checking.verdict import BLAME_REFERENCE, ENDINGS, Incorrect, Verdict
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.pages import GpuMemory, HostMemory
from orchestrator.operators.call import Call
from orchestrator.operators.operator import Kernel
from orchestrator.operators.rules import Check
from orchestrator.records import Flag

_ON_A_STREAM = (
    "when called on a stream that is not the default, with its inputs made and its outputs read there. "
    "Launch on the current stream, and make it wait for any other that the kernel uses"
)
_EAGER_REPEATS = 3


class SafetyCheck:
    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.memory = GpuMemory(device) if on_gpu else HostMemory()
        # Its priority lets a read of the outputs overtake work that was left on another stream.
        self.stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None

    def check_bounds(self, checker: CaseChecker, operands: Operands, candidate: Kernel, queued: bool) -> Verdict:
        """In both checks `operands` hold values on which the candidate has passed, and are left so.

        A trespass on a GPU is a fault, so if the calls are `queued` it shows at the next wait.
        """
        assert checker.facts
        try:
            running = partial(checker.candidate_running, queued)
            if not (checker.facts.is_view or bounds.require_in_bounds(self.memory, operands, candidate, running)):
                checker.flag(Flag.BOUNDS_UNCHECKED)
        except ENDINGS as error:
            return checker.verdict.ended_by(error)
        return checker.verdict

    def check_repeats(self, checker: CaseChecker, operands: Operands, candidate: Kernel) -> Verdict:
        """On a GPU the second call is on another stream."""
        facts = checker.facts
        assert facts
        if facts.is_view or Flag.INTERPRETED in checker.verdict.flags:  # The interpreter always repeats.
            return checker.verdict
        try:
            threads = [threading.active_count()]
            first = repeats.plain_answer(operands, candidate, checker.candidate_running, facts)
            threads.append(threading.active_count())
            if self.stream:
                running = checker.candidate_running
                second = repeats.answer_on_stream(operands, candidate, running, self.stream, facts, first.host_us)
            else:
                second = repeats.plain_answer(operands, candidate, checker.candidate_running, facts)
            if operands.prepared.rule.fused and threads[0] < threads[1] < threading.active_count():
                raise Incorrect("each call of the candidate leaves a thread running, whose work no timer would see")
        except ENDINGS as error:
            return checker.verdict.ended_by(error)
        if facts.check in (Check.RANDOM, Check.UNINITIALISED, Check.SPARSE):
            return checker.verdict
        if first.is_identical_to(second):
            return replace(checker.verdict, repeatable=True)
        del first
        verdict = _judged(checker, operands, second, _ON_A_STREAM if self.stream else "when called again")
        return replace(verdict, repeatable=False) if verdict.passed and _eager_repeats(operands, facts) else verdict


@cache
def safety_check_on(device: torch.device) -> SafetyCheck:
    """A process has one for each device, since it keeps memory mapped."""
    return SafetyCheck(device)


def _judged(checker: CaseChecker, operands: Operands, answer: Answer, description: str) -> Verdict:
    def replay(call: Call) -> Any:
        operands.writable.copy_(answer.written)
        if operands.prepared.reshapes_inputs:
            for (_, fresh), (_, left) in zip(call.leaves(torch.Tensor), answer.call.leaves(torch.Tensor), strict=True):
                fresh.data = left
        return answer.result

    return checker.check_call(replay, description)


def _eager_repeats(operands: Operands, facts: ReferenceFacts) -> bool:
    def answer() -> Answer:
        return repeats.plain_answer(operands, operands.prepared.call.op, lambda: BLAME_REFERENCE, facts)

    first = answer()
    return all(first.is_identical_to(answer()) for _ in range(_EAGER_REPEATS))
