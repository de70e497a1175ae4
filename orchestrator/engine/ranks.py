"""The engine on one rank of a problem that spans several. Rank 0 makes every choice, so all make the same calls."""

import random
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from orchestrator.config import MeasureConfig
from orchestrator.engine.checking.checker import CaseChecker
from orchestrator.engine.checking.guard import CandidateGuard, Hooks
from orchestrator.engine.checking.ranks import RankChecker
from orchestrator.engine.checking.verdict import ENDINGS, Verdict
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.rotation import Rotation
from orchestrator.engine.inputs.rounds import InputRound
from orchestrator.engine.pipeline import Engine, Result
from orchestrator.engine.timing import bursts, statistics
from orchestrator.engine.timing.lead_in import LeadIn
from orchestrator.engine.timing.methods import Timing
from orchestrator.engine.timing.sampling import Samples, StoppingRule
from orchestrator.operators.call import Call
from orchestrator.operators.operator import Kernel
from orchestrator.platform.process_group import ProcessGroup
from orchestrator.records import Flag, Side

_HOLD_MARGIN, _HOLD_US = 1.5, 300.0  # A stream is held for this many times the burst's launch, and this much more.
_MAX_HOLD_MARGIN = 12.0


class _Burst(NamedTuple):
    results: list[Any]
    spent_us: float  # For each counted call, on this rank.
    host_us: float
    ran_dry: bool  # Whether the hold ended before all was queued, so that the time may hold gaps between launches.


