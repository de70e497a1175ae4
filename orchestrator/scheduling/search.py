"""Decides which setting `tune` tries next on which case, and which few settings it ships. It does no I/O.

A case's settings are listed and then screened. The fastest get the whole check. The best of those is measured again,
since the least of several noisy times is too low. Last, each case is checked with the setting that it is to share.
"""

import heapq
import itertools
import json
import math
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.backends.loading.tuning.lookup import distance
from orchestrator.config import TuneConfig
from orchestrator.records import FAILURES, Case, Measurement, SearchSpace, Setting, Stage, Status, StoredTrials, Trial

_DROP = 1.25  # A setting whose first samples are this many times the best so far gets no more.
_FINALISTS, _FINALIST_GAP = 6, 1.08  # So many of the fastest are checked, if they were screened this near the best.
_NEIGHBOURS = 4
_FIRST_PASS, _PASS_GROWTH = 16, 4  # Every case gets some trials before any gets many, in case time runs out.
_SAMPLED = 0.25  # Of the trials in a space that is too large to try whole. The rest follow the best so far.
_FAULTS = (Status.CRASHED, Status.TIMEOUT)
_MAX_FAULTS = 2  # A setting that has ended so many processes, and has run nowhere, is not tried on further cases.


def key_of(setting: Setting) -> str:
    return json.dumps(setting, sort_keys=True)


@dataclass
class _Operator:
    """What the cases of one operator share."""

    cases: list["CaseSearch"] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    has_run: set[str] = field(default_factory=set)
    has_failed: set[str] = field(default_factory=set)


