"""Turns a plan into straight-line Python. A loop over its parts would take longer than the launch itself.

For `add`, with each `c` a constant of the plan:

    def replay(*args, **kwargs):
        if must_step_aside():
            return slow_path(*args, **kwargs)
        made0 = empty(c0, c1, c2)
        stream = current_stream(c3)
        c4(c5, c6, c7, stream, ..., made0.data_ptr(), (args[0].data_ptr(), args[1].data_ptr(), c12), ...)
        return made0
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, SimpleNamespace
from typing import Any

from torch import Tensor

from orchestrator.backends.triton.launch.plan import Buffer, Descriptor, LaunchPlan, Pointer


@dataclass(frozen=True)
class Launcher:
    """A build, ready for `start(*grid, stream, *leading, *arguments)` with addresses in the place of tensors."""

    start: Callable[..., None]
    leading: tuple[Any, ...]
    compiled: Any = None  # Triton's own record of the build.


@dataclass(frozen=True)
class Runtime:
    """What a replay calls, besides its launchers."""

    empty: Callable[..., Tensor]  # It takes a shape, strides and a dtype.
    current_stream: Callable[[int], int]
    must_step_aside: Callable[[], object]
    slow_path: Callable[..., Any]


def replay_of(plan: LaunchPlan, device_index: int, runtime: Runtime) -> Callable[..., Any]:
    """A function of the wrapper's arguments. Each build must be a `Launcher`. It keeps the plan, as `plan`."""
    names = dict(vars(runtime))

    def spell(value: Any) -> str:
        if isinstance(value, Buffer):
            return _name_of(value)
        if isinstance(value, Pointer):
            address = f"{_name_of(value.buffer)}.data_ptr()"
            return f"{address} + {spell(value.offset)}" if value.offset else address
        if isinstance(value, Descriptor):
            return call(spell(partial(_described, value.layout)), value.base)
        if _varies(value):
            return f"({''.join(f'{spell(item)}, ' for item in value)})"
        names[name := f"c{len(names)}"] = value
        return name

    def call(function: str, *arguments: Any) -> str:
        return f"{function}({', '.join(map(spell, arguments))})"

    lines = ["if must_step_aside():", "    return slow_path(*args, **kwargs)"]
    lines += [f"made{at} = {call('empty', a.shape, a.strides, a.dtype)}" for at, a in enumerate(plan.allocations)]
    lines.append(f"stream = {call('current_stream', device_index)}")
    for launch in plan.launches:
        grid = map(spell, (*launch.grid, 1, 1)[:3])
        rest = map(spell, (*launch.build.leading, *launch.arguments))
        lines.append(f"{spell(launch.build.start)}({', '.join([*grid, 'stream', *rest])})")
    lines.append(f"return {spell(plan.result)}")
    exec(_compiled("\n    ".join(["def replay(*args, **kwargs):", *lines])), names)
    replay = names.pop("replay")
    replay.plan = plan
    return replay


@lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    """Plans that differ only in their constants share their code."""
    return compile(source, "<planned launch>", "exec")


def _described(layout: dict[str, Any], address: int) -> SimpleNamespace:
    """All that Triton's launcher reads of a `TensorDescriptor`. A real one would need a tensor, and check it again."""
    return SimpleNamespace(base=SimpleNamespace(data_ptr=address.__int__), **layout)


def _name_of(buffer: Buffer) -> str:
    if isinstance(buffer.source, int):
        return f"made{buffer.source}"
    return ("kwargs" if isinstance(buffer.source[0], str) else "args") + "".join(f"[{at!r}]" for at in buffer.source)


def _varies(value: Any) -> bool:
    return isinstance(value, Buffer | Pointer | Descriptor) or (isinstance(value, tuple) and any(map(_varies, value)))
