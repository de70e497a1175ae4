"""The dtypes and shapes of a stored case's tensors."""

import re
from typing import NamedTuple

from orchestrator import notation

_PLAIN_TENSOR = re.compile(r"\bT\(\[([\d, ]*)\], ?(\w+)[,)]")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def tensors_of(args: str) -> list[Tensor]:
    """Arguments are stored as they were recorded. The usual spelling is read ten times faster than it is parsed."""
    found = _PLAIN_TENSOR.findall(args)
    if len(found) == len(re.findall(r"\bT\s*\(", args)) and all(dtype in notation.DTYPES for _, dtype in found):
        return [Tensor(tuple(map(int, shape.replace(",", " ").split())), dtype) for shape, dtype in found]
    try:
        return [Tensor(spec.shape, spec.dtype) for spec in notation.tensors_in(notation.parse(args))]
    except notation.NotationError:  # A later version wrote it.
        return []
