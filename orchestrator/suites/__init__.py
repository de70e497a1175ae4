"""Where rows come from, and which of them a run takes."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.config import OperatorsConfig, SuiteConfig, require_choice
from orchestrator.errors import UserError
from orchestrator.operators.families import family
from orchestrator.records import Case, Row
from orchestrator.suites import edge, readers, selection

_SHIPPED = {"sample": "sample.csv", "edge": "sample.csv"}


@dataclass(frozen=True)
class Plan:
    rows: list[Row]
    cases: list[Case]

    @classmethod
    def of(cls, rows: list[Row]) -> "Plan":
        by_case: dict[str, list[Row]] = {}
        for row in rows:
            by_case.setdefault(row.case_id, []).append(row)
        return cls(rows, [_merge(equal) for equal in by_case.values()])


def load(suite: SuiteConfig, operators: OperatorsConfig) -> Plan:
    require_choice("suite.name", suite.name, [*_SHIPPED, "file"])
    if suite.path and suite.name not in ("file", "edge"):
        raise UserError(f"suite={suite.name} takes no suite.path. To read {suite.path}, add suite=file.")
    if suite.name == "file" and not suite.path:
        raise UserError("suite=file needs suite.path.")
    rows = readers.read(suite.path or str(Path(__file__).with_name(_SHIPPED[suite.name])))
    rows = selection.by_name(rows, operators)
    if suite.name == "edge":
        rows = edge.derive(rows)
    return Plan.of(selection.by_case(rows, operators))


def _merge(rows: list[Row]) -> Case:
    first = rows[0]
    models = tuple(sorted({row.model for row in rows if row.model}))
    return Case(first.case_id, first.op, first.args, family(first.op), models, sum(row.calls for row in rows))
