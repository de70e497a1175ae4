"""A plan is all that a wrapper does for one layout of its arguments: what it allocates, launches and returns.

A wrapper is ordinary code that allocates tensors and calls `enqueue`. It must not read its tensors' values, or have
PyTorch compute anything, since its plan is made by running it once with the launches held back.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from orchestrator.operators.draw import span
from orchestrator.platform import triton_compat

Path = tuple[int | str, ...]  # To an argument by position or name, and then into lists.

# Triton drops `tl.device_assert` without `debug`, and with it would also assert on each integer operation.
_ASSERTS = {"debug": True, "sanitize_overflow": False}


class NoPlan(Exception):
    """The wrapper does something that a plan cannot repeat."""


@dataclass(frozen=True)
class Allocation:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Buffer:
    """A tensor that exists at launch: an argument by its path, or an allocation by its number."""

    source: Path | int


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset: int  # In bytes.
    dtype: torch.dtype


@dataclass(frozen=True)
class Descriptor:
    """A `TensorDescriptor`, through which an H100 copies whole tiles."""

    base: Pointer
    layout: dict[str, Any]  # Its other fields.


@dataclass(frozen=True)
class Launch:
    build: Any  # What `compile_kernel` gave.
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # For all the kernel's parameters, with a `Pointer` or `Descriptor` for each tensor.
    overlaps: bool  # Whether it may start before the launch ahead of it in its plan has ended.


@dataclass(frozen=True)
class LaunchPlan:
    allocations: tuple[Allocation, ...]
    launches: tuple[Launch, ...]
    result: Any  # With a `Buffer` for each tensor.


@dataclass(frozen=True)
class HeldLaunch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def all_arguments(self) -> tuple[Any, ...]:
        by_name = triton_compat.parameter_names(self.kernel)[len(self.args) :]
        return *self.args, *(self.options[name] for name in by_name)


class _Planning(threading.local):
    held: list[HeldLaunch] | None = None


_planning = _Planning()


def enqueue(kernel: Any, grid: tuple[int, ...]) -> Callable[..., Any]:
    """`kernel[grid]`, in a form that a plan can be made of."""
    if (held := _planning.held) is None:
        return functools.partial(kernel[grid], **_ASSERTS)
    return lambda *args, **options: held.append(HeldLaunch(kernel, grid, args, _ASSERTS | options))


def make_plan(
    wrapper: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    compile_kernel: Callable[[HeldLaunch], Any],
) -> LaunchPlan:
    """Launches nothing, and changes no argument."""
    buffers, held = _Buffers(), list[HeldLaunch]()
    positional = [buffers.stand_in(value, (at,)) for at, value in enumerate(args)]
    keywords = {name: buffers.stand_in(value, (name,)) for name, value in kwargs.items()}
    before, _planning.held = _planning.held, held
    try:
        returned = wrapper(*positional, **keywords)
    finally:
        _planning.held = before
    result = _mapped(returned, buffers.result)
    launches = []
    for at, one in enumerate(held):
        overlaps = at > 0 and one.options.get("launch_pdl", False)
        launches.append(Launch(compile_kernel(one), one.grid, _mapped(one.all_arguments(), buffers.pointer), overlaps))
    return LaunchPlan(tuple(buffers.allocations), tuple(launches), result)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class _Buffers:
    """Tells by its storage which argument or allocation a tensor is a view of."""

    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        self._owners: dict[int, tuple[Buffer, Tensor]] = {}  # By the id of the storage, which the tensor keeps alive.

    def stand_in(self, value: Any, path: Path) -> Any:
        """The same memory under a storage of its own, so that two arguments which share one can be told apart."""
        if type(value) in (list, tuple):
            return type(value)(self.stand_in(item, (*path, at)) for at, item in enumerate(value))
        if not isinstance(value, Tensor):
            return value
        layout = value.storage_offset(), value.shape, value.stride()
        alias = value.new_empty(0).set_(value.untyped_storage()[:], *layout)
        self._owners[id(alias.untyped_storage())] = Buffer(path), alias
        return alias

    def result(self, tensor: Tensor) -> Buffer:
        if known := self._owners.get(id(tensor.untyped_storage())):
            if known[1] is not tensor:
                raise NoPlan
            return known[0]
        if tensor.storage_offset():
            raise NoPlan
        return self._allocate(tensor, Allocation(tuple(tensor.shape), tensor.stride(), tensor.dtype))

    def pointer(self, tensor: Tensor) -> Pointer:
        """Call this after `result`. What is not an argument or a result by then is scratch."""
        storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
        if id(storage) not in self._owners:
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            self._allocate(whole, Allocation((storage.nbytes(),), (1,), torch.uint8))
        buffer, owner = self._owners[id(storage)]
        offset = start - int(owner.storage_offset()) * owner.itemsize
        if tensor.numel() and not 0 <= offset <= span(owner) * owner.itemsize - span(tensor) * tensor.itemsize:
            raise NoPlan
        return Pointer(buffer, offset, tensor.dtype)

    def _allocate(self, tensor: Tensor, allocation: Allocation) -> Buffer:
        buffer = Buffer(len(self.allocations))
        self.allocations.append(allocation)
        self._owners[id(tensor.untyped_storage())] = buffer, tensor
        return buffer


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, TensorDescriptor):
        return Descriptor(change(value.base), {name: field for name, field in vars(value).items() if name != "base"})
    if isinstance(value, Tensor):
        return change(value)
    return tuple(_mapped(item, change) for item in value) if isinstance(value, tuple) else value
