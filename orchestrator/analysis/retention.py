"""Which of the runs that a user wants pruned have to stay.

What `baseline=accepted` rests on is found by asking it, for the next sweep of each branch that has levels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from orchestrator.analysis.accepted import levels_for
from orchestrator.analysis.compare import HISTORY_RUNS
from orchestrator.lake import runs
from orchestrator.lake.lease import Lease
from orchestrator.lake.levels import read_acceptances
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run, RunName
from orchestrator.lake.schema import SCHEMA_VERSION
from orchestrator.lake.store import Store

_RUNNING = "it is still being written"
_LATER_FORMAT = "a later version wrote it"
_ACCEPTED = "it was accepted"
_LEVELS = "accepted levels rest on it"
_NOISE = "the noise bound rests on it"
BASELINE_REASONS = (_ACCEPTED, _LEVELS, _NOISE)


@dataclass(frozen=True)
class Choice:
    run: Run
    kept_because: str | None  # None if it can go


@dataclass(frozen=True)
class _Question:
    """A sweep that is held to one branch's levels, and whose verdicts must not change."""

    name: RunName
    run: Run


class _NotingReader(Reader):
    """Notes the runs whose results or levels are read."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.consulted: set[str] = set()

    def read(self, table: str, run_ids: Iterable[str] | None = None, columns: list[str] | None = None) -> pa.Table:
        if run_ids is not None and table in ("measurements", "levels"):
            run_ids = list(run_ids)
            self.consulted.update(run_ids)
        return super().read(table, run_ids, columns)


def choose(store: Store, unwanted: Callable[[Run], bool], keep_baselines: bool = True) -> list[Choice]:
    """The unwanted runs, oldest first. A sweep and its second measurements go or stay together."""
    reader = _NotingReader(store)
    reader.run_ids("levels")  # one listing, in place of one for each day
    sweep_of = {run.id: reader.runs.get(run.parent_id or "", run) for run in reader.runs.values()}
    chosen = [run for run in reader.runs.values() if unwanted(sweep_of[run.id])]
    reasons: dict[str, str] = {}  # by sweep

    def keep(run_ids: Iterable[str], why: str) -> None:
        for run_id in sweep_of.keys() & run_ids:
            reasons.setdefault(sweep_of[run_id].id, why)

    def going() -> set[str]:
        return {run.id for run in chosen if sweep_of[run.id].id not in reasons}

    keep((run.id for run in chosen if not run.complete and Lease(store, run.id).holder()), _RUNNING)
    keep((run.id for run in chosen if run.start["schema_version"] > SCHEMA_VERSION), _LATER_FORMAT)
    if keep_baselines and going():
        keep((acceptance.run_id for acceptance in read_acceptances(reader)), _ACCEPTED)
        questions = list(_questions(reader, going()))
        answers = [levels_for(reader, question.name, question.run) for question in questions]
        keep(reader.consulted.union(*(answer.levels.run_ids for answer in answers)), _LEVELS)
        for question, answer in zip(questions, answers, strict=True):
            if answer.baseline:
                keep(_noise_history(reader, question.run, answer.baseline.run.branch), _NOISE)
        # Which runs are replayed depends on their neighbours, so even one that was not read can matter.
        for question, answer in zip(questions, answers, strict=True):
            since = {run.id for run in runs.lineage(reader, question.run, question.name.filters.get("branch")).since}
            if since & going() and levels_for(Reader(store, going()), question.name, question.run) != answer:
                keep(since, _LEVELS)
    return [Choice(run, reasons.get(sweep_of[run.id].id)) for run in chosen]


def _questions(reader: Reader, going: set[str]) -> Iterator[_Question]:
    """For each branch that has levels, its newest sweep and its next. Also each series' newest, unless it is to go."""
    series = defaultdict(list)
    for run in runs.sweeps(reader):
        if run.complete:
            series[run.backend, run.conditions].append(run)
    for sweeps in series.values():
        newest = {run.branch: run for run in reversed(sweeps)}
        holders = {runs.lineage(reader, _next_after(reader, run, branch)).branch for branch, run in newest.items()}
        for branch in holders | {run.branch for run in sweeps if reader.has("levels", run)}:
            name = RunName(runs.ACCEPTED, {"branch": branch} if branch else {})
            yield _Question(name, _next_after(reader, newest.get(branch, sweeps[0]), branch))
            if branch in newest:
                yield _Question(name, newest[branch])
        if sweeps[0].id not in going and sweeps[0].branch not in holders:
            yield _Question(RunName(runs.ACCEPTED, {}), sweeps[0])


def _next_after(reader: Reader, like: Run, branch: str | None) -> Run:
    """A sweep that has not run yet: like another, on a branch, and later than any in the lake."""
    when = max(datetime.now(UTC), next(reversed(reader.runs.values())).started_at) + timedelta(seconds=2)
    tags = {"branch": branch} if branch else {}
    return Run([like.start | {"run_id": f"r{when:%Y%m%d-%H%M%S}-000000", "occurred_at": when, "tags": tags}])


def _noise_history(reader: Reader, run: Run, branch: str | None) -> set[str]:
    """Small runs are no history for a large one, so this is for a sweep of this size and for one of the largest."""
    largest = max(other.planned for other in reader.runs.values() if runs.same_series(other, run))
    sized = (Run([run.start | {"cases": cases}]) for cases in {run.planned, largest})
    return {other.id for one in sized for other in runs.noise_history(reader, one, branch, HISTORY_RUNS)}
