"""Turns a plan into straight-line Python. A loop over its parts would take longer than the launch itself.

For `add`, with each `c` a constant of the plan:

    def replay(*args, **kwargs):
        if must_step_aside():
            return slow_path(*args, **kwargs)
        made0 = empty(c0, c1, c2)
        stream = current_stream(c3)
        c4(stream, made0.data_ptr(), args[0].data_ptr(), args[1].data_ptr())
        return made0
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import Tensor

from orchestrator.backends.triton.launch.plan import Buffer, Descriptor, Launch, LaunchPlan, Pointer


@dataclass(frozen=True)
class Runtime:
    """What a replay calls, besides its launchers."""

    empty: Callable[..., Tensor]  # It takes a shape, strides and a dtype.
    current_stream: Callable[[int], int]
    must_step_aside: Callable[[], object]
    slow_path: Callable[..., Any]


def replay_of(
    plan: LaunchPlan, launcher_of: Callable[[Launch], Callable[..., None]], device_index: int, runtime: Runtime
) -> Callable[..., Any]:
    """A function of the wrapper's arguments. It keeps the plan, as `plan`."""
    names = dict(vars(runtime))

    def spell(value: Any) -> str:
        if isinstance(value, Buffer):
            return _name_of(value)
        if isinstance(value, Pointer):
            address = f"{_name_of(value.buffer)}.data_ptr()"
            return f"{address} + {spell(value.offset)}" if value.offset else address
        names[name := f"c{len(names)}"] = value
        return name

    def listed(*values: Any) -> str:
        return "".join(f"{spell(value)}, " for value in values)

    lines = ["if must_step_aside():", "    return slow_path(*args, **kwargs)"]
    lines += [f"made{at} = empty({listed(a.shape, a.strides, a.dtype)})" for at, a in enumerate(plan.allocations)]
    lines.append(f"stream = current_stream({spell(device_index)})")
    lines += [f"{spell(launcher_of(one))}(stream, {listed(*_pointers_in(one.arguments))})" for one in plan.launches]
    lines.append(
        f"return ({listed(*plan.result)})" if isinstance(plan.result, tuple) else f"return {spell(plan.result)}"
    )
    exec(_compiled("\n    ".join(["def replay(*args, **kwargs):", *lines])), names)
    replay = names.pop("replay")
    replay.plan = plan
    return replay


@lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    """Plans that differ only in their constants share their code."""
    return compile(source, "<planned launch>", "exec")


def _name_of(buffer: Buffer) -> str:
    if isinstance(buffer.source, int):
        return f"made{buffer.source}"
    return ("kwargs" if isinstance(buffer.source[0], str) else "args") + "".join(f"[{at!r}]" for at in buffer.source)


def _pointers_in(value: Any) -> Iterator[Pointer]:
    if isinstance(value, Pointer | Descriptor):
        yield value if isinstance(value, Pointer) else value.base
    elif isinstance(value, tuple):
        for item in value:
            yield from _pointers_in(item)
