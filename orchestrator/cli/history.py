"""`history`: the steps in each operator's or case's time, and what changed with each."""

import itertools
from typing import Any

from orchestrator.analysis.formatting import counted, percent, short_args, short_op
from orchestrator.analysis.regression.compare import differences_between
from orchestrator.analysis.regression.steps import Step, find_steps
from orchestrator.backends.loading.source_bundle import backend_name
from orchestrator.cli import composition
from orchestrator.cli.arguments import Parser, positive
from orchestrator.cli.compare import show_changes
from orchestrator.cli.terminal import say, show_records, show_table
from orchestrator.config import Config, OperatorsConfig
from orchestrator.errors import Exit, UserError
from orchestrator.lake import lookup
from orchestrator.lake.names import RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.records import SuiteRow
from orchestrator.suites import selection

_EXAMPLES = """examples:
  python -m orchestrator history @branch:main
  python -m orchestrator history backend=triton operators.include=_softmax --cases
"""
_FIELDS = ["backend", "gpu_name", "branch", "op", "case_id", "args", "kind", "cases", "time", "change"]
_FIELDS += ["reference_change", "before", "after", "started_at", "changes", "before_tags", "after_tags"]
_FIELDS += ["before_versions", "after_versions"]


def main(argv: list[str]) -> Exit:
    parser = Parser("history", "Show when times changed and cases began to fail, over a lake's runs.", _EXAMPLES)
    parser.add_overrides()
    parser.add_argument("--cases", action="store_true", help="follow each case, as operators.cases does too")
    parser.add_argument("--limit", type=positive, metavar="N", help="only the newest N runs of each series")
    parser.add_formats()
    args = parser.parse_intermixed_args(argv)
    words = [word for word in args.overrides if "=" not in word and ":" in word]
    overrides = [word for word in args.overrides if word not in words]
    config = composition.resolve_only(overrides, args.config_dir, ("operators", "lake", "backend", "suite", "tags"))
    reader = Reader(Store(config.lake.uri))
    reader.require_runs()
    filters = RunName("", _filters(config, overrides) | RunName.of_filters(words).filters)
    every = [found[-(args.limit or 0) :] for found in lookup.series(reader, filters)]
    if not (series := [found for found in every if len(found) > 1]):
        fitting = f" that fit {filters}" if filters.filters else ""
        raise UserError(
            f"A history takes two complete runs{fitting}, of one backend, GPU model and branch.", Exit.NOTHING
        )
    by_case = args.cases or bool(config.operators.cases)
    found = [
        (one, find_steps(reader, one, rows, by_case))
        for one, rows in zip(series, _selected(reader, series, config.operators), strict=True)
        if rows
    ]
    if args.json or args.csv:
        show_records([_as_data(step) for _, steps in found for step in steps], args.json, _FIELDS)
    else:
        for one, steps in found:
            _show(one, steps)
    return Exit.CLEAN


def _filters(config: Config, overrides: list[str]) -> dict[str, str]:
    """Turns the settings that were typed into filters on runs. The defaults narrow nothing."""
    given = {composition.key_of(override).partition(".")[0] for override in overrides}
    known = {"backend": backend_name(config.backend), "suite": config.suite.path or config.suite.name}
    return config.tags | {key: value for key, value in known.items() if key in given}


def _selected(reader: Reader, series: list[list[Run]], operators: OperatorsConfig) -> list[list[SuiteRow]]:
    """Each series' cases that pass the filters. A filter is an error only if it matches nothing in any series."""
    plans = []
    for found in series:
        distinct = {(run.suite, run.planned, str(run.config["operators"])): run for run in found}
        plans.append({row for run in distinct.values() for row in reader.plan(run)})
    rows = sorted(set().union(*plans), key=lambda row: (row.op, row.case_id))
    wanted = {row.case_id: row for row in selection.by_case(selection.by_name(rows, operators), operators)}
    planned = ({row.case_id for row in plan} for plan in plans)
    return [[row for case_id, row in wanted.items() if case_id in ids] for ids in planned]


def _as_data(step: Step) -> dict[str, Any]:
    before, after, case = step.before, step.after, step.case
    changes = {key: {"before": old, "after": new} for key, (old, new) in differences_between(before, after).items()}
    subject = after.backend, after.gpu_name, after.branch, step.op, case and case.case_id, case and case.args
    figures = step.kind, step.cases, step.time, step.change, step.reference_change
    runs = before.id, after.id, after.started_at, changes, before.tags, after.tags, before.versions, after.versions
    return dict(zip(_FIELDS, [*subject, *figures, *runs], strict=True))


def _show(series: list[Run], steps: list[Step]) -> None:
    first, last = series[0], series[-1]
    branch = f", branch {last.branch}" if last.branch else ""
    span = f"{len(series):,} runs from {first.started_at:%Y-%m-%d} to {last.started_at:%Y-%m-%d}"
    say(f"{last.backend} on {last.gpu_name or 'CPU'}{branch}: {counted(len(steps), 'step')} in {span}", "bold")
    say()
    ordered = sorted(steps, key=lambda step: (step.after.started_at, step.before.started_at))
    for _, group in itertools.groupby(ordered, lambda step: (step.before.id, step.after.id)):
        together = sorted(group, key=lambda step: (step.change is not None, -abs(step.change or 0)))
        before, after = together[0].before, together[0].after
        say(f"First in {after.id}, after {before.id}")
        show_changes(differences_between(before, after))
        show_table(["operator", "step", "cases", "time", "eager"], map(_cells, together), (0, 1))
        say()


def _cells(step: Step) -> list[Any]:
    name = short_op(step.op) + (f" {step.case.case_id} {short_args(step.case.args)}" if step.case else "")
    kind = step.kind.replace("_", " "), "green" if step.kind.endswith(("faster", "fixed")) else "red"
    return [name, kind, f"{step.cases:,}", percent(step.change), percent(step.reference_change)]
