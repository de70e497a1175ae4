"""The record of one reported bug."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bug:
    """A faulty kernel, its fixed twin, and one call on which they can differ.

    `witness` returns CPU arguments and keywords that show the fault. It is None where the fault changes no value.
    `held_out` marks the bugs that the check was not fitted to. Only they say what to expect of a new bug.
    """

    name: str
    source: str
    op: str
    args: str
    wrong: Callable[..., Any]
    fixed: Callable[..., Any]
    witness: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]] | None
    device: str | None = None
    held_out: bool = False
