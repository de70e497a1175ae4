"""A planned launch in the terms of the CUDA driver. Python and the C++ fast path both start it from these."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.backends.triton.launch.plan import Descriptor, Launch, NoPlan, Pointer
from orchestrator.notation import span_of
from orchestrator.platform import cuda_driver, triton_compat

_INTEGERS = ("i1", "u1", "i32", "u32", "i64", "u64")
_SCRATCH = (0, 0)  # Triton ends every kernel's parameters with two pointers to scratch memory.
_MAPPED_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # CUtensorMapDataType


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled. Dimensions go from the innermost outwards."""

    base: Pointer
    dtype: int
    swizzle: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, and without the innermost.
    box: tuple[int, ...]

    @property
    def needs_repair(self) -> bool:
        """Drivers up to CUDA 13.1 set a bit in the map of a tensor under 128 KiB that has to be cleared."""
        steps = self.base.dtype.itemsize, *self.strides
        is_small = span_of(self.shape, steps) < 128 * 1024
        return is_small and (cuda_driver.version() or (0, 0)) <= (13, 1)


Parameter = Pointer | TensorMap | int  # A number is given as its bits.


@dataclass(frozen=True)
class DriverLaunch:
    device_index: int
    function: int
    grid: tuple[int, ...]  # Three sizes.
    threads: int
    shared_bytes: int
    overlaps: bool  # Whether it may start before the kernel ahead of it has ended.
    parameters: tuple[Parameter, ...]


def driver_launch(launch: Launch, device_index: int) -> DriverLaunch:
    """Loads the kernel too. It raises NoPlan for one that needs more than a plain launch."""
    build = triton_compat.facts_of(launch.build)
    if not build.is_plain:
        raise NoPlan
    parameters = *_parameters(build.parameter_types, launch.arguments, iter(build.boxes)), *_SCRATCH
    grid = (*launch.grid, 1, 1)[:3]
    function = cuda_driver.load_kernel(build.cubin, build.name, build.shared_bytes, device_index)
    return DriverLaunch(device_index, function, grid, build.threads, build.shared_bytes, launch.overlaps, parameters)


def _parameters(kind: Any, value: Any, boxes: Iterator[tuple[list[int], int]]) -> Iterator[Parameter]:
    """Tuples are flattened, and whatever Triton built into the kernel as a constant is left out.

    `boxes` has what the compiler chose for each descriptor. Before sm_90 it has none, and uses pointers in their place.
    """
    if isinstance(kind, tuple):
        for inner_kind, inner_value in zip(kind, value, strict=True):
            yield from _parameters(inner_kind, inner_value, boxes)
    elif isinstance(value, Descriptor) and (box := next(boxes, None)):
        block_shape, swizzle = box
        shape, strides = value.layout["shape"], value.layout["strides"]
        steps = tuple(step * value.base.dtype.itemsize for step in strides[-2::-1])
        sizes = tuple(shape[::-1]), steps, tuple(block_shape[::-1])
        yield from (TensorMap(value.base, _MAPPED_TYPES[value.base.dtype], swizzle, *sizes), *shape, *strides)
    elif kind.startswith("*"):
        yield value
    elif kind in _INTEGERS:
        yield int(value) % 2**64
    elif kind == "fp32":
        yield int.from_bytes(bytes(ctypes.c_float(value)), "little")
    elif kind != "constexpr":
        raise NoPlan
