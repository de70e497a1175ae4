"""The dtypes and shapes of a stored case's tensors."""

import re
from functools import lru_cache
from typing import NamedTuple

from orchestrator import notation

_PLAIN_TENSOR = re.compile(r"\bT\(\[([0-9, ]*)\], ?(\w+)[,)]")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def tensors_of(args: str) -> list[Tensor]:
    """Arguments are stored as they were recorded. The usual spelling is read ten times faster than it is parsed."""
    found = _PLAIN_TENSOR.findall(args)
    if len(found) == len(re.findall(r"\bT\s*\(", args)) and all(dtype in notation.DTYPES for _, dtype in found):
        return [_plain_tensor(*groups) for groups in found]
    try:
        return [Tensor(spec.shape, spec.dtype) for spec in notation.tensors_in(notation.parse(args))]
    except notation.NotationError:  # A later version wrote it.
        return []


@lru_cache(maxsize=4096)
def _plain_tensor(shape: str, dtype: str) -> Tensor:
    return Tensor(tuple(map(int, shape.replace(",", " ").split())), dtype)
