"""Whether a commit shows what went wrong between a good commit and a bad one. Pure."""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum

from orchestrator.analysis.regression.judging import JudgedCase, Judgement
from orchestrator.analysis.regression.verdicts import ChangeKind
from orchestrator.lake.results import CaseResult, Results
from orchestrator.records import Status

_MAX_CASES = 24  # of one symptom; enough for a steady median


class State(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"  # it cannot run the cases, or fails in another way than the bad commit does


@dataclass(frozen=True)
class Symptom:
    """One operator's cases that got slower, or those that broke."""

    op: str
    slower: bool
    cases: dict[str, JudgedCase]

    def state_in(self, results: Results) -> State:
        pairs = [(case, results[case_id]) for case_id, case in self.cases.items() if case_id in results]
        if self.slower:
            shares = [share for case, result in pairs if (share := _share_of_slowdown(case, result)) is not None]
            if not shares:
                return State.SKIPPED
            # Halfway, so that a small step on the way is not blamed for a large one.
            return State.BAD if statistics.median(shares) > 0.5 else State.GOOD
        if any(_kind(result) in map(_kind, _failures(case)) for case, result in pairs):
            return State.BAD
        sound = (result.passed or (case.base and result.status == case.base.status) for case, result in pairs)
        return State.GOOD if pairs and all(sound) else State.SKIPPED


def symptoms(judgement: Judgement) -> list[Symptom]:
    groups: dict[tuple[str, bool], dict[str, JudgedCase]] = defaultdict(dict)
    for case_id, case in judgement.cases.items():
        if case.finding.alarm and case.first:
            group = groups[case.first.op, case.finding.verdict is ChangeKind.SLOWER]
            if len(group) < _MAX_CASES:
                group[case_id] = case
    return [Symptom(op, slower, cases) for (op, slower), cases in sorted(groups.items())]


def state_of(found: list[Symptom], results: Results) -> State:
    states = {symptom.state_in(results) for symptom in found}
    return next(state for state in (State.BAD, State.SKIPPED, State.GOOD) if state in states)


def _failures(case: JudgedCase) -> list[CaseResult]:
    return [result for result in (case.first, case.again) if result and not result.passed]


def _kind(result: CaseResult) -> tuple[str, str]:
    """An error's reason starts with what happened and the exception's type, as in `would not import SyntaxError`."""
    return result.status, re.split("[:(]", result.reason or "")[0] if result.status == Status.ERROR else ""


def _share_of_slowdown(case: JudgedCase, result: CaseResult) -> float | None:
    """0 at the good commit's time, and 1 at the bad one's."""
    finding = case.finding
    good, bad, here = (found and found.times[finding.watched] for found in (case.base, case.latest, result))
    if not (good and bad and here):
        return None
    if finding.side == "reference":
        values = [times.reference_us for times in (good, bad, here)]
    elif finding.side == "candidate" and result.timer != "wall" and bad.speedup < good.speedup:
        values = [1 / times.speedup for times in (good, bad, here)]  # the machine's state cancels out
    else:
        values = [times.candidate_us for times in (good, bad, here)]
    return math.log(values[2] / values[0]) / math.log(values[1] / values[0]) if values[1] > values[0] else None
