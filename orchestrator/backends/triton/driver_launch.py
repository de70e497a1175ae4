"""A planned launch in the terms of the CUDA driver, for code that starts it without Python."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.backends.triton.plan import Launch, NoPlan, Pointer

_INTEGERS = ("i1", "u1", "i32", "u32", "i64", "u64")
_SCRATCH = (0, 0)  # Triton ends every kernel's parameters with two pointers to scratch memory.


@dataclass(frozen=True)
class DriverLaunch:
    function: int
    grid: tuple[int, ...]  # Three sizes.
    threads: int
    shared_bytes: int
    overlaps: bool  # Whether it may start before the kernel ahead of it has ended.
    parameters: tuple[Pointer | int, ...]  # A number is given as its bits.


def driver_launch(launch: Launch) -> DriverLaunch:
    """Raises NoPlan for a kernel that needs more than a plain launch."""
    compiled = launch.build.compiled
    facts = compiled.metadata
    if facts.num_ctas != 1 or facts.launch_cooperative_grid or facts.global_scratch_size or facts.profile_scratch_size:
        raise NoPlan
    parameters = *_parameters(tuple(compiled.src.signature.values()), launch.arguments), *_SCRATCH
    grid = (*launch.grid, 1, 1)[:3]
    return DriverLaunch(compiled.function, grid, 32 * facts.num_warps, facts.shared, facts.launch_pdl, parameters)


def _parameters(kind: Any, value: Any) -> Iterator[Pointer | int]:
    """Tuples are flattened, and whatever Triton built into the kernel as a constant is left out."""
    if isinstance(kind, tuple):
        for inner_kind, inner_value in zip(kind, value, strict=True):
            yield from _parameters(inner_kind, inner_value)
    elif kind.startswith("*"):
        yield value
    elif kind in _INTEGERS:
        yield int(value) % 2**64
    elif kind == "fp32":
        yield int.from_bytes(bytes(ctypes.c_float(value)), "little")
    elif kind != "constexpr":
        raise NoPlan
