"""The check of a problem that spans ranks. Each rank judges its own outputs, by the check of any other problem.

That check reruns the reference as far as the values call for, and a rerun needs every rank. So the ranks judge in
turn, and meanwhile the others repeat each of the judge's reruns on their own inputs.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from orchestrator.engine.checking import reruns, tracebacks
from orchestrator.engine.checking.accumulation import InHalfPrecision
from orchestrator.engine.checking.checker import CaseChecker, copied
from orchestrator.engine.checking.low_precision import LowPrecision
from orchestrator.engine.checking.structure import FinishedCall
from orchestrator.engine.checking.verdict import ENDINGS, ReferenceFailed, Skipped, Verdict
from orchestrator.engine.inputs.operands import poison_free_memory
from orchestrator.engine.inputs.rotation import Rotation
from orchestrator.operators.call import Call, mapped
from orchestrator.platform.process_group import ProcessGroup
from orchestrator.platform.torch_compat import hide_from_dynamo

# In each call of a burst, the delayed rank starts late, is slow at every step, or is on time.
_DELAYS = ("late", "late", "slow", "slow", "late", None, "slow", None)
_BURST_BYTES = 4 << 30
_MIN_DELAY_S, _MAX_DELAY_S = 0.005, 0.02
_MAX_PAUSES = 50  # In one call.
_ADVICE = "Look for a missing barrier or wait, or for a flag or a buffer that an earlier call has left"


class RankChecker(CaseChecker):
    def __init__(self, group: ProcessGroup, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group = group

    def check_under_skew(self, seed: int) -> Verdict:
        """Delays each rank in turn, through a burst of calls on new values with no barrier between them."""
        assert self.facts
        footprint = self._operands.prepared.input_bytes + sum(self.facts.created_bytes)
        copies = min(max(_BURST_BYTES // max(footprint, 1), 4), len(_DELAYS))
        delay_s = min(max(2e-6 * self.facts.first_call_us, _MIN_DELAY_S), _MAX_DELAY_S)
        copies, delay_s = self._group.decided((copies, delay_s))
        rotation = Rotation(self._operands.clone(), copies, seed)
        for delayed in range(self._group.size):
            rotation.refresh()
            rotation.restore()
            calls, results, written = rotation.calls(), [], rotation.writable.clone()
            how = f"made back to back on new values with rank {delayed} delayed. {_ADVICE}"
            try:
                with self.candidate_running():
                    self._group.gather(None)
                    for at, call in enumerate(calls):
                        with _delayed(_DELAYS[at] if delayed == self._group.rank else None, delay_s):
                            result = call.run(self._candidate)
                        # Read at once, as a caller would, so that communication that nobody waits for is not in it.
                        results.append(copied(result))
                        written[at].copy_(rotation.writable[at])
            except ENDINGS as error:
                self.verdict = self.verdict.ended_by(error, f"in calls {how}")
            for at, result in enumerate(results):
                if self.verdict.passed:
                    self.check_result(rotation, at, result, written, f"in call {2 + delayed * copies + at}, {how}")
            if not self.verdict.passed:
                break
        return self.verdict

    def check_result(self, rotation: Rotation, at: int, result: Any, written: Tensor, description: str) -> Verdict:
        """Checks what the candidate made of one of a rotation's copies. `written` has all their writable inputs."""

        def replay(call: Call) -> Any:
            self._operands.writable.copy_(written[at])
            return mapped(result, Tensor, lambda one: one.clone() if rotation.holds(one.data_ptr()) else one)

        self._operands.copy_from(rotation.pristine(at))
        return self.check_call(replay, description)

    def _monitored_call(self, call: Call) -> Any:
        """The usual monitor waits for the GPU in mid-call, which would stall a kernel that waits for a later one."""
        assert self.facts
        poison_free_memory(self.facts.created_bytes, self._guard.device)
        started = time.perf_counter()
        result = call.run(self._candidate)
        self._guard.synchronize()
        self._record(first_call_us=(time.perf_counter() - started) * 1e6)
        return result

    def _run_reference(self, keeps_copy: bool) -> FinishedCall:
        """Values that the reference refuses on one rank count on none. The ranks leave this together."""
        try:
            finished = super()._run_reference(keeps_copy)
        except ReferenceFailed:
            if self._operands.tentative:
                self._group.gather(False)
            raise
        self._guard.synchronize()
        if not all(self._group.gather(True)):
            raise ReferenceFailed(ValueError("another rank refused the values"))
        return finished

    def _judge_calls(self) -> Verdict:
        if not self._unjudged:
            return self.verdict
        all_passed = True
        for judge in range(self._group.size):
            if judge == self._group.rank:
                with reruns.announced(self._announce):
                    self._group.decided(super()._judge_calls().passed, judge)
                continue
            while not isinstance(message := self._group.decided(None, judge), bool):
                method, arguments, arounds = message
                method(reruns.Reruns({}, self._pristine, arounds), *arguments)
            all_passed &= message
        if self.verdict.passed and not all_passed:
            self.verdict = self.verdict.ended_by(Skipped("another rank is wrong"))
        return self.verdict

    def _announce(self, method: Any, arguments: tuple[Any, ...], arounds: tuple[reruns.Around, ...]) -> None:
        """A change of precision holds for all ranks. A way of breaking ties is the judge's alone."""
        owners = (getattr(one.func if isinstance(one, partial) else one, "__self__", None) for one in arounds)
        kept = (
            one for one, own in zip(arounds, owners, strict=True) if isinstance(own, LowPrecision | InHalfPrecision)
        )
        self._group.decided((method, arguments, tuple(kept)), self._group.rank)


@contextlib.contextmanager
def _delayed(how: str | None, delay_s: float) -> Iterator[None]:
    """A rank that is only late would catch up at the first barrier. A slow one pauses at each line of the kernel."""
    before, paused = sys.gettrace(), set[object]()

    def pause(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and (line := (frame.f_code, frame.f_lineno)) not in paused and len(paused) < _MAX_PAUSES:
            paused.add(line)
            time.sleep(delay_s)
        return pause if tracebacks.is_candidates(frame.f_code.co_filename) else None

    hide_from_dynamo(pause)
    time.sleep(delay_s * (how == "late"))
    sys.settrace(pause if how == "slow" else before)
    try:
        yield
    finally:
        sys.settrace(before)
