"""How accepted levels move: by a run that was judged against them, and by an acceptance. Pure."""

import math
from datetime import date

from orchestrator.analysis.judging import JudgedCase, Judgement
from orchestrator.analysis.noise import MOST_LUCK
from orchestrator.lake.levels import Acceptance, Level, Levels
from orchestrator.lake.results import WATCHED, CaseResult, Results, Times

SETTLED = 3  # a level is the median of this many measurements, so that one lucky or unlucky run does not make it
# How many runs in a row confirm a gain that was not measured again. When eager gained too, the machine may only be
# having a good night.
_RUNS_TO_CONFIRM = {"candidate": 2, "both": 3}
_UNACCEPTED = "unaccepted"  # the status of a level whose case has only ever failed


def held_to(level: Level) -> CaseResult:
    """A level as one result: the median of its measurements, or the slower of two."""
    first = level.results[0]
    if len(level.results) == 1:
        return first
    times = tuple(_median(_samples(level, at)) for at in range(len(WATCHED)))
    flags = [flag for flag in first.flags if all(flag in result.flags for result in level.results)]
    return CaseResult(times, first.run_id, first.case_id, first.status, first.timer, flags)


def advance(levels: Levels, judgement: Judgement, day: date) -> None:
    """Learn from a complete run. Nothing that it did worse moves a level."""
    current = levels.on(day)
    # A first run's failures are known from the start. Later ones have to be fixed, or accepted.
    first_run = not any(case.base and case.base.has_verdict for case in judgement.cases.values())
    for case_id, case in judgement.cases.items():
        latest, level = case.latest, current.get(case_id)
        if not latest:
            continue
        if level and level.results[0].passed:
            (levels.temporary if level.until else levels.standing)[case_id] = _moved(level, case)
        elif latest.passed or (first_run and not level):
            levels.temporary.pop(case_id, None)  # a failure that was excused for now, and is fixed
            standing = levels.standing.get(case_id)
            kept = standing if standing and standing.results[0].passed else Level((latest,))
            levels.standing[case_id] = kept._replace(accepted_at=level.accepted_at if level else None)
        elif not level:  # noted, or a rerun of this case alone would look like a first run, and excuse its failure
            levels.standing[case_id] = Level((latest._replace(status=_UNACCEPTED) if latest.failed else latest,))


def accept(levels: Levels, acceptance: Acceptance, first: Results, again: Results) -> None:
    """Make a run's results the levels. It skips what this or a later acceptance has moved, so it can be repeated."""
    for case_id in first if acceptance.case_ids is None else acceptance.case_ids:
        existing = (found.get(case_id) for found in (levels.standing, levels.temporary))
        superseded = any(old and old.accepted_at and old.accepted_at >= acceptance.accepted_at for old in existing)
        if superseded or case_id not in first:
            continue
        level = Level(_both(first[case_id], again.get(case_id)), acceptance.accepted_at, acceptance.until)
        old, new = levels.standing.get(case_id), level.results[0]
        if old and old.results[0].passed and new.passed and not new.timer:
            continue  # a run that only checked says nothing of times
        levels.temporary.pop(case_id, None)
        (levels.temporary if level.until else levels.standing)[case_id] = level


def _moved(level: Level, case: JudgedCase) -> Level:
    finding, latest = case.finding, case.latest
    assert case.base and case.first and latest
    if finding.alarm or not latest.passed or not any(latest.times):
        return level._replace(faster_runs=0) if level.faster_runs else level
    if not any(case.base.times):  # the level comes from a run that only checked
        return Level((latest,), level.accepted_at, level.until)
    if latest.timer != case.base.timer:
        return level
    if finding.gain:
        runs = level.faster_runs + 1 + (case.again is not None and finding.side == "candidate")
        if runs >= _RUNS_TO_CONFIRM[finding.side or "both"]:
            return Level(_both(case.first, case.again), level.accepted_at, level.until)
        return level._replace(faster_runs=runs)
    level = level._replace(faster_runs=0) if level.faster_runs else level
    if level.settled and all(level.results[0].times):
        return level  # nearly every case, on nearly every night
    level = level._replace(results=_settling(level, case.base, latest))
    if all(_has_settled(level, at) for at in range(len(WATCHED)) if _samples(level, at)):
        return level._replace(results=(held_to(level),), settled=True)
    return level


def _has_settled(level: Level, at: int) -> bool:
    return (level.settled and level.results[0].times[at] is not None) or len(_samples(level, at)) >= SETTLED


def _settling(level: Level, held: CaseResult, latest: CaseResult) -> tuple[CaseResult, ...]:
    """The level's measurements, joined by those of the new times that it still lacks and that are no real change."""

    def wanted(at: int) -> Times | None:
        old, new = held.times[at], latest.times[at]
        if _has_settled(level, at):
            return None
        return None if old and new and abs(math.log(new.candidate_us / old.candidate_us)) > MOST_LUCK else new

    times = tuple(map(wanted, range(len(WATCHED))))
    repeated = any(result.run_id == latest.run_id for result in level.results)
    if not any(times) or repeated or latest.disturbances - held.disturbances:
        return level.results
    return (*level.results, latest._replace(times=times))


def _both(first: CaseResult, again: CaseResult | None) -> tuple[CaseResult, ...]:
    """A case's two measurements. If they disagree on whether it passes, the one in which it does not."""
    if again is None or not first.passed:
        return (first,)
    if not again.passed:
        return (again,)
    return (first, again) if again.timer == first.timer else (first,)


def _samples(level: Level, at: int) -> list[Times]:
    return [times for result in level.results if (times := result.times[at])]


def _median(samples: list[Times]) -> Times | None:
    if not samples:
        return None
    middle = len(samples) // 2
    by_speedup = sorted(samples, key=lambda times: -times.speedup)[middle]
    return Times(
        sorted(times.reference_us for times in samples)[middle],
        sorted(times.candidate_us for times in samples)[middle],
        by_speedup.speedup,
        by_speedup.speedup_high,
    )
