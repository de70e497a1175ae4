"""A key for all that a call's arguments say without their tensors' values."""

from collections.abc import Callable, Hashable, Iterable
from itertools import takewhile
from typing import Any

from torch import Tensor

from orchestrator.platform.torch_compat import tensor_guard

CallGuard = Callable[[tuple[Any, ...], dict[str, Any]], bool]

_ALIGNMENT = 16  # Bytes. Triton builds a kernel anew for a pointer that is not a multiple of this.


def call_key(args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> tuple[Hashable, ...]:
    """Raises RuntimeError for a tensor that has no strides or no memory."""
    key: list[Any] = []
    for value in args:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif isinstance(value, Tensor):
            place = value.get_device(), value.data_ptr() % _ALIGNMENT, value.is_conj(), value.is_neg()
            key.append((value.dtype, value.shape, value.stride(), place))
        elif kind is float:
            key.append((float, value.hex()))  # As numbers, 1.0 equals 1, -0.0 equals 0.0, and NaN equals nothing.
        elif isinstance(value, list | tuple):
            key.append((list, call_key(value)))
        else:
            key.append((kind, repr(value) if kind is complex else value))
    if kwargs:
        key.append((dict, tuple(kwargs), call_key(kwargs.values())))
    return tuple(key)


def no_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The guard that no call passes."""
    return False


def call_guard(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallGuard:
    """A test that only calls with this one's key pass. It checks the leading tensors in a third of their key's time."""
    is_list = bool(args) and type(args[0]) is list and all(isinstance(item, Tensor) for item in args[0])
    leading = args[0] if is_list else list(takewhile(lambda value: isinstance(value, Tensor), args))
    if not leading or any(tensor.data_ptr() % _ALIGNMENT for tensor in leading):
        return no_call
    are_alike, count, skipped = tensor_guard(leading), len(leading), 1 if is_list else len(leading)
    length, rest = len(args), call_key(args[skipped:], kwargs)

    def guard(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if len(args) != length or (is_list and (type(args[0]) is not list or len(args[0]) != count)):
            return False
        if not are_alike(*(tensors := args[0] if is_list else args[:count])):
            return False
        for tensor in tensors:
            if tensor.data_ptr() % _ALIGNMENT:
                return False
        return not (rest or kwargs) or call_key(args[skipped:], kwargs) == rest

    return guard
