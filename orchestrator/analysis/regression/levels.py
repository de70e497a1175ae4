"""How accepted levels move: by a run that was judged against them, and by an acceptance. Pure."""

import math
from collections.abc import Set
from datetime import datetime
from statistics import median_high

from orchestrator.analysis.regression.judging import JudgedCase, Judgement
from orchestrator.analysis.regression.noise import MAX_LUCK
from orchestrator.analysis.regression.verdicts import ChangeKind
from orchestrator.lake.levels import Acceptance, AcceptedLevel, Levels
from orchestrator.lake.results import SLOW_GPU, WATCHED, CaseResult, CaseTimes, Results
from orchestrator.lake.runs import Run

SETTLED = 3  # a level is the median of this many measurements, so that one lucky or unlucky run does not make it
# How many runs in a row confirm a gain that was not measured again. When eager gained too, the machine may only be
# having a good night.
_RUNS_TO_CONFIRM = {"candidate": 2, "both": 3}
_UNACCEPTED = "unaccepted"  # the status of a level whose case has only ever failed
_NO_TIMES = (None,) * len(WATCHED)
_CLEAR_LOSS = 1.15  # A new way of timing could by itself make up for a smaller loss of speedup.


def held_results(levels: dict[str, AcceptedLevel]) -> Results:
    return {case_id: _as_result(level) for case_id, level in levels.items()}


def advance(levels: Levels, judgement: Judgement, run: Run, superseded: Set[datetime]) -> bool:
    """Learns from a complete run, and returns whether that changed a level. Nothing that it did worse moves one.

    `superseded` has the times of the acceptances that were made after the run began. It leaves their cases alone.
    """
    current = levels.on(run.started_at.date(), superseded)
    first_run = not any(case.base and case.base.has_verdict for case in judgement.cases.values())
    changed = False
    for case_id, case in judgement.cases.items():
        level = current.get(case_id)
        if not case.first or (level and level.accepted_at in superseded):
            continue
        if level and level.passed:
            moved = _moved(level, case)
            (levels.temporary if level.until else levels.standing)[case_id] = moved
            changed |= (moved.results, moved.faster_runs) != (level.results, level.faster_runs)
            continue
        result = _measurements(case.first, case.again)[0]
        # A case that was measured again was a suspect against some faster run, which is the one to set its level.
        if result.passed and not case.again:
            if level and level.until:  # a failure that was excused for now, and is fixed
                del levels.temporary[case_id]
            standing = levels.standing.get(case_id)
            kept = standing if standing and standing.passed else AcceptedLevel((result,))
            levels.standing[case_id] = kept._replace(accepted_at=level.accepted_at if level else None)
            changed = True
        elif not (result.passed or level):
            known = not result.failed or (first_run and run.traits.accepts_first_failures)
            levels.standing[case_id] = AcceptedLevel((result if known else result._replace(status=_UNACCEPTED),))
            changed = True
    return changed


def accept(levels: Levels, acceptance: Acceptance, first: Results, again: Results) -> None:
    """Makes a run's results the levels. It skips what this or a later acceptance has moved, so it can be repeated."""
    for case_id in first if acceptance.case_ids is None else acceptance.case_ids:
        if case_id not in first or _accepted_since(levels, case_id, acceptance.accepted_at):
            continue
        level = AcceptedLevel(
            _measurements(first[case_id], again.get(case_id)), acceptance.accepted_at, acceptance.until
        )
        if level.timed or not level.passed:  # A pass with no time has nothing to accept.
            _put(levels, case_id, level)


def forget_times(levels: Levels) -> None:
    """Keeps only the verdicts and the open alarms, for a series whose times do not compare with these."""
    for kind in (levels.standing, levels.temporary):
        for case_id, level in kind.items():
            kind[case_id] = level._replace(results=(_untimed(level.results[0]),), faster_runs=0, settled=False)


def says_nothing(level: AcceptedLevel | None, of_time: bool) -> bool:
    """Whether a case that passes has nothing to be held to."""
    if not (level and level.results[0].has_verdict):
        return True
    return of_time and level.passed and not level.timed and level.recovery_speedup is None


def overlay(trunk: Levels, branch: Levels, lacking: Set[str], acceptances: Set[datetime]) -> None:
    """Adds a branch's levels to the trunk's: for the cases `lacking`, and for those accepted on the branch since."""
    for case_id, level in (*branch.standing.items(), *branch.temporary.items()):
        accepted = level.accepted_at in acceptances and not _accepted_since(trunk, case_id, level.accepted_at)
        if accepted or (case_id in lacking and level.passed):
            _put(trunk, case_id, level)


def _put(levels: Levels, case_id: str, level: AcceptedLevel) -> None:
    levels.temporary.pop(case_id, None)
    (levels.temporary if level.until else levels.standing)[case_id] = level


