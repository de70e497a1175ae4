"""Declines the tensors that no kernel can take as raw memory: lazy views, and written tensors that overlap."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from orchestrator.errors import Unsupported
from orchestrator.operators.draw import overlaps, span

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Writes:
    """The arguments that a wrapper writes."""

    names: tuple[str, ...] = ()
    elementwise: bool = False  # Then an input may be the written tensor itself, as in `x.mul_(x)`.


SELF_ELEMENTWISE = Writes(("self",), elementwise=True)


class _Pair(NamedTuple):
    """A written tensor and another one. They overlap if the other starts between `low` and `high` bytes after it."""

    written: int
    other: int
    item: int | None  # The other's place in its argument, if that is a list.
    low: int
    high: int
    may_coincide: bool


class AliasCheck:
    """Raises Unsupported for what a layout alone rules out. Calls of that layout then differ only in addresses."""

    def __init__(self, wrapper: Kernel, writes: Writes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = *args, *kwargs.values()
        if any(tensor.is_conj() or tensor.is_neg() for _, _, tensor in _tensors(values)):
            raise Unsupported("the kernel does not take lazily conjugated or negated tensors")
        self._pairs: list[_Pair] = []
        for at in _positions(wrapper, writes.names, args, kwargs):
            if values[at] is not None and values[at].numel():
                if overlaps(values[at]):
                    raise Unsupported("the kernel does not write to a tensor whose elements overlap")
                self._pairs += _pairs_with(at, values, writes.elementwise)

    def guard(self, kernel: Kernel) -> Kernel:
        """The layout's kernel, behind a check of each call's addresses if it needs one."""
        pairs = self._pairs

        def guarded(*args: Any, **kwargs: Any) -> Any:
            values = (*args, *kwargs.values()) if kwargs else args
            for written, other, item, low, high, may_coincide in pairs:
                tensor = values[other] if item is None else values[other][item]
                distance = tensor.data_ptr() - values[written].data_ptr()
                if low < distance < high and (distance or not may_coincide):
                    raise Unsupported("the kernel does not write to a tensor that overlaps another argument")
            return kernel(*args, **kwargs)

        return guarded if pairs else kernel


def _positions(wrapper: Kernel, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """Where the named arguments are among a call's, with those given by keyword last."""
    if not names:
        return []
    positional = list(inspect.signature(wrapper).parameters)[: len(args)]
    return [at for at, name in (*enumerate(positional), *enumerate(kwargs, len(args))) if name in names]


def _tensors(values: tuple[Any, ...]) -> Iterator[tuple[int, int | None, Tensor]]:
    for at, value in enumerate(values):
        if isinstance(value, Tensor):
            yield at, None, value
        elif isinstance(value, list | tuple):
            yield from ((at, item, tensor) for item, tensor in enumerate(value) if isinstance(tensor, Tensor))


def _pairs_with(at: int, values: tuple[Any, ...], elementwise: bool) -> Iterator[_Pair]:
    written = values[at]
    for other, item, tensor in _tensors(values):
        if other != at and tensor.numel():
            alike = _layout(tensor) == _layout(written)
            low, high = -span(tensor) * tensor.itemsize, span(written) * written.itemsize
            yield _Pair(at, other, item, low, high, elementwise and alike)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.itemsize, tensor.shape, tensor.stride()
