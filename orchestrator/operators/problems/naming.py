"""How a problem's case is written in a row.

Its `op` is `problem.NAME.forward` or `problem.NAME.backward`. In its `args`, the positional part holds the arguments
of the problem's function, and the keywords hold its point of the grid. Keywords with a leading underscore are ours.
"""

import re
from pathlib import Path
from typing import Any

from orchestrator import notation

DIGEST = "_reference"  # A hash of the reference's code, so that a case's id changes with it.
EDGE = "_edge"  # What `suite=edge` changed, such as "x padded".
BROKEN = "_broken"  # Why the case could not be planned.
ANY_LEVEL = "*"
RANKS = "ranks"  # The axis of a problem that uses `torch.distributed`.

_OP = re.compile(r"problem\.(\w+)\.(forward|backward)", re.ASCII)


def op_of(name: str, backward: bool = False) -> str:
    return f"problem.{name}.{'backward' if backward else 'forward'}"


def problem_name(op: str) -> str | None:
    """None for any other operator."""
    return found[1] if (found := _OP.fullmatch(op)) else None


def is_backward(op: str) -> bool:
    return bool(problem_name(op)) and op.endswith(".backward")


def ranks_of(op: str, args: str) -> int:
    """How many processes a case needs. It is 0 for one that has no process group, or that could not be planned."""
    keywords = notation.parse(args)[1] if RANKS in args and problem_name(op) else {}
    return ranks if DIGEST in keywords and type(ranks := keywords.get(RANKS)) is int else 0


def plain_name(name: str) -> str:
    """Another format's name for a problem, as it can stand in an operator's name and in a folder's."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def aliases(path: Path) -> tuple[str, ...]:
    """KernelBench's generators name a solution by the level and the number of its problem.

    Only a problem's folder tells its level. Otherwise that is `ANY_LEVEL`.
    """
    level, number = re.fullmatch(r"(?i)level[_-]?(\d+)", path.parent.name), re.match(r"\d+", path.name)
    numbered = [f"level_{level[1] if level else ANY_LEVEL}_problem_{number[0]}"] if number else []
    # Many a problem's own name ends in a word that a solution's file may add, and that is dropped from its name.
    return *numbered, re.sub(r"_(new|solution|kernel|v\d+)$", "", plain_name(path.stem))


def axes_of(op: str, args: str) -> dict[str, Any]:
    """A case's point of its problem's grid, with a dtype by its short name. Any other case has none."""
    keywords = notation.parse(args)[1] if problem_name(op) else {}
    keywords = {"edge" if axis == EDGE else axis: value for axis, value in keywords.items()}
    return {
        axis: value.name if isinstance(value, notation.Symbol) else tuple(value) if isinstance(value, list) else value
        for axis, value in keywords.items()
        if not axis.startswith("_")
    }