class CaseSearch:
    """Settings go by `key_of` here. One that is under way has no row yet."""

    def __init__(self, case: Case, operator: _Operator, config: TuneConfig) -> None:
        self.case, self.operator, self._config = case, operator, config
        self.space: SearchSpace | None = None
        self.rows: dict[Stage, dict[str, Measurement | None]] = {stage: {} for stage in Stage}
        self.screened: dict[str, float] = {}  # The time of each that ran, and is not known to be wrong.
        self.under_way = 0
        self.shipped: str | None = None
        self._fastest: str | None = None
        self._frontier: list[tuple[float, str]] = []  # A heap of those whose neighbours may be untried.
        self._untried: dict[str, Iterator[str]] = {}  # What is left of those neighbours.
        self._place = len(operator.cases)
        operator.cases.append(self)

    @property
    def planned(self) -> int:
        return min(math.prod(map(len, self.space.axes)), self._config.trials) if self.space else 0

    @property
    def best(self) -> str | None:
        """The setting that was fastest in the check, once it has passed again."""
        return key if (key := self._leader()) and self.time_us(Stage.CONFIRM, key) else None

    def time_us(self, stage: Stage, key: str) -> float | None:
        """Only of a setting that passed. Where a check takes no time, as in Triton's interpreter, screening's."""
        row = self.rows[stage].get(key)
        return row.candidate_us or self.screened.get(key) if row and row.status is Status.PASSED else None

    def record(self, stage: Stage, key: str, row: Measurement) -> None:
        self.rows[stage][key] = row
        if row.status in FAILURES:
            self.operator.has_failed.add(key)
            self.operator.faults[key] += row.status in _FAULTS
        if stage is Stage.SCREEN:
            heapq.heappush(self._frontier, (row.candidate_us or math.inf, key))
            if row.candidate_us:
                self.operator.has_run.add(key)
                self.screened[key] = row.candidate_us
                self._fastest = min(key, self._fastest or key, key=self.screened.__getitem__)
        elif row.status is not Status.PASSED and key in self.screened:
            del self.screened[key]
            self._fastest = min(self.screened, key=self.screened.__getitem__, default=None)

    def holds(self, key: str) -> bool:
        assert self.space
        setting = json.loads(key)
        parts = [{name: setting[name] for name in names if name in setting} for names in self._names]
        return sum(map(len, parts)) == len(setting) and all(map(list.__contains__, self.space.axes, parts))

    def next_to_screen(self, allowance: int) -> Trial | None:
        tried, operator = self.rows[Stage.SCREEN], self.operator
        if len(tried) >= min(allowance, self.planned):
            return None
        if self._has_unchecked_leader():
            return Trial(Stage.CHECK, json.loads(self._fastest or ""))
        winners = (key for near in self._neighbours if (key := near._fastest) and key not in tried and self.holds(key))
        for key in itertools.chain(winners, self._sample, self._near_the_best()):
            if key not in tried and (operator.faults[key] < _MAX_FAULTS or key in operator.has_run):
                cutoff_us = _DROP * self.screened[self._fastest] if self._fastest else math.inf
                return Trial(Stage.SCREEN, json.loads(key), cutoff_us)
        return None

    def next_to_check(self) -> Trial | None:
        """Call it once screening has ended. A finalist that fails makes room for the next."""
        checks, ranked = self.rows[Stage.CHECK], heapq.nsmallest(_FINALISTS, self.screened, self.screened.__getitem__)
        unjudged = [row for row in checks.values() if row and row.status not in (Status.PASSED, *FAILURES)]
        if not (self.space and ranked) or len(unjudged) >= _FINALISTS:
            return None
        wanted = [key for key in ranked if self.screened[key] <= _FINALIST_GAP * self.screened[ranked[0]]]
        if self.space.default and (default := key_of(self.space.default)) not in self.operator.has_failed:
            wanted.append(default)
        if unchecked := [key for key in wanted if key not in checks]:
            return Trial(Stage.CHECK, json.loads(unchecked[0]))
        leader = None if self.under_way or self.best else self._leader()
        return Trial(Stage.CONFIRM, json.loads(leader)) if leader else None

    def slowdowns(self) -> dict[str, float]:
        """Each usable setting's time over the best's: from their checks, or until it has had one, from screening."""
        best, checked = self.best, self._checked()
        if not best:
            return {}
        return {
            key: checked[key] / checked[best] if key in checked else time / self.screened[best]
            for key, time in self.screened.items()
        }

    def _has_unchecked_leader(self) -> bool:
        """A setting that is fast because it is wrong must not steer the search, or set the others' cutoff."""
        checked = (self.screened[key] for key in self.rows[Stage.CHECK] if key in self.screened)
        if not self._fastest or len(self.screened) < _FIRST_PASS // 2:
            return False
        return _DROP * self.screened[self._fastest] < min(checked, default=math.inf)

    def _checked(self) -> dict[str, float]:
        """A default that lies outside the space is checked, and cannot win."""
        keys = (key for key in self.rows[Stage.CHECK] if key in self.screened)
        return {key: time for key in keys if (time := self.time_us(Stage.CHECK, key))}

    def _leader(self) -> str | None:
        times = self._checked()
        return min(times, key=times.__getitem__, default=None)

    @cached_property
    def _names(self) -> list[set[str]]:
        assert self.space
        return [{name for option in axis for name in option} for axis in self.space.axes]

    @cached_property
    def _neighbours(self) -> list["CaseSearch"]:
        assert self.space
        own = self.space.arguments
        gaps = {one: distance(own, one.space.arguments) for one in self.operator.cases if one.space and one is not self}
        return heapq.nsmallest(_NEIGHBOURS, gaps, gaps.__getitem__)

    @cached_property
    def _sample(self) -> Iterator[str]:
        """All cases have the same, so that each build serves them all. Each starts elsewhere, and builds its part."""
        assert self.space
        axes, size = self.space.axes, math.prod(map(len, self.space.axes))
        count = size if size <= self._config.trials else math.ceil(_SAMPLED * self._config.trials)
        numbers = deque(random.Random(0).sample(range(min(size, 2**62)), count))
        numbers.rotate(-count * self._place // len(self.operator.cases))

        def setting_at(number: int) -> Setting:
            setting: Setting = {}
            for axis in axes:
                number, at = divmod(number, len(axis))
                setting |= axis[at]
            return setting

        default = [key for key in [key_of(self.space.default or {})] if self.holds(key)]
        return itertools.chain(default, (key_of(setting_at(number)) for number in numbers))

    def _near_the_best(self) -> Iterator[str]:
        """The settings that differ on one axis from the fastest, then from the second fastest, and so on."""
        while self._frontier:
            time_us, key = self._frontier[0]
            if time_us < math.inf and key not in self.screened:  # It has failed the check.
                heapq.heapreplace(self._frontier, (math.inf, key))
                continue
            # Leaving this loop early would close a bare generator, and does not close a chain.
            yield from self._untried.setdefault(key, itertools.chain(self._changes_of(json.loads(key))))
            del self._untried[heapq.heappop(self._frontier)[1]]

    def _changes_of(self, centre: Setting) -> Iterator[str]:
        """An option may hold several parameters, as an autotuner's config does. The smallest changes come first."""
        assert self.space
        changes = [(names, option) for names, axis in zip(self._names, self.space.axes, strict=True) for option in axis]
        changes.sort(key=lambda change: sum(centre.get(name) != change[1].get(name) for name in change[0]))
        for names, option in changes:
            yield key_of({name: value for name, value in centre.items() if name not in names} | option)


class Search:
    """`assign` gives trials out, and each has to come back through `finish`."""

    def __init__(self, cases: Sequence[Case], config: TuneConfig) -> None:
        self._config = config
        self.stored: StoredTrials = {}  # Earlier trials, which a case takes in once its space is known.
        self.operators = {case.op: _Operator() for case in cases}
        self.cases = [CaseSearch(case, self.operators[case.op], config) for case in cases]
        self.phase, self.under_way = Stage.LIST, 0
        self._allowance = _FIRST_PASS
        self._open = OrderedDict.fromkeys(self.cases)  # Those that may have a trial to give in this phase.
        self._sharing: deque[tuple[CaseSearch, Trial]] = deque()
        self.is_done = False

    def stop_screening(self) -> None:
        self._allowance = 0

    def assign(self, previous: CaseSearch | None = None) -> tuple[CaseSearch, Trial] | None:
        """A process stays with its `previous` case if it can, since it holds that one's inputs."""
        while not (found := self._next(previous)) and not self.is_done:
            if self.under_way and not (self.phase is Stage.SCREEN and 0 < self._allowance < self._config.trials):
                return None
            self._advance()
        if found:
            search, trial = found
            search.rows[trial.stage][key_of(trial.setting)] = None
            search.under_way += 1
            self.under_way += 1
        return found

    def finish(self, search: CaseSearch, trial: Trial, row: Measurement, space: SearchSpace | None = None) -> None:
        search.under_way -= 1
        self.under_way -= 1
        search.record(trial.stage, key_of(trial.setting), row)
        if space:
            search.space = space
            default = Stage.CHECK, key_of(space.default or {})
            stored = self.stored.get(search.case.id, {})
            for stage, key in sorted(stored, key=lambda one: list(Stage).index(one[0])):
                if search.holds(key) or (stage, key) == default:
                    search.record(stage, key, stored[stage, key])
        self._open[search] = None

    def _next(self, previous: CaseSearch | None) -> tuple[CaseSearch, Trial] | None:
        if self._sharing:
            return self._sharing.popleft()
        if previous and (trial := self._trial_of(previous)):
            return previous, trial
        while self._open:
            if trial := self._trial_of(search := self._open.popitem(last=False)[0]):
                self._open[search] = None
                return search, trial
        return None

    def _trial_of(self, search: CaseSearch) -> Trial | None:
        if self.phase is Stage.LIST:
            return None if search.rows[Stage.LIST] else Trial(Stage.LIST, self._config.space)
        return search.next_to_screen(self._allowance) if self.phase is Stage.SCREEN else search.next_to_check()

    def _advance(self) -> None:
        self._open = OrderedDict.fromkeys(self.cases)
        if self.phase is Stage.LIST:
            self.phase = Stage.SCREEN
        elif self.phase is Stage.SCREEN and 0 < self._allowance < self._config.trials:
            self._allowance *= _PASS_GROWTH
        elif self.phase is Stage.SCREEN:
            self.phase = Stage.CHECK
        else:
            for operator in self.operators.values():
                _share(operator, 1 + self._config.within_pct / 100)
            shipped = ((search, search.shipped) for search in self.cases if search.shipped)
            unchecked = ((search, key) for search, key in shipped if key not in search.rows[Stage.CHECK])
            self._sharing += ((search, Trial(Stage.CHECK, json.loads(key))) for search, key in unchecked)
            self.is_done = not self._sharing


def _share(operator: _Operator, limit: float) -> None:
    """A greedy set cover: it takes the setting that is good enough for most cases, until each case has one."""
    serves: dict[str, dict[CaseSearch, float]] = {}
    for search in operator.cases:
        search.shipped = None
        for key, slowdown in search.slowdowns().items():
            if slowdown <= limit:
                serves.setdefault(key, {})[search] = slowdown
    while serves:
        key = min(serves, key=lambda key: (key in operator.has_failed, -len(serves[key]), sum(serves[key].values())))
        for search in (served := serves.pop(key)):
            search.shipped = key
        remaining = ((other, {one: own[one] for one in own if one not in served}) for other, own in serves.items())
        serves = {other: own for other, own in remaining if own}
