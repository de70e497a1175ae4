"""Times a reference and a candidate in pairs of bursts, until the speedup is known well enough."""

import math
import random
import time
from dataclasses import dataclass

from orchestrator.config import MeasureConfig
from orchestrator.engine.timing import statistics
from orchestrator.engine.timing.bursts import BurstTimer, TimedPair
from orchestrator.records import NOISY_RATIO, Side

_SLOW_PAIRS = 3  # A kernel that takes milliseconds varies little, and gets this many once far past the budget.
_NOISY_BUDGET_MS = 1000.0  # An interval that is too wide to use is worth this much more sampling, whatever the budget.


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

    @property
    def is_noisy(self) -> bool:
        """Whether the speedup's interval is too wide to use."""
        speedup = self.speedup
        return speedup is not None and speedup.high > NOISY_RATIO * speedup.low


@dataclass(frozen=True)
class StoppingRule:
    least_pairs: int
    most_pairs: int
    precision_pct: float
    budget_ms: float

    @classmethod
    def of(cls, config: MeasureConfig, least_pairs: int) -> "StoppingRule":
        return cls(least_pairs, config.max_samples, config.precision_pct, config.budget_ms)

    def reason(self, samples: Samples, spent_ms: float) -> str | None:
        """Why sampling should stop now, if it should."""
        if not (samples.reference and samples.candidate):
            return "no_kernel"
        if statistics.half_width(samples.reference, samples.candidate) * 100 <= self.precision_pct:
            return "precise"
        if len(samples.reference) >= self.most_pairs:
            return "max_samples"
        if spent_ms < self.budget_ms or (spent_ms < _NOISY_BUDGET_MS and samples.is_noisy):
            return None
        return "budget"


def sample(pair: TimedPair, timer: BurstTimer, rule: StoppingRule, seed: int) -> tuple[Samples, str]:
    """Gives the samples, and why it stopped."""
    shuffler, sides = random.Random(seed), list(Side)
    times: dict[Side, list[float | None]] = {side: [] for side in Side}
    pairs, target, spent_ms, started = 0, rule.least_pairs, 0.0, time.perf_counter()
    while True:
        order: list[Side] = []
        fewest = max(_SLOW_PAIRS, pairs + 1)
        while pairs < target and not (pairs >= fewest and spent_ms > 10 * rule.budget_ms):
            if pairs % 2 or shuffler.random() < 0.5:  # Of every two pairs, each side goes first in one.
                sides.reverse()
            run_pair(pair, timer, sides)
            spent_ms = (time.perf_counter() - started) * 1e3
            order += sides
            pairs += 1
        for side, microseconds in zip(order, timer.collect(), strict=True):
            times[side].append(microseconds)
        reference, candidate = (() if None in times[side] else tuple(filter(None, times[side])) for side in Side)
        samples = Samples(reference, candidate)
        if reason := rule.reason(samples, spent_ms):
            return samples, reason
        target = min(rule.most_pairs, pairs + max(2, pairs // 4 * 2))


def run_pair(pair: TimedPair, timer: BurstTimer, sides: list[Side]) -> None:
    """Both sides run on the same new values, in the same buffers."""
    pair.rotation.refresh()
    pair.outputs.begin()
    for side in sides:
        pair.rotation.restore()
        timer.time(side)
    pair.outputs.verify()
