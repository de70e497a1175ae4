"""Runs problems' files to list their cases. Tensors are made on the meta device, where they take no memory.

As a program it reads paths from its input, and writes a line of JSON for each. Each file gets a process of its own.
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from traceback import extract_tb
from typing import Any

import torch

from orchestrator import notation
from orchestrator.errors import describe
from orchestrator.notation import TensorSpec
from orchestrator.operators import specs
from orchestrator.operators.problems import catalog, files, naming
from orchestrator.operators.problems.files import ProblemFile
from orchestrator.operators.problems.problem import BrokenProblem, Point, Problem

_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "randint", "randperm", "arange", "tensor", "eye"}


@dataclass(frozen=True)
class Planned:
    op: str
    args: str
    broken: str | None = None


def plan_file(file: ProblemFile, precision: str = "fp32") -> list[Planned]:
    with torch.device("meta"), _NoRealDevice():
        try:
            problems = catalog.load(file, precision)
        except (Exception, SystemExit) as error:
            return [_broken_file(file, _why(error, file))]
        by_name: dict[str, list[Planned]] = {}
        for problem in problems:
            if problem.name in by_name:
                by_name[problem.name].append(_broken(by_name[problem.name][0].op, {}, "two problems have this name"))
            else:
                by_name[problem.name] = list(_plan_problem(problem, file))
        return [planned for cases in by_name.values() for planned in cases]


def _plan_problem(problem: Problem, file: ProblemFile) -> Iterator[Planned]:
    ops = [naming.op_of(naming.plain_name(problem.name) or "unnamed", backward) for backward in (False, True)]
    try:
        points = problem.points()
    except (Exception, SystemExit) as error:
        yield _broken(ops[0], {}, _why(error, file))
        return
    if not points:
        yield _broken(ops[0], {}, "none of the workloads beside it are its own")
    for point in points:
        try:
            args = _spelled(problem.arguments(point), point)
        except (Exception, SystemExit) as error:
            yield _broken(ops[0], dict(point.axes), _why(error, file))
        else:
            yield from (Planned(op, args) for op in ops[: 1 + problem.has_backward])


def _spelled(arguments: list[Any], point: Point) -> str:
    text = notation.spell((_in_notation(arguments), {**_keywords(point.axes), naming.DIGEST: point.digest}))
    return notation.spell(notation.parse(text))  # Parsing refuses what a worker could not read.


def _in_notation(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_in_notation, value))
    return value if isinstance(value, TensorSpec) else specs.described(value)


def _keywords(axes: Any) -> dict[str, Any]:
    return {axis: _in_notation(value) for axis, value in axes.items()}


def _broken(op: str, axes: dict[str, Any], why: str) -> Planned:
    try:
        args = notation.spell(notation.parse(notation.spell(([], {**_keywords(axes), naming.BROKEN: why}))))
    except ValueError:
        args = notation.spell(([], {naming.BROKEN: why}))
    return Planned(op, args, why)


def _broken_file(file: ProblemFile, why: str) -> Planned:
    return _broken(naming.op_of(file.name or naming.plain_name(file.path.stem)), {}, why)


def _why(error: BaseException, file: ProblemFile) -> str:
    if isinstance(error, BrokenProblem):
        return str(error)
    lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == str(file.path)]
    where = f" at {file.path.name}:{lines[-1]}" if lines else ""
    advice = ". Planning has no values. Give args too, and inputs will not be called for it"
    return describe(error) + where + (advice if "meta" in str(error).lower() and not file.name else "")


class _NoRealDevice(torch.overrides.TorchFunctionMode):
    """Code that names its device gets the meta device too, since the driver may have no GPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("cuda", "cpu"):
            return args[0]
        if name == "to":
            args = [torch.device("meta") if isinstance(one, str | torch.device) else one for one in args]
        if "device" in kwargs or (name in _FACTORIES and "generator" in kwargs):
            kwargs["device"] = "meta"
        kwargs.pop("generator", None)
        return function(*args, **kwargs)


def _plan_apart(file: ProblemFile, precision: str, timeout_s: float) -> list[Planned]:
    """In a copy of this process, which the file may change, hang or kill."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_send_plan, args=(file, precision, theirs))
    child.start()
    theirs.close()
    try:
        if not ours.poll(timeout_s):
            return [_broken_file(file, f"loading {file.path.name} did not finish within {timeout_s:g} s")]
        return ours.recv()
    except EOFError:
        return [_broken_file(file, f"loading {file.path.name} killed the process")]
    finally:
        child.kill()
        child.join()
        ours.close()


def _send_plan(file: ProblemFile, precision: str, connection: Connection) -> None:
    connection.send(plan_file(file, precision))


def main(precision: str, timeout_s: float) -> None:
    found = files.problem_files(map(Path, json.load(sys.stdin)))
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What a problem prints is no part of the answer.
        if len(found) > 8:  # The first arithmetic on the meta device loads modules for seconds, so it is done once.
            torch.empty(1, device="meta").add(1)
        for file in found:
            print(json.dumps(list(map(astuple, _plan_apart(file, precision, timeout_s)))), file=answers, flush=True)
