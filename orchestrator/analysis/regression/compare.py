"""A run against its baseline, case by case, rolled up by operator and by model."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.analysis.formatting import counted, percent, short_op
from orchestrator.analysis.regression import noise
from orchestrator.analysis.regression.eager_kernels import changed_kernel_notes
from orchestrator.analysis.regression.gpus import GpuSpeed, measure_gpus, results_on, warnings
from orchestrator.analysis.regression.judging import JudgedCase, Judgement, OperatorShift, RunJudge
from orchestrator.analysis.regression.noise import Floats
from orchestrator.analysis.regression.verdicts import RANK, ChangeKind, Pairing
from orchestrator.errors import Exit
from orchestrator.lake.levels import AcceptedLevel
from orchestrator.lake.lookup import noise_history, second_measurements
from orchestrator.lake.reader import Reader
from orchestrator.lake.results import WATCHED, Results, WatchedTime, for_cases
from orchestrator.lake.runs import Run
from orchestrator.records import Status

HISTORY_RUNS = 8
_MIN_COMPARED = 0.1  # of the cases that have a verdict; a baseline with fewer of them says nothing about the run
_MAX_SHIFT_NOTES = 5


@dataclass(frozen=True)
class Baseline:
    """What a run is judged against: another run, or the accepted levels."""

    name: str
    run: Run  # for accepted levels, the run that most of them rest on
    branch: str | None  # whose runs show how its cases move by chance
    results: Results
    levels: Mapping[str, AcceptedLevel] | None = None
    notes: Sequence[str] = ()

    @property
    def accepted(self) -> bool:
        return self.levels is not None


class CaseChange(NamedTuple):
    case_id: str
    op: str
    args: str
    verdict: str
    side: str | None
    note: str | None
    models: list[str]
    remeasured: bool
    base_us: float | None
    new_us: float | None
    change: float | None
    reference_change: float | None
    time: str  # the watched time that the last four fields are of
    alarm: bool
    still_failing: bool
    base_run_id: str | None


CASES = pa.schema(
    [(name, pa.string()) for name in ("case_id", "op", "args", "verdict", "side", "note")]
    + [("models", pa.list_(pa.string())), ("remeasured", pa.bool_())]
    + [(name, pa.float64()) for name in ("base_us", "new_us", "change", "reference_change")]
    + [("time", pa.string()), ("alarm", pa.bool_()), ("still_failing", pa.bool_()), ("base_run_id", pa.string())]
)
RollUp = dict[str, Any]  # an operator or a model, its cases' count for each verdict, and each side's mean change


@dataclass(frozen=True)
class Comparison:
    baseline: Baseline
    new: Run
    judgement: Judgement
    notes: list[str]
    unfinished: bool
    gpus: list[GpuSpeed]

    @property
    def base(self) -> Run:
        return self.baseline.run

    @property
    def title(self) -> str:
        return f"{self.new.id} against {self.baseline.name}"

    @property
    def overall(self) -> str:
        """The sentence that a comparison opens with."""
        overall = self.judgement.overall
        if not overall.cases:
            return "Overall: no times can be compared."
        eager, candidate = (percent(ratio and ratio - 1) for ratio in overall.ratios.values())
        return f"Overall, across {counted(overall.cases, 'case')}: eager time {eager}, candidate time {candidate}."

    @property
    def unconfirmed(self) -> bool:
        """Whether some alarm still awaits a second measurement."""
        return any(found.alarm and found.suspect for found in self.judgement.measured_once.values())

    @cached_property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        return differences_between(self.base, self.new)

    @cached_property
    def cases(self) -> list[CaseChange]:
        """Each case's change, worst first."""
        cases = sorted(map(_change, self.judgement.cases.values()), key=lambda case: (case.op, case.case_id))
        return sorted(cases, key=lambda case: (not case.alarm, RANK[ChangeKind(case.verdict)], -abs(case.change or 0)))

    @cached_property
    def operators(self) -> list[RollUp]:
        return _roll_up(self.cases, "op", lambda case: [case.op])

    @cached_property
    def models(self) -> list[RollUp]:
        return _roll_up(self.cases, "model", lambda case: case.models)

    @cached_property
    def counts(self) -> dict[str, int]:
        found = Counter(case.finding.verdict for case in self.judgement.cases.values())
        return {str(verdict): found[verdict] for verdict in ChangeKind}

    @property
    def alarms(self) -> list[CaseChange]:
        return [case for case in self.cases if case.alarm]

    @property
    def still_failing(self) -> list[CaseChange]:
        return [case for case in self.cases if case.still_failing]

    @cached_property
    def lost(self) -> int:
        return sum(case.finding.lost for case in self.judgement.cases.values())

    @cached_property
    def compared(self) -> int:
        """How many cases have a verdict that rests on both runs."""
        findings = (case.finding for case in self.judgement.cases.values())
        unpaired = (ChangeKind.MISSING, ChangeKind.NOT_COMPARABLE, ChangeKind.NEW)
        return sum(not finding.blind and finding.verdict not in unpaired for finding in findings)

    def worth_measuring_again(self, gains: bool) -> set[str]:
        once = self.judgement.measured_once.items()
        suspects = {case_id for case_id, found in once if found.suspect}
        return suspects | {case_id for case_id, found in once if gains and found.gain and found.side == "candidate"}

    @cached_property
    def exit_code(self) -> Exit:
        if self.unfinished:
            return Exit.INCOMPLETE
        results = (result for case in self.judgement.cases.values() for result in (case.first, case.again))
        if any(result and result.status == Status.CHECK_FAILED for result in results):
            return Exit.BUG
        if self.counts[ChangeKind.NEWLY_FAILING] or self.lost:
            return Exit.FAILED
        if self.counts[ChangeKind.SLOWER]:
            return Exit.REGRESSION
        cases = self.judgement.cases.values()
        blind = sum(case.finding.blind for case in cases)
        with_verdict = sum(bool(case.first and case.first.has_verdict) for case in cases)
        needed = 0 if self.new.changed_since else max(1, _MIN_COMPARED * with_verdict)  # All that changed may be new.
        return Exit.NOTHING if self.compared < max(blind, needed) else Exit.CLEAN

    @property
    def headline(self) -> str:
        counts = ", ".join(f"{count:,} {verdict.replace('_', ' ')}" for verdict, count in self.counts.items() if count)
        outcome = {
            Exit.BUG: "The checker failed",
            Exit.INCOMPLETE: "Unfinished",
            Exit.NOTHING: "Too little can be compared" if self.compared else "Nothing can be compared",
            Exit.FAILED: "New failures" if self.counts[ChangeKind.NEWLY_FAILING] else "Lost cases",
            Exit.REGRESSION: "Regression",
        }.get(self.exit_code, "No regression")
        sentences = [f"{outcome}: {counts or 'no cases'}."]
        if self.lost:
            sentences.append(f"{counted(self.lost, 'case')} passed before and can no longer run.")
        if failing := len(self.still_failing):
            sentences.append(f"{counted(failing, 'case')} still failing.")
        return " ".join(sentences)


