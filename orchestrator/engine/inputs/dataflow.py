"""What the observers of a reference share: an operator's names, and a table that follows values from call to call."""

from functools import cache
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from orchestrator.platform.torch_compat import OpOverload, base_name, schema_of

_T = TypeVar("_T")


class StorageTable(Generic[_T]):
    """Holds a value for a tensor and all of its views, for as long as their storage lives."""

    def __init__(self, default: _T) -> None:
        self._default, self._values = default, WeakKeyDictionary[torch.UntypedStorage, _T]()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has none of these tensors, and gets an empty table."""
        return StorageTable, (self._default,)

    def __getitem__(self, value: Any) -> _T:
        return self._values.get(value.untyped_storage(), self._default) if _has_storage(value) else self._default

    def __setitem__(self, value: Any, entry: _T) -> None:
        if _has_storage(value):
            self._values[value.untyped_storage()] = entry


def _has_storage(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


@cache
def name_of(op: OpOverload) -> str:
    """`add`, for `aten.add_.Tensor` too."""
    return base_name(op).removesuffix("_")


def by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(op), args, strict=False)) | kwargs


@cache
def _parameters(op: OpOverload) -> list[str]:
    return [one.name for one in schema_of(op).arguments]