class RankEngine(Engine):
    _uses_graphs = False

    def __init__(
        self, group: ProcessGroup, device: torch.device, config: MeasureConfig, memory_share: float, hooks: Hooks
    ) -> None:
        super().__init__(device, replace(config, timing=False), memory_share, hooks)  # So it measures no rates.
        self._group, self._is_timed = group, config.timing and group.can_be_timed
        self._lead_in = LeadIn(device) if self.gpu and self._is_timed else None

    def _new_checker(self, *arguments: Any) -> CaseChecker:
        self._checker = RankChecker(self._group, *arguments)
        return self._checker

    def _check_further(
        self, checker: CaseChecker, operands: Operands, candidate: Kernel, first: InputRound, later: list[InputRound]
    ) -> Verdict:
        """Skew comes first, so that a race is reported as one, and not as a fault on some kind of values."""
        if checker.verdict.passed and self._checker.check_under_skew(first.seed).passed:
            later = self._group.decided([one for one in later if not one.edited])
            if checker.check_rounds(later).passed and checker.conclude().passed:
                operands.fill(first)
                checker.flag(Flag.BOUNDS_UNCHECKED)
                if any(self._group.gather(Flag.INTERPRETED in checker.verdict.flags)):  # Then none is timed.
                    checker.flag(Flag.INTERPRETED)
        return checker.verdict.with_flag(Flag.RANKS_SHARE_GPU) if self._group.shares_gpu else checker.verdict

    def _timed(self, result: Result, guard: CandidateGuard, operands: Operands, candidate: Kernel, seed: int) -> Result:
        if not self._is_timed:
            return result
        try:
            timing = self._sampled(guard, operands, candidate, seed)
        except ENDINGS as error:
            return replace(result, verdict=result.verdict.ended_by(error, "in a timed call"))
        state = self.gpu and self.gpu.state()  # It would take the pool's idle processes for another program's.
        state = replace(state, shared=False) if state else None
        return replace(result, verdict=self._checker.verdict, timing=timing, gpu_state=state)

    def _sampled(self, guard: CandidateGuard, operands: Operands, candidate: Kernel, seed: int) -> Timing | None:
        """A sample is the slowest rank's. There are none if a timed call was wrong."""
        group, facts, chance = self._group, self._checker.facts, random.Random(seed)
        assert facts
        footprint = operands.prepared.input_bytes + sum(facts.created_bytes)
        shape = bursts.cpu_shape(footprint)
        if self.gpu:
            shape = bursts.steady_shape(facts.cost.bytes, footprint, facts.cost.flops, self.gpu.l2_bytes)
        shape = group.decided(shape)
        rotation = Rotation(operands.clone(), shape.calls, seed)
        kernels = {Side.REFERENCE: operands.prepared.call.op, Side.CANDIDATE: candidate}
        holds = (False, True) if self.gpu else (False,)  # From Python, and on the device.
        times: dict[tuple[bool, Side], list[list[float]]] = {(held, side): [] for held in holds for side in Side}
        host_us, sides, spent_ms = dict.fromkeys(Side, 0.0), list(Side), 0.0
        margin, ran_dry = _HOLD_MARGIN, list[bool]()
        rule, pairs, reason = StoppingRule.of(self._config, self._config.min_samples), 0, None

        def slowest(held: bool) -> Samples:  # The first pair pays for fresh memory, and does not count.
            return Samples(*(tuple(map(max, times[held, side][1:])) for side in Side))

        while not reason:
            sides.reverse()
            for held, side in ((held, side) for held in holds for side in sides):
                rotation.refresh()
                rotation.restore()
                hold_us = margin * shape.calls * host_us[side] + _HOLD_US if held else 0.0
                with guard.running(side):
                    burst = self._burst(kernels[side], rotation.calls(), shape.lead, hold_us)
                host_us[side] = burst.host_us
                times[held, side].append(group.gather(burst.spent_us))
                if held:
                    ran_dry.append(any(group.gather(burst.ran_dry)))
                    margin = min(2 * margin, _MAX_HOLD_MARGIN) if ran_dry[-1] else margin
                spent_ms += max(times[held, side][-1]) * shape.calls / 1e3  # The checks take far longer.
                at = chance.randrange(shape.calls)
                if side is Side.CANDIDATE:
                    self._checker.check_result(rotation, at, burst.results[at], rotation.writable, "in a timed call")
                if not self._checker.verdict.passed:
                    return None
            if (pairs := pairs + 1) > rule.least_pairs:
                reason = group.decided(rule.reason(slowest(holds[-1]), spent_ms))
        device, timer = slowest(holds[-1]), f"burst over {group.interconnect}" if self.gpu else "wall"
        assert device.candidate_us
        return Timing(
            timer,  # Times compare only within one timer, and so within one interconnect.
            reason,
            device,
            slowest(False),
            # A time leaves out the slowest quarter of its side's samples, and these are of both sides.
            ran_dry=8 * sum(ran_dry[2:]) > len(ran_dry[2:]),
            host_us=host_us if self.gpu else {},
            rank_us=[statistics.centre(own) for own in zip(*times[holds[-1], Side.CANDIDATE][1:], strict=True)],
            bus_gb_per_s=max(group.gather(facts.cost.bus_bytes)) / device.candidate_us / 1e3 or None,
        )

    def _burst(self, kernel: Kernel, calls: list[Call], lead: int, hold_us: float) -> _Burst:
        """Makes the calls. While the stream is held the host queues them all, so that no launch is in the time."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if self.gpu else 0)]
        if events:
            torch.cuda.synchronize()
        self._group.gather(None)
        if hold_us and self._lead_in:
            self._lead_in.hold(hold_us)
        results = [call.run(kernel) for call in calls[:lead]]
        self._group.align()
        if events:
            events[0].record()
        started = time.perf_counter()
        results += [call.run(kernel) for call in calls[lead:]]
        spent_us = host_us = (time.perf_counter() - started) * 1e6
        ran_dry = bool(hold_us) and events[0].query()
        if events:
            events[1].record()
            events[1].synchronize()
            spent_us = max(events[0].elapsed_time(events[1]) * 1e3, 0.0 if hold_us else host_us)
        return _Burst(results, spent_us / (len(calls) - lead), host_us / (len(calls) - lead), ran_dry)
