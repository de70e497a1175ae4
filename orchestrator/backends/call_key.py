"""A key for all that a call's arguments say without their tensors' values. It is taken on every launch."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

_ALIGNMENT = 16  # Bytes. Triton builds a kernel anew for a pointer that is not a multiple of this.


def call_key(args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> tuple[Hashable, ...]:
    """Raises RuntimeError for a tensor that has no strides or no memory."""
    key: list[Any] = []
    for value in args:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif kind is Tensor or isinstance(value, Tensor):
            dtype, place = value.dtype, value.get_device() * _ALIGNMENT + value.data_ptr() % _ALIGNMENT
            key += dtype, value.shape, value.stride(), place, value.is_neg(), dtype.is_complex and value.is_conj()
        elif kind is float:
            key.append((float, value.hex()))  # As numbers, 1.0 equals 1, -0.0 equals 0.0, and NaN equals nothing.
        elif isinstance(value, list | tuple):
            key.append((list, call_key(value)))
        else:
            key.append((kind, repr(value) if kind is complex else value))
    if kwargs:
        key.append((dict, tuple(kwargs), call_key(kwargs.values())))
    return tuple(key)
