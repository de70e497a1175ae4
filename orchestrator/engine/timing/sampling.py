"""Times a reference and a candidate in pairs of bursts, until the speedup is known well enough."""

import math
import random
from dataclasses import dataclass

from orchestrator.config import MeasureConfig
from orchestrator.engine.timing import statistics
from orchestrator.engine.timing.bursts import BurstTimer, TimedPair
from orchestrator.platform.gpu_lease import LEASE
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
    """Gives the samples, and why it stopped.

    Pairs are taken in batches, with nothing between them that waits for the GPU. Their outputs are checked afterwards.
    """
    sampler = _Sampler(pair, timer, rule, seed)
    while not sampler.reason:
        # Values that a recipe has to draw are too slow to make in case they are needed.
        wanted = sampler.target if pair.rotation.redraws else rule.most_pairs
        batch = min(pair.batch_pairs, wanted - sampler.pairs)
        pair.rotation.draw_ahead(batch)
        timer.prepare(batch)
        sampler.take(batch)
        pair.outputs.verify()
    return sampler.samples, sampler.reason


class _Sampler:
    def __init__(self, pair: TimedPair, timer: BurstTimer, rule: StoppingRule, seed: int) -> None:
        self._pair, self._timer, self._rule, self._shuffler = pair, timer, rule, random.Random(seed)
        self._sides = list(Side)
        self._started: float | None = None  # The budget runs from the first burst.
        self._uncollected: list[Side] = []
        self._times: dict[Side, list[float | None]] = {side: [] for side in Side}
        self.pairs, self.target = 0, rule.least_pairs  # The rule is next asked after `target` pairs.
        self.samples, self.reason = Samples((), ()), ""

    def take(self, batch: int) -> None:
        """Takes that many pairs, or fewer if the rule says to stop."""
        self._started = started = self._started or LEASE.clock()
        for _ in range(batch):
            if self.pairs % 2 or self._shuffler.random() < 0.5:  # Of every two pairs, each side goes first in one.
                self._sides.reverse()
            run_pair(self._pair, self._timer, self._sides)
            self._uncollected += self._sides
            self.pairs += 1
            is_slow = self.pairs >= _SLOW_PAIRS and (LEASE.clock() - started) * 1e3 > 10 * self._rule.budget_ms
            if self.pairs >= self.target or is_slow:
                self._collect()
                self.reason = self._rule.reason(self.samples, (LEASE.clock() - started) * 1e3) or ""
                self.target = min(self._rule.most_pairs, self.pairs + max(2, self.pairs // 4 * 2))
            if self.reason:
                return
        self._collect()

    def _collect(self) -> None:
        for side, microseconds in zip(self._uncollected, self._timer.collect(), strict=True):
            self._times[side].append(microseconds)
        self._uncollected.clear()
        self.samples = Samples(*(() if None in times else tuple(filter(None, times)) for times in self._times.values()))


def run_pair(pair: TimedPair, timer: BurstTimer, sides: list[Side]) -> None:
    """Runs both sides on the same new values, in the same buffers. `pair.outputs.verify` has to follow."""
    pair.rotation.refresh()
    pair.outputs.begin()
    for side in sides:
        pair.rotation.restore()
        timer.time(side)
    pair.outputs.end()


def run_untimed_pair(pair: TimedPair, timer: BurstTimer) -> None:
    timer.prepare(1)
    run_pair(pair, timer, list(Side))
    timer.collect()
    pair.outputs.verify()
