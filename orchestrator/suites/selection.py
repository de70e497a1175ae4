"""The `operators` filters. A filter that matches nothing is an error, never an empty success."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from orchestrator import notation
from orchestrator.config import OperatorsConfig, require_choice
from orchestrator.errors import UserError, suggestion
from orchestrator.operators.families import FAMILIES, family, short_name
from orchestrator.operators.problems.naming import problem_name
from orchestrator.records import Case, SuiteRow


def by_name(rows: list[SuiteRow], config: OperatorsConfig) -> list[SuiteRow]:
    ops, models = {row.op for row in rows}, {row.model or "" for row in rows}
    kept = set(ops)
    if config.family:
        require_choice("operators.family", config.family, list(FAMILIES))
        kept = {op for op in ops if family(op) == config.family}
        if not kept:
            present = ", ".join(sorted({family(op) for op in ops}))
            raise UserError(f"The suite has no operator of the {config.family} family. It has: {present}.")
    if config.include:
        kept &= _matching("operators.include", config.include, ops, _spellings)
    kept -= _matching("operators.exclude", config.exclude, ops, _spellings)
    if config.models:
        models = _matching("operators.models", config.models, models, lambda name: [name.rpartition("/")[2], name])
    return _some([row for row in rows if row.op in kept and (row.model or "") in models])


def by_case(rows: list[SuiteRow], config: OperatorsConfig) -> list[SuiteRow]:
    if config.cases:
        wanted = set(config.cases)
        rows = [row for row in rows if row.case_id in wanted]
        if missing := wanted - {row.case_id for row in rows}:
            raise UserError(f"operators.cases names {min(missing)}, which is not among the suite's selected cases.")
    if config.top:
        by_op: dict[str, dict[str, str]] = defaultdict(dict)
        for row in rows:
            by_op[row.op][row.case_id] = row.args
        ranked = (sorted(cases, key=lambda id: (-input_bytes(cases[id]), id)) for cases in by_op.values())
        largest = {case_id for ids in ranked for case_id in ids[: config.top]}
        rows = [row for row in rows if row.case_id in largest]
    return _some(rows)


def small_cases_of_each_operator(cases: Iterable[Case], count: int) -> frozenset[str]:
    """The ids of those nearest 64 kB of input: quick under a slow tool, and still more than one block."""
    by_op: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for case in cases if count else ():
        by_op[case.op].append((abs(math.log2(1 + input_bytes(case.args)) - 16), case.id))
    return frozenset(case_id for ranked in by_op.values() for _, case_id in sorted(ranked)[:count])


def input_bytes(args: str) -> int:
    return sum(spec.numel * spec.itemsize for spec in notation.tensors_in(notation.parse(args)))


def _spellings(op: str) -> list[str]:
    if name := problem_name(op):
        return [name, op, op.removeprefix("problem."), short_name(op)]
    return [short_name(op), op, op.removeprefix("aten."), op.rpartition(".")[0]]


def _matching(key: str, globs: list[str], names: set[str], spellings: Callable[[str], list[str]]) -> set[str]:
    matched = set()
    for glob in globs:
        found = {name for name in names if any(fnmatchcase(spelling, glob) for spelling in spellings(name))}
        if not found:
            hint = suggestion(glob, [spelling for name in names for spelling in spellings(name)[:2]])
            raise UserError(f"{key} has '{glob}', which matches nothing in the suite.{hint}")
        matched |= found
    return matched


def _some(rows: list[SuiteRow]) -> list[SuiteRow]:
    if not rows:
        raise UserError("Together, the operators filters leave no case. `plan` shows what a selection holds.")
    return rows
