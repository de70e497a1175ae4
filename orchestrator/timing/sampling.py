"""Times both sides of a case, interleaved, until the speedup is known well enough."""

import math
import random
import time
from statistics import median
from typing import Any

import torch

from orchestrator.checking.checker import CaseChecker
from orchestrator.config import MeasureConfig
from orchestrator.operators.call import Call
from orchestrator.records import Flag, Measurement, Side
from orchestrator.timing import statistics
from orchestrator.timing.timers import Timer

_SLOW_PAIRS = 3  # a kernel that takes milliseconds varies little, and gets this many once far past the budget


class Sampler:
    """Both sides run on the same input buffers, since where data lies moves a short kernel's time by a few percent."""

    def __init__(self, checker: CaseChecker, timer: Timer, config: MeasureConfig, seed: int) -> None:
        self._checker, self._timer, self._config = checker, timer, config
        self._random = random.Random(seed)
        self._times: dict[Side, list[float | None]] = {side: [] for side in Side}
        self._host_us: dict[Side, list[float]] = {side: [] for side in Side}
        self._order: list[Side | None] = []
        self._stop_reason = ""

    def run(self, call: Call) -> Any:
        """Takes the samples, and returns the result of one of the candidate's timed calls, to be checked."""
        started = time.perf_counter()
        checked_pair = random.SystemRandom().randrange(_SLOW_PAIRS)  # a candidate cannot know which
        with self._timer.session():
            for side in Side:  # a warm-up, which also tells how long each side takes to launch
                self._sample(side, call)
            pairs, target = 0, self._config.min_samples
            while True:
                while pairs < target and not (pairs >= _SLOW_PAIRS and self._spent(started) > 10):
                    for side in self._random.sample(list(Side), 2):
                        if side is Side.CANDIDATE and pairs == checked_pair:
                            result, written = self._sample(side, call, checked=True), self._snapshot()
                        else:
                            self._sample(side, call)
                    pairs += 1
                self._collect()
                if self._should_stop(pairs, started):
                    break
                target = min(self._config.max_samples, pairs + max(4, pairs // 2))
        self._checker.guard.announce(Side.CANDIDATE)
        if written is not None:
            self._checker.operands.writable.copy_(written)
        return result

    def record(self, row: Measurement) -> None:
        reference, candidate = (self._taken(side) for side in Side)
        row.timer, row.stop_reason = self._timer.name, self._stop_reason
        if self._timer.name != "wall":
            row.reference_host_us, row.candidate_host_us = (median(self._host_us[side][1:]) for side in Side)
        row.reference_samples_us, row.candidate_samples_us = reference, candidate
        row.reference_us = statistics.centre(reference) if reference else None
        row.candidate_us = statistics.centre(candidate) if candidate else None
        if not (reference and candidate):
            row.flags.append(Flag.NO_KERNEL)
            return
        width = statistics.half_width(reference, candidate)
        row.speedup = statistics.centre(reference) / statistics.centre(candidate)
        row.speedup_low, row.speedup_high = row.speedup * math.exp(-width), row.speedup * math.exp(width)

    def _sample(self, side: Side, call: Call, checked: bool = False) -> Any:
        checker, timer, host_us = self._checker, self._timer, self._host_us[side]
        kernel = checker.kernel if side is Side.CANDIDATE else call.op
        if not checked:  # the checked call gets the very tensors that the check will look at
            call = checker.operands.bind()
        checker.guard.announce(side)
        timer.begin()
        checker.restore()
        if checked:
            checker.poison_free_memory()
        timer.arm(median(host_us[-3:]) if host_us else 0.0)
        started = time.perf_counter()
        result = kernel(*call.args, **call.kwargs)
        host_us.append((time.perf_counter() - started) * 1e6)
        timer.end()
        self._order.append(side)
        return result

    def _snapshot(self) -> torch.Tensor | None:
        """What the checked call wrote in place. The copy is made inside a sample of its own, which is thrown away."""
        writable = self._checker.operands.writable
        if not writable.numel():
            return None
        self._timer.begin()
        written = writable.clone()
        self._timer.arm(0.0)
        self._timer.end()
        self._order.append(None)
        return written

    def _collect(self) -> None:
        for side, sample in zip(self._order, self._timer.collect(), strict=True):
            if side:
                self._times[side].append(sample)
        self._order = []

    def _taken(self, side: Side) -> list[float] | None:
        """Nothing if any call launched no kernel: it cannot have done the work each time."""
        samples = self._times[side][1:]
        return None if None in samples else [sample for sample in samples if sample]

    def _spent(self, started: float) -> float:
        return (time.perf_counter() - started) * 1e3 / self._config.budget_ms

    def _should_stop(self, pairs: int, started: float) -> bool:
        reference, candidate = (self._taken(side) for side in Side)
        if not (reference and candidate):
            self._stop_reason = "no_kernel"
        elif statistics.half_width(reference, candidate) * 100 <= self._config.precision_pct:
            self._stop_reason = "precise"
        elif pairs >= self._config.max_samples:
            self._stop_reason = "max_samples"
        elif self._spent(started) >= 1:
            self._stop_reason = "budget"
        return bool(self._stop_reason)