def compare(reader: Reader, base: Run | Baseline, new: Run) -> Comparison:
    return comparer(reader, base, new)(reader)


def comparer(reader: Reader, base: Run | Baseline, new: Run) -> Callable[[Reader], Comparison]:
    """Judges a run's own results. The function returned adds whatever second measurement a reader then finds."""
    if isinstance(base, Baseline):
        # Levels cover every case that was ever run, and those outside the plan are not missing.
        baseline, pairing, gpus = base, Pairing(None, same_kernels=True), measure_gpus(reader, new, base.run)
        after = results_on(gpus, reader, [new])
        before = {case_id: base.results[case_id] for case_id in after if case_id in base.results}
    else:
        same_kernels = (base.backend, base.gpu_name) == (new.backend, new.gpu_name)
        pairing, gpus = Pairing(base.conditions.mismatch(new.conditions), same_kernels), measure_gpus(reader, new, base)
        before, after = reader.results([base]), results_on(gpus, reader, [new])
        baseline = Baseline(base.id, base, base.branch, before)
        if new.changed_since:  # The cases that it left out are not missing.
            planned = set(reader.read("cases", [new.id], ["case_id"])["case_id"].to_pylist())
            before = {case_id: result for case_id, result in before.items() if case_id in planned}
    judge = RunJudge(before, after, pairing, partial(_past_noise, reader, new, baseline.branch), baseline.levels)
    notes = warnings(gpus)
    if pairing.mismatch:
        advice = "Verdicts still are. To compare times, sweep the baseline's kernels under this run's conditions"
        notes.append(f"Times cannot be compared: {pairing.mismatch}. {advice}.")
    notes += [
        f"Run {run.id} is unfinished ({reader.state(run)}): it has {len(results):,} of {run.planned:,} cases."
        for run, results in ([(new, after)] if baseline.accepted else [(baseline.run, baseline.results), (new, after)])
        if len(results) < run.planned
    ]

    def comparison(now: Reader) -> Comparison:
        children = second_measurements(now, new)
        judgement = judge.judgement(results_on(gpus, now, children))
        waiting = any(found.suspect for found in judgement.measured_once.values())
        stopped = [child for child in children[-1:] if waiting and not child.complete]
        found = [*baseline.notes, *_shift_notes(judgement.shifts), *changed_kernel_notes(now, judgement), *notes]
        found += [f"Run {child.id}, which was to measure the suspects again, is unfinished." for child in stopped]
        return Comparison(baseline, new, judgement, found, bool(stopped) or len(after) < new.planned, gpus)

    return comparison


