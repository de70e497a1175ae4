"""The problems that this process may run. It has none until a run with `suite=problems` gives it files."""

import contextlib
import importlib
from collections.abc import Iterable
from pathlib import Path

from orchestrator.errors import describe
from orchestrator.operators.operator import NoSuchOperator
from orchestrator.operators.problems import decorated, files, kernelbench, naming
from orchestrator.operators.problems.definitions import Definition
from orchestrator.operators.problems.files import Format, ProblemFile
from orchestrator.operators.problems.problem import BrokenProblem, Problem, ProblemOp

_files: list[ProblemFile] = []
_loaded: dict[Path, list[Problem] | str] = {}  # A file's problems, or why it would not load.


def use(paths: Iterable[Path]) -> None:
    """Nothing is run yet. A file is loaded when one of its cases comes up, so that it can harm no others."""
    _files[:] = files.problem_files(paths)
    _loaded.clear()


def load(file: ProblemFile, precision: str = "fp32") -> list[Problem]:
    """Only planning needs `precision`, since a case has it among its axes."""
    if file.format is Format.DECORATED:
        return decorated.load(file.path)
    assert file.name
    if file.format is Format.DEFINITION:
        return [Definition(file.path, file.name)]
    return [kernelbench.KernelBenchProblem(file.path, file.name, precision)]


def find(op: str) -> ProblemOp:
    name = naming.problem_name(op)
    assert name
    likely = [file for file in _files if file.may_define(name)]
    # A name that is put together as its file runs is in no file's text.
    for file in [*likely, *(file for file in _files if not file.name and file not in likely)]:
        found = _problems_of(file)
        for problem in found if isinstance(found, list) else ():
            if problem.name == name:
                is_shipped = file.path.read_bytes() == files.SHIPPED.read_bytes()
                return ProblemOp(problem, naming.is_backward(op), is_shipped, naming.aliases(file.path))
    for file in likely:
        if isinstance(why := _loaded[file.path], str):
            raise BrokenProblem(f"{file.path.name} would not load: {why}")
    raise NoSuchOperator(f"there is no problem {name}; it needs suite=problems, with its file under suite.path")


def _problems_of(file: ProblemFile) -> list[Problem] | str:
    if file.path not in _loaded:
        try:
            _loaded[file.path] = problems = load(file)
            for name in sorted(files.imported_in_functions(file.path)):
                with contextlib.suppress(Exception):  # The function that needs it will say what is wrong.
                    module = importlib.import_module(name)
                    for problem in problems:
                        problem.libraries += (module,)
        except (Exception, SystemExit) as error:
            _loaded[file.path] = describe(error)
    return _loaded[file.path]
