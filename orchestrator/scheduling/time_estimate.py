"""How long the rest of a sweep will take. Pure: the caller reads the clock."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from orchestrator.records import Case
from orchestrator.sharding import slowness

# Rare operators come first and pay for first calls, so the guess fills in until this share of the cases is done.
_TRUSTED_SHARE = 0.05


class TimeLeft:
    """Slow families run first, so the pace so far is not that of the rest. Each degree of slowness has its own pace.

    One that has not begun is guessed from the others. A measured pace replaces the guess, since a backend that
    declines convolutions is through them at once.
    """

    def __init__(self, cases: Iterable[Case], now: float) -> None:
        self._waiting = {case.id: slowness(case) for case in cases}
        self._total = Counter(self._waiting.values())  # This and the next two are by slowness.
        self._done: Counter[int] = Counter()
        self._spent_s: defaultdict[int, float] = defaultdict(float)
        self._last = now

    def finish(self, case_ids: Iterable[str], now: float) -> None:
        """These cases share the time since the last ones ended. A case that gets a second row counts once."""
        if ended := [self._waiting.pop(case_id) for case_id in case_ids if case_id in self._waiting]:
            unit_s, self._last = (now - self._last) / sum(ended), now
            for degree in ended:
                self._done[degree] += 1
                self._spent_s[degree] += unit_s * degree

    def seconds(self) -> float | None:
        """None before the first case has ended, and after the last."""
        if not (self._done and self._waiting):
            return None
        return sum(count * self._pace_s(degree) for degree, count in (self._total - self._done).items())

    def _pace_s(self, degree: int) -> float:
        guess_s = degree * sum(self._spent_s.values()) / sum(slow * count for slow, count in self._done.items())
        weight = max(0.0, _TRUSTED_SHARE * self._total[degree] - self._done[degree])
        return (self._spent_s[degree] + weight * guess_s) / (self._done[degree] + weight)
