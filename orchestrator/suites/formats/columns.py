"""What every format yields, and the names that its columns go by."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from orchestrator.redaction import redact

# Headers, in lower case and with only their letters: the dataset viewer's, BackendBench's, the lake's and plain ones.
_HEADERS = {
    "op": ("operatorname", "opname", "operator", "op"),
    "args": ("args", "arguments"),
    "model": ("usedinmodel", "inmodels", "model", "models", "modelname"),
    "count": ("count", "cnt", "calls"),
    "synthetic": ("issynthetic",),
}
_FIELD_OF = {header: name for name, headers in _HEADERS.items() for header in headers}
REQUIRED = frozenset({"op", "args"})
REQUIRED_IN_WORDS = "'operator name' (or 'op_name') and 'args'"


class Record(NamedTuple):
    """Values as the file has them."""

    where: str
    op: Any = None
    args: Any = None
    model: Any = None
    count: Any = None
    synthetic: Any = None


class FormatError(Exception):
    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message)
        self.where = where


@lru_cache(maxsize=1024)
def field_of(header: str) -> str | None:
    """Finds the field of `Record` that a column holds."""
    return _FIELD_OF.get(re.sub("[^a-z]+", "", header[:200].lower()))


def positions(headers: Iterable[str], where: str, known: Collection[str]) -> dict[str, int]:
    """Finds the position of each field. Those that are `known` from elsewhere may be absent."""
    headers = list(headers)
    found: dict[str, int] = {}
    for at, header in enumerate(headers):
        if (name := field_of(header)) in found:
            first = headers[found[name]]
            raise FormatError(f"both '{first}' and '{header}' could be the {name} column; remove one", where)
        if name:
            found[name] = at
    if not REQUIRED.issubset([*found, *known]):
        present = redact(", ".join(headers[:50]))[:200] or "nothing"
        raise FormatError(f"it needs {REQUIRED_IN_WORDS}, and has {present}", where)
    return found
