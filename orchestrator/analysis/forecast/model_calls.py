"""The calls that each model makes, and whether a suite holds all of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from orchestrator.analysis.commands import eager_command
from orchestrator.config import SuiteConfig
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.operators.families import family, short_name
from orchestrator.records import SuiteRow

_CAPTURE = "python -m orchestrator capture --out calls.csv YOUR_SCRIPT.py"
_NOT_WHOLE_MODELS = {
    "sample": "The sample holds only a few of each model's calls.",
    "edge": "The edge suite holds variations on a model's calls, and not the calls themselves.",
    "opinfo": "The opinfo suite holds PyTorch's test samples, and no model's calls.",
}


@dataclass(frozen=True)
class MissingFigure:
    """Why a figure cannot be given, and the command that would supply what is missing, if one would."""

    reason: str
    command: str | None = None


@dataclass(frozen=True)
class ModelCalls:
    rows: list[SuiteRow]  # One for each case.
    gap: MissingFigure | None  # Why these may not be all of the model's calls.

    @property
    def case_ids(self) -> set[str]:
        return {row.case_id for row in self.rows}


def calls_by_model(reader: Reader, runs: Sequence[Run], lenders: Sequence[Run]) -> dict[str, ModelCalls]:
    """For each model of some runs, the fullest account of its calls. Runs of eager fill in what filters left out."""
    models: dict[str, ModelCalls] = {}
    for run in runs:
        for name, found in _planned(reader, run).items():
            models[name] = max(models.get(name, found), found, key=lambda one: (not one.gap, len(one.rows)))
    filtered_suites = [_suite_of(run) for run in runs if _is_filtered(run)]
    for lender in lenders:
        same_suite = _suite_of(lender) in filtered_suites
        if models and (same_suite or all(lender.suite != run.suite for run in runs)):
            for name, theirs in _planned(reader, lender).items():
                if name in models and not theirs.gap:
                    models[name] = _reconciled(models[name], theirs, lender, same_suite)
    return models


def _suite_of(run: Run) -> dict[str, object]:
    """With the defaults of the settings that an older run did not store."""
    return asdict(SuiteConfig()) | run.config["suite"]


def _reconciled(ours: ModelCalls, theirs: ModelCalls, lender: Run, fills_in: bool) -> ModelCalls:
    if fills_in and ours.gap and ours.case_ids <= theirs.case_ids:
        return theirs
    if not ours.gap and ours.case_ids < theirs.case_ids:
        gap = MissingFigure(f"This suite holds only part of the calls that {lender.suite} lists for a model.")
        return replace(ours, gap=gap)
    return ours


def _planned(reader: Reader, run: Run) -> dict[str, ModelCalls]:
    by_model: dict[str, list[SuiteRow]] = defaultdict(list)
    for row in reader.plan(run):
        if row.model:
            by_model[row.model].append(row)
    merged = {name: _merged(rows) for name, rows in by_model.items()}
    gap = _suite_gap(reader, run, merged)
    totals_only = MissingFigure("The suite counts calls over all models together, and not for each one.", _CAPTURE)
    return {
        name: ModelCalls(merged[name], totals_only if any(row.calls is None for row in rows) else gap)
        for name, rows in by_model.items()
    }


def _merged(rows: list[SuiteRow]) -> list[SuiteRow]:
    calls: Counter[str] = Counter()
    for row in rows:
        calls[row.case_id] += 1 if row.calls is None else row.calls
    by_case = {row.case_id: row for row in rows}
    return [row if row.calls == calls[case] else replace(row, calls=calls[case]) for case, row in by_case.items()]


def _suite_gap(reader: Reader, run: Run, models: dict[str, list[SuiteRow]]) -> MissingFigure | None:
    if reason := _NOT_WHOLE_MODELS.get(run.config["suite"]["name"]):
        return MissingFigure(reason, _CAPTURE)
    if run.parent_id:
        return MissingFigure("This run only measured some of another run's cases again.")
    if _is_filtered(run):
        return MissingFigure(
            "Filters kept only some of each model's calls in this run.", eager_command(run, reader.store)
        )
    # One small model may repeat no call. A collection of models that repeats none was written without counts.
    collection = len(models) > 1 or run.config["operators"]["models"]
    if collection and all(row.calls == 1 for rows in models.values() for row in rows):
        return MissingFigure("The suite has no counts of calls, so it may hold only a sample of each model.", _CAPTURE)
    return None


def _is_filtered(run: Run) -> bool:
    return any(value for name, value in run.config["operators"].items() if name != "models")


def launches_nothing(op: str) -> bool:
    """Whether an operator is known to run no kernel even where nobody timed it: a view, or a bare allocation."""
    name = short_name(op)
    return (family(op) == "view" and name != "reshape") or (family(op) == "creation" and "empty" in name)