def differences_between(base: Run, new: Run) -> dict[str, tuple[Any, Any]]:
    """What differs between two runs themselves: kernels, software, settings and tags."""

    def facts(run: Run) -> dict[str, Any]:
        named = {"backend": "backend", "kernel digest": "backend_digest", "GPU": "gpu_name", "method": "method_version"}
        found = {name: run.start[key] for name, key in named.items()} | run.versions
        found |= {f"measure.{key}": value for key, value in run.config["measure"].items()}
        return found | {"seed": run.config["seed"]} | {f"tags.{key}": value for key, value in run.tags.items()}

    before, after = facts(base), facts(new)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def _past_noise(
    reader: Reader, new: Run, branch: str | None, watched: WatchedTime, ids: list[str]
) -> tuple[Floats, Floats, Floats]:
    # History ends at the new run's start, so that a comparison reads the same on any later day.
    history = noise_history(reader, new, branch, HISTORY_RUNS)
    candidate, reference = np.full((2, len(history), len(ids)), np.nan)
    wanted = pa.array(ids, pa.string())
    for at, run in enumerate(history):
        table = for_cases(reader.read("measurements", [run.id], ["case_id", *watched.columns[:2]]), wanted)
        candidate[at], reference[at] = table[watched.candidate].to_numpy(), table[watched.reference].to_numpy()
    code = [(run.backend_digest, run.versions) for run in history]
    changed = np.array([first != second for first, second in itertools.pairwise(code)], bool)
    own = partial(noise.historical, code_changed=changed)
    return own(candidate), own(reference), own(candidate / reference)


def _change(case: JudgedCase) -> CaseChange:
    base, latest, finding = case.base, case.latest, case.finding
    known = latest or base
    assert known
    before, after = (result.times[finding.watched] if result else None for result in (base, latest))
    change = reference_change = None
    if before and after and finding.verdict is not ChangeKind.NOT_COMPARABLE:
        change = after.candidate_us / before.candidate_us - 1
        reference_change = after.reference_us / before.reference_us - 1
    return CaseChange(
        known.case_id,
        known.op,
        known.args,
        str(finding.verdict),
        finding.side if finding.verdict in (ChangeKind.SLOWER, ChangeKind.FASTER) else None,
        finding.note,
        known.models or [],
        remeasured=case.again is not None,
        base_us=before.candidate_us if before else None,
        new_us=after.candidate_us if after else None,
        change=change,
        reference_change=reference_change,
        time=WATCHED[finding.watched].name,
        alarm=finding.alarm,
        still_failing=bool(base and base.failed and latest and latest.failed),
        base_run_id=base.run_id if base else None,
    )


def _roll_up(cases: list[CaseChange], name: str, keys: Callable[[CaseChange], list[str]]) -> list[RollUp]:
    groups = defaultdict(list)
    for case in cases:
        for key in keys(case):
            groups[key].append(case)
    rows: list[RollUp] = []
    for key, members in groups.items():
        counts = Counter(case.verdict for case in members)
        totals: RollUp = {"cases": len(members), "alarms": sum(case.alarm for case in members)}
        for side in ("change", "reference_change"):
            changes = [math.log1p(getattr(case, side)) for case in members if case.change is not None]
            totals[side] = math.expm1(sum(changes) / len(changes)) if changes else None
        rows.append({name: key} | totals | {str(verdict): counts[verdict] for verdict in ChangeKind})
    return sorted(rows, key=lambda row: (-row["newly_failing"], -row["alarms"], -(row["change"] or 0), row[name]))


def _shift_notes(shifts: list[OperatorShift]) -> list[str]:
    slower = sorted((found for found in shifts if found.shift.change > 0), key=lambda found: -found.shift.change)
    return [
        f"{'Eager in ' if found.shift.side == 'reference' else ''}{short_op(found.op)} is slower as a whole, "
        f"over {found.shift.cases:,} cases."
        for found in slower[:_MAX_SHIFT_NOTES]
    ]
