"""Launch settings for each call of a kernel, from a table that `python -m orchestrator tune` made.

`config(op, *args)` gives them. A call that was not tuned gets those of the nearest one that was.
This file needs only the standard library.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

Argument = Sequence[Any]  # Its kind, its sizes, and whatever else tells it from another.

TABLE: dict[str, Any] = {"operators": {}}


def config(op: object, *args: Any) -> dict[str, Any]:
    """`op` is an overload, or a name such as "aten.mm.default", "mm" or a problem's. One not in the table gives {}."""
    return dict(_config(str(op), describe(args)))


@functools.lru_cache(4096)
def _config(op: str, arguments: Sequence[Argument]) -> dict[str, Any]:
    names = op, f"aten.{op}", f"{op}.default", f"aten.{op}.default", f"problem.{op}.forward"
    tuned = next(filter(None, map(TABLE["operators"].get, names)), None)
    return plain(nearest(tuned, arguments)) if tuned else {}


def nearest(tuned: dict[str, Any], arguments: Sequence[Argument]) -> dict[str, Any]:
    """Picks one of an operator's configs. One that has failed on some case serves only those that it passed."""

    def rank(case: dict[str, Any]) -> tuple[bool, float]:
        gap = distance(case["arguments"], arguments)
        return gap > 0 and case["config"] in tuned["failed_elsewhere"], gap

    return tuned["configs"][min(tuned["cases"], key=rank)["config"]]


def distance(first: Sequence[Argument], second: Sequence[Argument]) -> float:
    """Dtypes and layouts count most. Then come the ratios of sizes, and whether those are multiples of 16."""
    total = 0.0
    for (kind, sizes, rest), (other_kind, other_sizes, other_rest) in zip(first, second, strict=False):
        total += 100 * (kind != other_kind) + 0.001 * (rest != other_rest)
        for size, other in itertools.zip_longest(sizes, other_sizes, fillvalue=1):
            total += math.log2((abs(size) + 1) / (abs(other) + 1)) ** 2 + ((size % 16 == 0) != (other % 16 == 0))
    return total


def describe(args: Sequence[Any]) -> tuple[Argument, ...]:
    return tuple(_described(args))


def _described(values: Sequence[Any]) -> Iterator[Argument]:
    for value in values:
        if hasattr(value, "shape"):
            shape, strides = tuple(value.shape), tuple(value.stride()) if hasattr(value, "stride") else ()
            innermost = [dim for dim, step in enumerate(strides) if step == 1][-1:]
            yield f"{getattr(value, 'dtype', '')} {len(shape)}d {innermost}", shape, str(strides)
        elif isinstance(value, list | tuple):
            yield from _described(value)
        elif type(value) is int:
            yield "int", (value,), str(value)
        else:
            yield ("float", (), str(value)) if isinstance(value, float) else (str(value), (), "")


def plain(setting: dict[str, Any]) -> dict[str, Any]:
    """An autotuned kernel's parameters are named KERNEL.NAME. Where there is only one such kernel, NAME is enough."""
    if len({name.rpartition(".")[0] for name in setting}) > 1:
        return setting
    return {name.rpartition(".")[2]: value for name, value in setting.items()}
