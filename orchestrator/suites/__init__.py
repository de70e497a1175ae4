"""Where rows come from, and which of them a run takes."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.config import OperatorsConfig, SuiteConfig, require_choice
from orchestrator.errors import UserError
from orchestrator.operators.families import family
from orchestrator.operators.problems import files as problem_files
from orchestrator.records import Case, SuiteRow
from orchestrator.suites import edge, hub, names, opinfo, problems, readers, selection

_SHIPPED = {"sample": "sample.csv", "edge": "sample.csv", "modern": "modern.csv"}
_FETCHED = {"backendbench": hub.fetch, "opinfo": opinfo.fetch}


@dataclass(frozen=True)
class SweepPlan:
    rows: list[SuiteRow]
    cases: list[Case]

    @classmethod
    def of(cls, rows: list[SuiteRow]) -> "SweepPlan":
        by_case: dict[str, list[SuiteRow]] = {}
        for row in rows:
            by_case.setdefault(row.case_id, []).append(row)
        return cls(rows, [_merge(equal) for equal in by_case.values()])


def load(suite: SuiteConfig, operators: OperatorsConfig) -> SweepPlan:
    if problem_files.of_suite(suite.name, suite.path):
        path = str(problem_files.COLLECTIVES) if suite.name == "collectives" else suite.path
        rows = problems.rows_under(path, operators.include, suite.name == "edge", suite.precision)
        return SweepPlan.of(selection.by_case(selection.by_name(rows, operators), operators))
    if suite.precision != "fp32":
        raise UserError(f"suite.precision is for KernelBench's problems, and these are rows of suite={suite.name}.")
    found = readers.read(_source(suite), suite.synthetic)
    rows = selection.by_name(found.rows, operators)
    # After the filters, so that operators.exclude gets past an operator from another version of PyTorch.
    ops = dict.fromkeys(row.op for row in rows)
    readers.report(f"{found.first_seen[op]}: {why}" for op in ops if (why := names.problem(op)))
    if suite.name == "edge":
        rows = edge.derive(rows)
    return SweepPlan.of(selection.by_case(rows, operators))


def _source(suite: SuiteConfig) -> str:
    require_choice("suite.name", suite.name, [*_SHIPPED, *_FETCHED, "file", "problems", "collectives"])
    if suite.path and suite.name not in ("file", "edge"):
        raise UserError(f"suite={suite.name} takes no suite.path. To read {suite.path}, add suite=file.")
    if suite.name == "file" and not suite.path:
        raise UserError("suite=file needs suite.path.")
    if suite.name in _FETCHED:
        return _FETCHED[suite.name]()
    return suite.path or str(Path(__file__).with_name(_SHIPPED[suite.name]))


def _merge(rows: list[SuiteRow]) -> Case:
    first = rows[0]
    models = tuple(sorted({row.model for row in rows if row.model}))
    counts = [row.calls for row in rows if row.calls is not None]
    return Case(first.case_id, first.op, first.args, family(first.op), models, sum(counts) if counts else None)
