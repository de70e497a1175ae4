"""The accepted levels that a run is held to: the last stored ones, plus the acceptances and runs that those lack."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from orchestrator.analysis.regression import levels as rules
from orchestrator.analysis.regression.compare import Baseline
from orchestrator.analysis.regression.gpus import measure_gpus, results_on
from orchestrator.analysis.regression.judging import RunJudge
from orchestrator.analysis.regression.lineage import History
from orchestrator.analysis.regression.verdicts import Pairing
from orchestrator.errors import Exit, UserError
from orchestrator.lake import lookup
from orchestrator.lake.levels import AcceptedLevel, Levels, read_levels
from orchestrator.lake.names import ACCEPTED, RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import Results
from orchestrator.lake.runs import Run
from orchestrator.records import FAILURES, Status

_MAX_REPLAYED_ROWS = 100_000  # about ten seconds of judging
_ROWS_OF_OVERHEAD = 1000  # Opening a run takes as long as judging this many.
_LAST_REPLAYED = 3


@dataclass(frozen=True)
class LevelsForRun:
    levels: Levels
    baseline: Baseline | None  # None if there is nothing to judge: no case has a level yet, and none fails
    own: bool  # they are the levels of the run's own branch, so it may move them
    based_on: frozenset[str] = field(compare=False)  # what they account for, to be stored with them
    needed_runs: set[str] = field(compare=False)  # those without which the levels would be different


class _Replayed(NamedTuple):
    levels: Levels
    based_on: frozenset[str]
    needed_runs: set[str]


def levels_for(reader: Reader, name: RunName, run: Run, judging: bool = False) -> LevelsForRun:
    """`judging` is for the sweep itself, as opposed to a later `compare`."""
    history = History(reader, run, judging)
    trunk = name.filters.get("branch") or history.trunk()
    levels, based_on, needed_runs = _replay(history, run, trunk)
    rows = reader.read("measurements", [run.id], ["case_id", "status"]).to_pydict()
    statuses = dict(zip(*rows.values(), strict=True))
    passed = {case_id for case_id, status in statuses.items() if status == Status.PASSED}
    if trunk != run.branch:
        needed_runs |= _add_branch_levels(history, levels, passed)
    current = levels.on(run.started_at.date())
    baseline = None
    if current or any(status in FAILURES for status in statuses.values()):
        label = ACCEPTED + (f"@branch:{trunk}" if trunk else "")
        notes = [*_untagged_note(run, trunk), *_series_note(reader, run, current, passed)]
        notes += _temporary_notes(history, levels)
        source = _main_source(reader, [level for level in current.values() if level.timed] or current.values()) or run
        baseline = Baseline(label, source, trunk, rules.held_results(current), current, notes)
    return LevelsForRun(levels, baseline, trunk == run.branch, based_on, needed_runs | levels.run_ids)


def named_baseline(reader: Reader, name: str, run: Run) -> Run | Baseline:
    """What BASE means to `compare`, which writes nothing."""
    parsed = RunName.parse(name)
    if parsed.word != ACCEPTED:
        return reader.find(name)
    if baseline := levels_for(reader, parsed, run).baseline:
        return baseline
    raise UserError(f"No complete run before {run.id} has set accepted levels for it.", Exit.NOTHING)


def _replay(history: History, like: Run, branch: str | None, only: Set[str] | None = None) -> _Replayed:
    """Works out a branch's levels in the series of the run `like`. `only` narrows the cases to learn."""
    reader, lineage = history.reader, history.lineage(like, branch)
    levels, needed = Levels(), set[str]()
    if lineage.stored:
        levels, needed = read_levels(reader, lineage.stored), {lineage.stored.id}
    elif found := history.predecessor(like, branch, lineage.since):
        earlier, predecessor = found
        levels, _, needed = _replay(earlier, predecessor, predecessor.branch, only)
        if not lookup.same_series(predecessor, like):
            rules.forget_times(levels)
    for acceptance, run in lineage.acceptances:
        rules.accept(levels, acceptance, *_measurements(reader, run))
    for run in _worth_replaying(lineage.since):
        first, again = _measurements(reader, run)
        first = {case_id: result for case_id, result in first.items() if only is None or case_id in only}
        superseded = {one.accepted_at for one in history.acceptances if one.supersedes(run)}
        current = levels.on(run.started_at.date(), superseded)
        current = {case_id: current[case_id] for case_id in first if case_id in current}
        judge = RunJudge(rules.held_results(current), first, Pairing(None, True), levels=current)
        if rules.advance(levels, judge.judgement(again), run, superseded):
            needed.add(run.id)
    return _Replayed(levels, lineage.based_on, needed)


