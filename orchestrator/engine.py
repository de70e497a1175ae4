"""Inputs, the check and timing, in order, for one call on one device. It needs no Ray, no lake and no backend."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import psutil
import torch

from orchestrator.checking import interpreter, settings
from orchestrator.checking.checker import CaseChecker
from orchestrator.checking.guard import NO_HOOKS, CandidateGuard, Hooks
from orchestrator.checking.reference import ReferenceFacts
from orchestrator.checking.verdict import ProcessDamaged, Skipped, Verdict
from orchestrator.config import MeasureConfig
from orchestrator.errors import TimerFailed, describe
from orchestrator.inputs import rounds
from orchestrator.inputs.operands import Operands
from orchestrator.inputs.prepare import PreparedCall
from orchestrator.operators.operator import Kernel
from orchestrator.records import Flag, Side, Status
from orchestrator.timing.gpu import CardState, Gpu
from orchestrator.timing.sampling import Sampler, Timing
from orchestrator.timing.timers import Timer, make_timer

# Host memory is not guarded by an exception, so a case needs room for both sides, their outputs and a wide reference.
_CPU_COPIES = 10


@dataclass(frozen=True)
class Result:
    """All that was found out about one case. What a case did not get as far as is None."""

    verdict: Verdict
    adaptation: str | None = None
    facts: ReferenceFacts | None = None
    timing: Timing | None = None
    card: CardState | None = None
    below_floor: bool = False  # The candidate's time is less than the card can reach, and earns nothing.
    peak_memory_bytes: int | None = None

    @property
    def flags(self) -> list[Flag]:
        raised = {
            Flag.NO_KERNEL: self.timing and not self.timing.device.speedup,
            Flag.THROTTLED: self.card and self.card.throttled,
            Flag.SHARED: self.card and self.card.shared,
            Flag.BELOW_FLOOR: self.below_floor,
        }
        return [*([Flag.ADAPTED] if self.adaptation else []), *self.verdict.flags, *filter(raised.get, raised)]

    @property
    def earns_speedup(self) -> bool:
        return self.verdict.passed and not self.below_floor


class Engine:
    def __init__(
        self,
        device: torch.device,
        config: MeasureConfig,
        memory_share: float = 1.0,
        hooks: Hooks = NO_HOOKS,
    ) -> None:
        """`memory_share` is this process's part of the host's memory."""
        self.device = device
        self._config, self._memory_share, self._hooks = config, memory_share, hooks
        with self._scope():
            self.gpu = Gpu(device, timing=config.timing) if device.type == "cuda" else None
            self._timer = make_timer(device, config.timer) if config.timing else None

    @contextlib.contextmanager
    def guarded(self, guard: CandidateGuard | None = None) -> Iterator[CandidateGuard]:
        """Pins PyTorch's settings for the block, and gives the guard that a candidate's code must run behind.

        A guard remembers the process as it was when it was made. Pass an earlier one to hold the process to that.
        """
        with self._scope():
            yield guard or CandidateGuard(self.device, self._hooks)

    def run(
        self,
        guard: CandidateGuard,
        prepared: PreparedCall,
        candidate: Kernel,
        case_id: str,
        seed: int,
        interpreted: bool = False,
        given: tuple[torch.Tensor, ...] = (),
    ) -> Result:
        """Call this inside `guarded`. It raises `ProcessDamaged` when the process cannot go on.

        `interpreted` says that the candidate is known to need Triton's interpreter. `given` are values to start with.
        """
        guard.announce(Side.REFERENCE)
        result, checker, round = Result(Verdict(), prepared.adaptation), None, None
        try:
            self.require_room(prepared, interpreted)
            if self.gpu:
                self.gpu.reset_peak_memory()
            operands = Operands.allocate(prepared, self.device)
            checker = CaseChecker(guard, operands, candidate, interpreted)
            first = rounds.first_round(seed, case_id, given)
            verdict = checker.check_round(first)
            assert checker.facts
            if verdict.passed and self._timer and Flag.INTERPRETED not in verdict.flags:
                result = self._time(result, checker, operands, candidate, rounds.seed_of(seed, case_id))
            for round in rounds.later_rounds(prepared, checker.facts.output_elements, seed, case_id, first):
                if not (checker.verdict.passed and checker.check_round(round).passed):
                    break
            peak = self.gpu.peak_memory_bytes() if self.gpu and checker.verdict.passed else None
            return replace(result, verdict=checker.conclude(), facts=checker.facts, peak_memory_bytes=peak)
        except ProcessDamaged:
            raise
        except Skipped as error:
            status, reason = Status.SKIPPED, str(error)
        except torch.OutOfMemoryError:
            status, reason = Status.SKIPPED, self._too_large(prepared)
        except Exception as error:
            guard.require_working_gpu()
            status, reason = Status.REFERENCE_FAILED, describe(error)
            if round:  # It ran on the first values, and refused later ones.
                reason += f" (on drawn {round.kind} values)"
        verdict = replace(checker.verdict if checker else Verdict(), status=status, reason=reason)
        return replace(result, verdict=verdict, facts=checker.facts if checker else None)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        with settings.pinned(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            yield

    def _time(self, result: Result, checker: CaseChecker, operands: Operands, candidate: Kernel, seed: int) -> Result:
        facts = checker.facts
        assert facts and self._timer
        kernels = {Side.REFERENCE: operands.prepared.call.op, Side.CANDIDATE: candidate}

        def sampler_with(timer: Timer) -> Sampler:
            return Sampler(kernels, operands, facts.created_bytes, timer, self._config, seed, self._hooks.announce)

        sampler = sampler_with(self._timer)
        try:
            verdict = checker.check_call(sampler.run, "in a timed call")
        except TimerFailed:  # The candidate may run a profiler of its own.
            sampler.restore()
            sampler = sampler_with(make_timer(self.device, "events"))
            verdict = checker.check_call(sampler.run, "in a timed call")
        if not verdict.passed:
            return result
        timing = sampler.timing()
        if not self.gpu:
            return replace(result, timing=timing)
        below_floor = self.gpu.is_below_floor(timing.device, facts.bytes, facts.flops)
        return replace(result, timing=timing, card=self.gpu.state(), below_floor=below_floor)

    def require_room(self, prepared: PreparedCall, interpreted: bool = False) -> None:
        """Raises `Skipped` for a case that is too large for this device."""
        if interpreted and (why := interpreter.too_large(prepared.visits)):
            raise Skipped(why)
        if self.gpu:
            if 2 * prepared.input_bytes > self.gpu.memory_bytes:
                raise Skipped(self._too_large(prepared))
            return
        needed = _CPU_COPIES * max(prepared.input_bytes, 4 * prepared.elements)
        if needed > 2**28 and needed > (room := self._memory_share * psutil.virtual_memory().available):
            raise Skipped(f"too large for this host: checking it needs {_gb(needed)}, and a worker has {_gb(room)}")

    def _too_large(self, prepared: PreparedCall) -> str:
        if not self.gpu:
            return "ran out of memory"
        sizes = f"its inputs take {_gb(prepared.input_bytes)} and its largest tensor has {prepared.elements:,} elements"
        return f"too large for the GPU's {_gb(self.gpu.memory_bytes)}: {sizes}, and the check holds several copies"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
