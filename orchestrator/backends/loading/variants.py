"""What each implementation in a kernel folder is called as a variant. Nothing here imports the files."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.loading import folder_layout
from orchestrator.backends.loading.folder_layout import Implementation
from orchestrator.errors import UserError, suggestion
from orchestrator.operators.problems import naming
from orchestrator.operators.problems.files import Format, ProblemFile
from orchestrator.operators.problems.naming import plain_name, problem_name

ALL = "all"
UNNAMED = "default"  # The variant of a file that has only its operator's name.

Variants = dict[str, Implementation]  # Of one operator, by name. The first runs unless another is asked for.


@dataclass(frozen=True)
class _Subject:
    """Stands for an operator or a problem, where torch is not imported."""

    op: str
    aliases: tuple[str, ...]

    def __str__(self) -> str:
        return self.op


def variants_of(root: Path, op: object, solutions: list[Implementation] | None = None) -> Variants:
    """`relu_implementation_v2.py` is `v2`. Files that would share a name are told apart by their paths."""
    found = folder_layout.implementations_of(root, op, solutions)
    names = [_own_name(one, getattr(op, "aliases", ())) for one in found]
    counts = Counter([*names, ALL])
    return {
        name if counts[name] == 1 else one.file.relative_to(root).as_posix(): one
        for name, one in zip(names, found, strict=True)
    }


def _own_name(implementation: Implementation, aliases: Sequence[str]) -> str:
    stem = implementation.file.stem
    if "_implementation" in stem:
        return stem.partition("_implementation")[2].lstrip("_-.") or UNNAMED
    numbered = re.match(r"level_\d+_problem_\d+", stem)
    for prefix in (implementation.name, *aliases, *([numbered[0]] if numbered else [])):
        if f"{plain_name(stem)}_".startswith(f"{prefix}_"):
            return stem[len(prefix) :].removesuffix("_kernel").lstrip("_-.") or UNNAMED
    return stem


def by_operator(
    root: Path, ops: Iterable[str], problems: Sequence[ProblemFile], solutions: list[Implementation] | None = None
) -> dict[str, Variants]:
    """Those of each operator or problem that has any."""
    if solutions is None:
        solutions = folder_layout.solutions(root) if problems else []
    aliases = {one.name: naming.aliases(one.path) for one in problems if one.format is Format.KERNELBENCH}
    subjects = [_Subject(op, aliases.get(problem_name(op) or "", ())) for op in sorted(set(ops))]
    return {subject.op: found for subject in subjects if (found := variants_of(root, subject, solutions))}


def names_in(found: Iterable[Variants]) -> list[str]:
    """In the order of their numbers, so that v10 follows v9."""

    def by_number(name: str) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]

    return sorted(sorted({name for variants in found for name in variants}), key=by_number)


def require_among(variant: str, known: list[str], where: str) -> None:
    if variant not in (*known, ALL):
        has = f"There is {known[0]}" if len(known) == 1 else f"There are {', '.join(known) or 'none'}"
        raise UserError(f"There is no backend.variant={variant} {where}. {has}.{suggestion(variant, known)}")
