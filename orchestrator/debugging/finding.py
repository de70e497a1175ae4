"""Finds a case by its id, or by the start of one."""

from collections.abc import Iterable

from orchestrator.errors import UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run
from orchestrator.operators.families import family
from orchestrator.records import Case


def in_lake(reader: Reader, prefix: str, named: str | None = None) -> tuple[Case, Run] | None:
    """The case, from the run that is named, or else from the newest whose plan has it."""
    for run in [reader.find(named)] if named else reader.newest_first():
        plan = reader.read("cases", [run.id], ["case_id", "op", "args"]).to_pydict()
        rows = zip(*plan.values(), strict=True)
        if found := among((Case(id, op, args, family(op)) for id, op, args in rows if id.startswith(prefix)), prefix):
            return found, run
    return None


def among(cases: Iterable[Case], prefix: str) -> Case | None:
    found = {case.id: case for case in cases if case.id.startswith(prefix)}
    if len(found) > 1:
        first, second, *_ = sorted(found)
        raise UserError(f"'{prefix}' fits {len(found):,} cases, such as {first} and {second}. Give more of it.")
    return next(iter(found.values()), None)
