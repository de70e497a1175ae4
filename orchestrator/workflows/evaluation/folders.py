"""Pairs the solutions in a folder with their problems, by their names, as a sweep of that folder does."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.loading import folder_layout, variants
from orchestrator.errors import UserError
from orchestrator.operators.problems import files
from orchestrator.operators.problems.naming import op_of
from orchestrator.platform.paths import user_path
from orchestrator.suites import names

log = logging.getLogger(__name__)

_NAMING = (
    "A solution is named for its problem, as in 19_ReLU_v2.py, 19_ReLU/any.py or NAME/NAME_implementation_v1.py. "
    "Among several levels, level_1_problem_19_sample_0_kernel.py needs its problem to be in a folder level1."
)


@dataclass(frozen=True)
class Sample:
    problem: Path | str
    name: str | None
    solution: Path

    @property
    def problem_id(self) -> object:
        return self.problem, self.name


def samples_in(problems: str, solutions: str) -> list[Sample]:
    if not (root := user_path(solutions)).is_dir():
        raise UserError(f"{solutions} is not a folder of solutions.")
    try:
        known = folder_layout.solutions(root)
        samples = _of_operator(problems, root) or _of_problems(problems, root, known)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None

    if not samples:
        raise UserError(f"{solutions} has no solution to a problem in {problems}. {_NAMING}")
    if strays := sorted({one.file for one in known if one.has_entry} - {sample.solution for sample in samples}):
        log.warning("No problem was found for %s of the solutions, such as %s. %s", len(strays), strays[0], _NAMING)
    return samples


def _of_operator(typed: str, root: Path) -> list[Sample]:
    with contextlib.suppress(ValueError):
        if not user_path(typed).exists():
            op = names.qualified(typed)
            samples = [Sample(op, None, one.file) for one in folder_layout.implementations_of(root, op)]
            if not samples and typed.startswith(("aten.", "aten::", "torch.ops.")):
                name = op.split(".")[1]
                raise UserError(f"{root} has no kernel for {op}, such as {name}/{name}_implementation_v1.py.")
            return samples
    return []


def _of_problems(typed: str, root: Path, known: list[folder_layout.Implementation]) -> list[Sample]:
    try:
        found = files.under(typed)
    except UserError as error:
        raise UserError(str(error).replace("suite.path=", "").partition(" Rows of")[0]) from None
    # A file of decorated functions tells their names only when it is run.
    claimed = sorted({*folder_layout.all_implementations(root), *(one.name for one in known if one.has_entry)})
    samples = []
    for file in found:
        ops = {op_of(name): name for name in ([file.name] if file.name else filter(file.may_define, claimed))}
        for op, solutions in variants.by_operator(root, ops, [file], known).items():
            samples += [Sample(file.path, ops[op], one.file) for one in solutions.values()]
    return samples
