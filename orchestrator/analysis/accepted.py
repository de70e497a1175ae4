"""The accepted levels that a run is held to: the last stored ones, brought up to date from the runs since."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

from orchestrator.analysis import levels as rules
from orchestrator.analysis.compare import Baseline
from orchestrator.analysis.judging import RunJudge
from orchestrator.analysis.verdicts import Pairing
from orchestrator.errors import Exit, UserError
from orchestrator.lake import runs
from orchestrator.lake.levels import Acceptance, Level, Levels, read_acceptances, read_levels
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Lineage, Run, RunName

# An acceptance may have been written while the run that stored the levels was being judged, or by a slower clock.
_OVERLAP = timedelta(days=1)
_LAST_REPLAYED = 3


@dataclass(frozen=True)
class LevelsForRun:
    levels: Levels
    baseline: Baseline | None  # None if no case has a level yet
    own: bool  # they are the levels of the run's own branch, so it may move them


def levels_for(reader: Reader, name: RunName, run: Run) -> LevelsForRun:
    lineage = runs.lineage(reader, run, name.filters.get("branch"))
    acceptances = _acceptances(reader, run)
    levels = _replay(reader, lineage, acceptances)
    own = lineage.branch == run.branch
    if not own:  # what was accepted on this branch counts here alone
        for acceptance, accepted in acceptances:
            if accepted.branch == run.branch:
                _apply(reader, levels, acceptance, accepted)
    current = levels.on(run.started_at.date())
    label = runs.ACCEPTED + (f"@branch:{lineage.branch}" if lineage.branch else "")
    notes = _temporary_notes(levels, run, [acceptance for acceptance, _ in acceptances])
    return LevelsForRun(levels, _baseline(reader, label, current, run, notes) if current else None, own)


def named_baseline(reader: Reader, name: str, run: Run) -> Run | Baseline:
    """What BASE means to `compare`, which writes nothing."""
    parsed = RunName.parse(name)
    if parsed.word != runs.ACCEPTED:
        return reader.find(name)
    if baseline := levels_for(reader, parsed, run).baseline:
        return baseline
    raise UserError(f"No complete run before {run.id} has set accepted levels for it.", Exit.NOTHING)


def _baseline(reader: Reader, label: str, current: dict[str, Level], run: Run, notes: list[str]) -> Baseline:
    sources = Counter(level.results[0].run_id for level in current.values())
    stored = (reader.get(run_id) for run_id, _ in sources.most_common())
    source = next(filter(None, stored), run)  # levels outlast the runs that they came from
    return Baseline(
        label,
        (source.parent_id and reader.get(source.parent_id)) or source,
        {case_id: rules.held_to(level) for case_id, level in current.items()},
        accepted=True,
        measured_once=_measured_once(current),
        notes=notes,
    )


def _measured_once(current: dict[str, Level]) -> set[str]:
    return {case_id for case_id, level in current.items() if len(level.results) == 1 and not level.settled}


def _acceptances(reader: Reader, run: Run) -> list[tuple[Acceptance, Run]]:
    """Each with the run that it accepts, if that is this run or an earlier one of its series."""
    found = read_acceptances(reader)
    stored = {one.run_id for one in found}.intersection(reader.run_ids())
    accepted = {other.id: other for other in reader.load(sorted(stored)) if runs.same_series(other, run)}
    return [
        (one, accepted[one.run_id])
        for one in found
        if one.run_id in accepted and accepted[one.run_id].started_at <= run.started_at
    ]


def _replay(reader: Reader, lineage: Lineage, acceptances: list[tuple[Acceptance, Run]]) -> Levels:
    levels = read_levels(reader, lineage.stored) if lineage.stored else Levels()
    events: list[tuple[datetime, Run, Acceptance | None]] = [
        (run.started_at, run, None) for run in _worth_replaying(lineage.since)
    ]
    for acceptance, accepted in acceptances:
        when = max(acceptance.accepted_at, accepted.started_at)
        if lineage.includes(accepted) and not (lineage.stored and when < lineage.stored.started_at - _OVERLAP):
            events.append((when, accepted, acceptance))
    for _, run, event in sorted(events, key=lambda event: event[0]):
        if event:
            _apply(reader, levels, event, run)
        else:
            _learn(reader, levels, run)
    return levels


def _worth_replaying(since: list[Run]) -> list[Run]:
    """Of many runs of the same cases, the first few set the levels, and the last few show the gains that lasted."""
    alike = defaultdict(list)
    for run in since:
        alike[run.suite, run.timed, json.dumps(run.config["operators"])].append(run)
    return [
        run
        for group in alike.values()
        for at, run in enumerate(group)
        if at < rules.SETTLED or at >= len(group) - _LAST_REPLAYED or run.planned > group[at - 1].planned
    ]


def _learn(reader: Reader, levels: Levels, run: Run) -> None:
    first, day = reader.results([run]), run.started_at.date()
    current = {case_id: level for case_id, level in levels.on(day).items() if case_id in first}
    base = {case_id: rules.held_to(level) for case_id, level in current.items()}
    again = reader.results(runs.second_measurements(reader, run))
    judgement = RunJudge(base, first, Pairing(None, True), measured_once=_measured_once(current)).judgement(again)
    rules.advance(levels, judgement, day)


def _apply(reader: Reader, levels: Levels, acceptance: Acceptance, run: Run) -> None:
    rules.accept(levels, acceptance, reader.results([run]), reader.results(runs.second_measurements(reader, run)))


def _temporary_notes(levels: Levels, run: Run, acceptances: list[Acceptance]) -> list[str]:
    """What is excused for now, and for a week after, what no longer is."""
    in_force = {level.accepted_at for level in levels.temporary.values()}
    day = run.started_at.date()
    return [
        f"{'Accepted until' if day <= one.until else 'An acceptance ended on'} {one.until}: {one.reason}"
        for one in acceptances
        if one.until and one.accepted_at in in_force and day <= one.until + timedelta(days=7)
    ]
