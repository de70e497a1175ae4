"""Finds which of thousands of dicts and closure cells have been written to, in microseconds.

Up to Python 3.13 a dict holds a version that every write changes (PEP 509), so one gather from memory reads them all.
Comparing the dicts with copies would take a hundred times as long.
"""

import ctypes
from gc import get_referents
from types import CellType
from typing import Any

from numpy import array, frombuffer, int64

from orchestrator.platform.torch_compat import dict_version

_MEMORY: Any = (ctypes.c_int64 * 2**54).from_address(8)  # Word i is at address 8 * (i + 1).
_probe = {"key": 0}
_version = ctypes.c_int64.from_address(id(_probe) + 24)
_before, _probe["key"] = _version.value, 1
_CAN_GATHER = _version.value != _before


class WriteStamps:
    """The caller keeps what each cell held, so that nothing else can be given its address."""

    def __init__(self, holders: list[Any]) -> None:
        self._holders = holders
        self._words = array([id(one) // 8 + (1 if type(one) is CellType else 2) for one in holders], int64)
        self._stamps = self._read()

    def written(self) -> list[int]:
        """The positions of those that were written to since the last call."""
        before, self._stamps = self._stamps, self._read()
        if before == self._stamps:
            return []
        return (frombuffer(before, int64) != frombuffer(self._stamps, int64)).nonzero()[0].tolist()

    def _read(self) -> bytes:
        if _CAN_GATHER:
            return frombuffer(_MEMORY, int64).take(self._words).tobytes()
        return array([_stamp(holder) for holder in self._holders], int64).tobytes()


def _stamp(holder: Any) -> int:
    return sum(map(id, get_referents(holder))) if type(holder) is CellType else dict_version(holder)
