"""The record of one reported bug."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bug:
    """A faulty kernel, its mended twin, and one call on which they can differ.

    `witness` returns CPU arguments and keywords that show the fault. It is None where the fault changes no value.
    """

    name: str
    source: str
    op: str
    args: str
    wrong: Callable[..., Any]
    mended: Callable[..., Any]
    witness: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]] | None
    device: str | None = None