def _accepted_since(levels: Levels, case_id: str, when: datetime | None) -> bool:
    existing = (kind.get(case_id) for kind in (levels.standing, levels.temporary))
    return any(old and old.accepted_at and when and old.accepted_at >= when for old in existing)


def _as_result(level: AcceptedLevel) -> CaseResult:
    """The median of a level's measurements, or the slower of two."""
    first = level.results[0]
    if len(level.results) == 1:
        return first
    times = tuple(_median(_samples(level, at)) for at in range(len(WATCHED)))
    flags = [flag for flag in first.flags if all(flag in result.flags for result in level.results)]
    return first._replace(times=times, flags=flags)


def _moved(level: AcceptedLevel, case: JudgedCase) -> AcceptedLevel:
    """The level of a case that has passed before, after one more run."""
    finding, latest = case.finding, case.latest
    assert case.base and case.first and latest
    if finding.verdict is ChangeKind.SLOWER and level.timed:
        return level._replace(faster_runs=0, recovery_speedup=_recovery_speedup(case.base, latest))
    if finding.alarm or not (latest.passed and latest.timer) or latest.noisy:
        return level._replace(faster_runs=0) if level.faster_runs else level
    if not level.timed or (any(latest.times) and not any(case.base.times)):  # The level has only a verdict so far.
        return AcceptedLevel((latest,), level.accepted_at, level.until)
    if latest.timer != case.base.timer or finding.blind:
        return level
    if finding.gain and SLOW_GPU not in latest.flags:
        runs = level.faster_runs + 1 + (case.again is not None and finding.side == "candidate")
        if runs >= _RUNS_TO_CONFIRM[finding.side or "both"]:
            return AcceptedLevel(_measurements(case.first, case.again), level.accepted_at, level.until)
        return level._replace(faster_runs=runs, recovery_speedup=None)
    if level.faster_runs or level.recovery_speedup:
        level = level._replace(faster_runs=0, recovery_speedup=None)
    if level.settled and all(level.results[0].times):
        return level  # nearly every case, on nearly every night
    level = level._replace(results=_settling(level, case.base, latest))
    if all(_has_settled(level, at) for at in range(len(WATCHED)) if _samples(level, at)):
        return level._replace(results=(_as_result(level),), settled=True)
    return level


def _recovery_speedup(held: CaseResult, slower: CaseResult) -> float:
    """Nearly the level's speedup and at least halfway back to it, or infinity if the speedup cannot show a fix."""
    before, after = held.times[0], slower.times[0]
    if before and after and before.speedup > _CLEAR_LOSS * after.speedup:
        return max(math.sqrt(before.speedup * after.speedup), before.speedup / _CLEAR_LOSS)
    return math.inf


def _has_settled(level: AcceptedLevel, at: int) -> bool:
    return (level.settled and level.results[0].times[at] is not None) or len(_samples(level, at)) >= SETTLED


def _settling(level: AcceptedLevel, held: CaseResult, latest: CaseResult) -> tuple[CaseResult, ...]:
    """The level's measurements, joined by those of the new times that it still lacks and that are no real change."""

    def wanted(at: int) -> CaseTimes | None:
        old, new = held.times[at], latest.times[at]
        if _has_settled(level, at):
            return None
        return None if old and new and abs(math.log(new.candidate_us / old.candidate_us)) > MAX_LUCK else new

    times = tuple(map(wanted, range(len(WATCHED))))
    repeated = any(result.run_id == latest.run_id for result in level.results)
    if not any(times) or repeated or latest.disturbances - held.disturbances:
        return level.results
    return (*level.results, latest._replace(times=times))


def _measurements(first: CaseResult, again: CaseResult | None) -> tuple[CaseResult, ...]:
    """Those of a case's two measurements that a level can rest on: one that does not pass, or else the best timed."""
    both = (first, again) if again else (first,)
    if not_passed := [result for result in both if not result.passed]:
        return (not_passed[0],)
    usable = [result for result in both if result.timer == first.timer and not result.noisy]
    on_good_gpus = [result for result in usable if SLOW_GPU not in result.flags]
    return tuple(on_good_gpus or usable) or (_untimed(first),)


def _untimed(result: CaseResult) -> CaseResult:
    return result._replace(times=_NO_TIMES, timer=None, flags=[])


def _samples(level: AcceptedLevel, at: int) -> list[CaseTimes]:
    return [times for result in level.results if (times := result.times[at])]


def _median(samples: list[CaseTimes]) -> CaseTimes | None:
    """Takes the median of each time and of the speedup, or the worse of the two in the middle."""
    if not samples:
        return None
    by_speedup = sorted(samples, key=lambda times: -times.speedup)[len(samples) // 2]
    reference_us, candidate_us, *_ = map(median_high, zip(*samples, strict=True))
    return by_speedup._replace(reference_us=reference_us, candidate_us=candidate_us)
