"""Sends a value to workers without leaving it in Ray's object store.

When the driver's raylet dies, Ray tries to recover each object that the driver has there. That fails, and Ray then
ends the process on the spot, before its rows are stored. An argument under 100 kB travels inside its call instead.
"""

import pickle
import zlib
from typing import Any

import ray

_PART_BYTES = 80_000
_MAX_PARTS = 200  # A larger value, such as a folder of kernels with data in it, is worth the object store's sharing.


def parts_of(value: Any) -> list[Any]:
    """Give each to a call of its own, in order. Ray turns the reference to a stored part back into its bytes."""
    packed = zlib.compress(ray.cloudpickle.dumps(value), level=1)
    if len(packed) > _PART_BYTES * _MAX_PARTS:
        return [ray.put(packed)]
    return [packed[at : at + _PART_BYTES] for at in range(0, len(packed), _PART_BYTES)]


def value_of(parts: list[bytes]) -> Any:
    return pickle.loads(zlib.decompress(b"".join(parts)))