def _measurements(reader: Reader, run: Run) -> tuple[Results, Results]:
    """A run's own, and its second measurement's."""
    gpus = measure_gpus(reader, run)
    return results_on(gpus, reader, [run]), results_on(gpus, reader, lookup.second_measurements(reader, run))


def _worth_replaying(since: list[Run]) -> list[Run]:
    """All, if that is quick. Otherwise, of each suite, the first few runs, which set the levels, and the last few."""
    if sum(run.planned + _ROWS_OF_OVERHEAD for run in since) <= _MAX_REPLAYED_ROWS:
        return since
    alike = defaultdict(list)
    for run in since:
        alike[run.suite, run.timed, json.dumps(run.config["operators"])].append(run)
    kept = {
        run.id
        for group in alike.values()
        for at, run in enumerate(group)
        if at < rules.SETTLED or at >= len(group) - _LAST_REPLAYED or run.planned > group[at - 1].planned
    }
    return [run for run in since if run.id in kept]


def _add_branch_levels(history: History, levels: Levels, passed: set[str]) -> set[str]:
    """Adds a branch's own levels, for the cases that the trunk lacks and for those accepted on the branch.

    Returns the runs that they need.
    """
    run = history.run
    current = levels.on(run.started_at.date())
    lacking = {case_id for case_id in passed if rules.says_nothing(current.get(case_id), run.timed)}
    accepted = [one for one, other in history.accepted_runs(history.acceptances) if other.branch == run.branch]
    if not (lacking or accepted):
        return set()
    whole_run = any(one.case_ids is None for one in accepted)
    only = None if whole_run else lacking.union(*(one.case_ids or () for one in accepted))
    own = _replay(history, run, run.branch, only)
    rules.overlay(levels, own.levels, lacking, {one.accepted_at for one in accepted})
    return own.needed_runs


def _main_source(reader: Reader, levels: Iterable[AcceptedLevel]) -> Run | None:
    """The sweep that most of some levels rest on, of those that have not been pruned."""
    sources = Counter(level.results[0].run_id for level in levels)
    source = next(filter(None, (reader.get(run_id) for run_id, _ in sources.most_common())), None)
    return (source and source.parent_id and reader.get(source.parent_id)) or source


def _untagged_note(run: Run, trunk: str | None) -> list[str]:
    if run.branch or not trunk:
        return []
    return [
        f"This run has no tags.branch, so it is held to the levels of {trunk} and does not move them. "
        f"If it is a run of {trunk}, set tags.branch={trunk}."
    ]


def _series_note(reader: Reader, run: Run, current: dict[str, AcceptedLevel], passed: set[str]) -> list[str]:
    """Says why the times of levels that come from another series cannot be compared, and what to do."""
    carried = [level for case_id in passed if (level := current.get(case_id)) and level.passed and not level.timed]
    source = _main_source(reader, carried)
    if not (source and run.timed) or lookup.same_series(source, run):
        return []
    cause = source.conditions.mismatch(run.conditions) or f"backend.name {source.backend} against {run.backend}"
    return [
        f"Times cannot be compared with the accepted levels: {cause}. Verdicts still are. If the change is meant, run "
        "the job again: its times become the new levels, except in cases that were slower, which need `accept`."
    ]


def _temporary_notes(history: History, levels: Levels) -> list[str]:
    """What is excused for now, and for a week after, what no longer is."""
    in_force = {level.accepted_at for level in levels.temporary.values()}
    day = history.run.started_at.date()
    return [
        f"{'Accepted until' if day <= one.until else 'An acceptance ended on'} {one.until}: {one.reason}"
        for one in history.acceptances
        if one.until and one.accepted_at in in_force and day <= one.until + timedelta(days=7)
    ]
