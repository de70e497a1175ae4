"""`suite=problems`: a row for each case of the problems in some files. Unlike any other suite, it runs their code."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from orchestrator import notation
from orchestrator.errors import UserError
from orchestrator.operators.problems import files, naming
from orchestrator.operators.problems.files import ProblemFile
from orchestrator.records import SuiteRow
from orchestrator.redaction import shorten

log = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 60.0  # For one file.
_EDGE_SLOWDOWN = 5  # To plan edge cases, each reference is called dozens of times.
_PLANNER = "from orchestrator.operators.problems.planning import main; main({}, {}, {!r})"


def rows_under(
    path: str | None, include: Sequence[str] = (), edge: bool = False, precision: str = "fp32"
) -> list[SuiteRow]:
    """A case that cannot be planned is kept, with the reason in its arguments, so that every run has a row for it."""
    found = _narrowed(files.under(path), include)
    if precision != "fp32" and not any(file.format is files.Format.KERNELBENCH for file in found):
        raise UserError(f"suite.precision={precision} casts KernelBench's problems, and suite.path has none.")
    rows: dict[str, SuiteRow] = {}
    homes: dict[str | None, tuple[Path, list[str]]] = {}
    for file, planned in zip(found, _planned(found, edge, precision), strict=True):
        for name in dict.fromkeys(naming.problem_name(op) for op, _, _ in planned):
            own = [(op, args, why) for op, args, why in planned if naming.problem_name(op) == name]
            cases = [args for _, args, _ in own]
            home, cases_there = homes.setdefault(name, (file.path, cases))
            if cases != cases_there:
                log.warning("%s is left out of %s, since %s has another problem of that name.", name, file.path, home)
                continue
            for why in dict.fromkeys(why for _, _, why in own if why):
                log.warning("%s in %s is broken: %s", name, file.path, why)
            for op, args, _ in own:
                parsed = notation.parse(args)
                case_id, change = notation.case_id(op, parsed), parsed[1].get(naming.EDGE)
                rows[case_id] = SuiteRow(case_id, op, args, change and f"edge/{change.split()[-1]}", 1)
    return list(rows.values())


def _narrowed(found: Sequence[ProblemFile], include: Sequence[str]) -> Sequence[ProblemFile]:
    """Where `operators.include` only lists problems that have a file to themselves, no other file has to run."""
    named = [file for file in found if file.name in include]
    return named if include and {file.name for file in named} == set(include) else found


def _planned(found: Sequence[ProblemFile], edge: bool, precision: str) -> list[list[list[str]]]:
    """For each file, the operator, arguments and fault of each case. The driver itself runs none of their code."""
    needed = [path for file in found for path in (file.path, *files.companions(file))]
    versions = tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in needed)
    return _run_planner(tuple(str(file.path) for file in found), edge, precision, versions)


@lru_cache(maxsize=1)
def _run_planner(paths: tuple[str, ...], edge: bool, precision: str, versions: object) -> list[list[list[str]]]:
    """`versions` only tells the cache of edits. The sweeps of one `--multirun` then share one plan."""
    timeout_s = LOAD_TIMEOUT_S * (_EDGE_SLOWDOWN if edge else 1)
    start = f"import sys; sys.path[:] = {sys.path!r}; {_PLANNER.format(timeout_s, edge, precision)}"
    done = subprocess.run(
        [sys.executable, "-c", start],
        input=json.dumps(paths),
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
    )
    if done.returncode:
        raise UserError(f"The problems could not be planned: {' '.join(shorten(done.stderr, tail=600).split())}")
    return [json.loads(line) for line in done.stdout.splitlines()]
