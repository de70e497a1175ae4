"""Which runs and acceptances a set of accepted levels follows from.

Stored levels list what they are based on. Every other run is added to them, so none is dropped because it overlapped
with another, or because its clock was wrong.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass

from orchestrator.lake import lookup
from orchestrator.lake.levels import Acceptance, read_acceptances, read_based_on
from orchestrator.lake.lookup import TRUNKS
from orchestrator.lake.reader import Reader, start_order
from orchestrator.lake.runs import Run


@dataclass(frozen=True)
class Lineage:
    """The sources of the levels of one series: a backend, GPU model, cache mode, method version and branch."""

    stored: Run | None  # the run whose stored levels are the starting point
    since: list[Run]  # the complete sweeps that those lack, oldest first
    acceptances: list[tuple[Acceptance, Run]]  # likewise, each with the run that it accepts
    based_on: frozenset[str]  # what the resulting levels account for, with the runs of other series


class History:
    """The lake as it counts for one run."""

    def __init__(self, reader: Reader, run: Run, judging: bool = False, hidden: Set[str] = frozenset()) -> None:
        """A sweep that is `judging` itself sees every other run. A later comparison sees the runs that the sweep saw,
        or the earlier ones if the sweep left no record of that."""
        self.reader, self.run = reader, run
        self.acceptances = read_acceptances(reader)
        if reader.has("levels", run):
            unseen = set(reader.run_ids()) - self._based_on(run)
        else:
            unseen = set() if judging else {other.id for other in reader.later_than(run)}
        self._hidden = {run.id, *unseen, *hidden}

    def trunk(self) -> str | None:
        """The branch whose levels the run is held to: main, else master, else no branch, else the run's own."""
        own, present = self.run.branch, {self.run.branch}
        if own == TRUNKS[0]:
            return own
        for other in self._sweeps():
            if _same_kernels(other, self.run):
                present.add(other.branch)
                if other.branch in (*TRUNKS, None, own) and self.reader.has("levels", other):
                    if other.branch:  # A run by hand, with no tag, does not take over from a job that has one.
                        present.discard(None)
                    break
        return next((branch for branch in (*TRUNKS, None) if branch in present), own)

    def lineage(self, like: Run, branch: str | None) -> Lineage:
        """Of a branch, in the series of the run `like`. It reads no run that the stored levels are based on."""

        def in_series(run: Run) -> bool:
            return run.branch == branch and lookup.same_series(run, like)

        def can_start_from(run: Run) -> bool:
            has_levels = _same_mode(run, like) and self.reader.has("levels", run)
            return has_levels and self.run.id not in self._based_on(run)

        stored = next((run for run in self._sweeps() if in_series(run) and can_start_from(run)), None)
        while True:
            based_on = self._based_on(stored) if stored else frozenset()
            added = self.reader.load([one for one in self.reader.run_ids() if one not in based_on])
            added = [run for run in added if run.complete and run.id not in self._hidden]
            # A second measurement that came late brings its sweep back.
            sweeps = filter(self._counts, self.reader.load(sorted({run.parent_id or run.id for run in added})))
            since = sorted(filter(in_series, sweeps), key=start_order)
            # The newest levels by the clock are not the newest if other levels are based on them.
            newer = (run for run in reversed(since) if stored and run.id not in based_on and can_start_from(run))
            if not (newest := next((run for run in newer if stored and stored.id in self._based_on(run)), None)):
                break
            stored = newest
        pending = [one for one in self.acceptances if one.key not in based_on]
        acceptances = [(one, run) for one, run in self.accepted_runs(pending) if in_series(run)]
        based_on = based_on.intersection([*self.reader.run_ids(), *(one.key for one in self.acceptances)])
        based_on |= {run.id for run in added} | {one.key for one, _ in acceptances}
        return Lineage(stored, since, acceptances, based_on)

    def accepted_runs(self, acceptances: list[Acceptance]) -> list[tuple[Acceptance, Run]]:
        """Pairs acceptances with their runs. It leaves out those of a run that is pruned, or does not count here."""
        visible = (one for one in acceptances if one.run_id == self.run.id or one.run_id not in self._hidden)
        return [(one, run) for one in visible if (run := self.reader.get(one.run_id))]

    def predecessor(self, like: Run, branch: str | None, since: list[Run]) -> tuple["History", Run] | None:
        """Finds the series that a new one carries on from. Returns the lake without the new one, and a run of the old.

        That is the same job under another method version, cache mode or backend name, or before its tag changed.
        """
        first = next((run for run in since if _same_mode(run, like)), None)
        branches = {branch, TRUNKS[1], None} if branch in TRUNKS else {branch}

        def precedes(run: Run) -> bool:
            same_series = lookup.same_series(run, like)
            if run.branch == branch:
                return not same_series and not (first and first.traits.accepts_first_failures)
            if first and start_order(run) >= start_order(first):  # Once a branch has begun, no other moves its levels.
                return False
            if first and first.traits.accepts_first_failures:
                return same_series and branch in TRUNKS and run.branch is None
            return run.branch in branches or (branch is None and self.reader.has("levels", run))

        latest: dict[tuple[object, ...], Run] = {}  # of each series, the newest sweep and the newest with stored levels
        for run in self._sweeps():
            if _same_kernels(run, first or like) and precedes(run):
                latest.setdefault((run.backend, run.conditions, run.branch, self.reader.has("levels", run)), run)

        def rank(run: Run) -> tuple[int, ...]:
            """A job comes before a run by hand, and a job that has seen the others before those."""
            seen = self._based_on(run) if self.reader.has("levels", run) else ()
            return run.timed, run.branch == branch, sum(other.id in seen for other in latest.values())

        same_name = [run for run in latest.values() if run.backend == like.backend and self.reader.has("levels", run)]
        if not (found := max(same_name or latest.values(), key=rank, default=None)):
            return None
        hidden = self._hidden | {run.id for run in since}
        if first and found.branch != branch:
            hidden |= {other.id for other in self.reader.later_than(first)}
        return History(self.reader, self.run, judging=True, hidden=hidden), found

    def _sweeps(self) -> Iterator[Run]:
        """Newest first."""
        return filter(self._counts, self.reader.sweeps())

    def _counts(self, run: Run) -> bool:
        return run.complete and run.id not in self._hidden

    def _based_on(self, stored: Run) -> frozenset[str]:
        return read_based_on(self.reader, stored, self.acceptances)


def _same_mode(run: Run, like: Run) -> bool:
    """A run that only checks has no cache mode, and is held to the levels of any."""
    return like.conditions.cache in (None, run.conditions.cache)


def _same_kernels(first: Run, second: Run) -> bool:
    """Whether two runs are of one backend on one GPU model, even if it was renamed or its folder moved between them."""
    if first.gpu_name != second.gpu_name:
        return False
    ignored = {"name": None} | ({"path": None} if first.backend_digest == second.backend_digest else {})
    return first.backend == second.backend or first.config["backend"] | ignored == second.config["backend"] | ignored
