"""Times a reference and a candidate, interleaved, until the speedup is known well enough."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from orchestrator.config import MeasureConfig
from orchestrator.inputs.operands import Operands, poison_free_memory
from orchestrator.operators.call import Call
from orchestrator.operators.operator import Kernel
from orchestrator.records import Side
from orchestrator.timing import statistics
from orchestrator.timing.timers import Timer

_SLOW_PAIRS = 3  # A kernel that takes milliseconds varies little, and gets this many once far past the budget.


@dataclass(frozen=True)
class Speedup:
    value: float
    low: float  # The ends of its 95% interval.
    high: float


@dataclass(frozen=True)
class Samples:
    """Both sides' times in microseconds, in the order taken. A side has none if any of its calls launched nothing."""

    reference: tuple[float, ...]
    candidate: tuple[float, ...]

    @property
    def reference_us(self) -> float | None:
        return statistics.centre(self.reference) if self.reference else None

    @property
    def candidate_us(self) -> float | None:
        return statistics.centre(self.candidate) if self.candidate else None

    @property
    def speedup(self) -> Speedup | None:
        if not (self.reference and self.candidate):
            return None
        value = statistics.centre(self.reference) / statistics.centre(self.candidate)
        width = statistics.half_width(self.reference, self.candidate)
        return Speedup(value, value * math.exp(-width), value * math.exp(width))


@dataclass(frozen=True)
class Timing:
    timer: str
    stop_reason: str
    device: Samples
    host_us: Mapping[Side, float]  # The median time to launch; empty on a CPU, where it is all the time there is.


class Sampler:
    """Both sides run on the same input buffers, since where data lies moves a short kernel's time by a few percent."""

    def __init__(
        self,
        kernels: Mapping[Side, Kernel],
        operands: Operands,
        output_bytes: Sequence[int],
        timer: Timer,
        config: MeasureConfig,
        seed: int,
        announce: Callable[[Side], None],
    ) -> None:
        self._kernels, self._operands, self._output_bytes = kernels, operands, output_bytes
        self._timer, self._config, self._announce = timer, config, announce
        self._before = operands.writable.clone()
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
        self._announce(Side.CANDIDATE)
        if written is not None:
            self._operands.writable.copy_(written)
        return result

    def timing(self) -> Timing:
        host_us = {side: median(self._host_us[side][1:]) for side in Side if self._timer.name != "wall"}
        return Timing(self._timer.name, self._stop_reason, Samples(*map(self._taken, Side)), host_us)

    def restore(self) -> None:
        if self._before.numel():
            self._operands.writable.copy_(self._before)

    def _sample(self, side: Side, call: Call, checked: bool = False) -> Any:
        timer, host_us, kernel = self._timer, self._host_us[side], self._kernels[side]
        if not checked:  # the checked call gets the very tensors that the check will look at
            call = self._operands.bind()
        self._announce(side)
        timer.begin()
        self.restore()
        if checked:
            poison_free_memory(self._output_bytes, self._before.device)
        timer.arm(median(host_us[-3:]) if host_us else 0.0)
        started = time.perf_counter()
        result = kernel(*call.args, **call.kwargs)
        host_us.append((time.perf_counter() - started) * 1e6)
        timer.end()
        self._order.append(side)
        return result

    def _snapshot(self) -> torch.Tensor | None:
        """What the checked call wrote in place. The copy is made inside a sample of its own, which is thrown away."""
        writable = self._operands.writable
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

    def _taken(self, side: Side) -> tuple[float, ...]:
        """Nothing if any call launched no kernel: it cannot have done the work each time."""
        samples = self._times[side][1:]
        return () if None in samples else tuple(sample for sample in samples if sample)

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
