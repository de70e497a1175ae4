"""Other values of a reference's Python scalars and flags, for `suite=edge` and `check(edge=True)`.

A scalar changes only if that changes the reference's operator calls. One that it ignores, such as `max_seqlen` or
`is_sorted`, is a promise to the kernel.
"""

import math
import operator
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from orchestrator.operators.call import flatten
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload

Test = tuple[str, Any]  # A comparison, such as "eq", and the constant in it.

WINDOW = re.compile("window")  # It looks like `max_seqlen` or a tile's size, and yet any length may pass it.
TILE_NAME = re.compile("block|group|chunk|tile|page")
TOP_K = re.compile("^(top_?)?k$")
ID_COUNT = re.compile("^(num|n)_.*(experts|classes|bins|segments)$|^vocab")
_CAP = re.compile("cap(ping)?$")
_OFF_AT_ZERO = re.compile("decay|smoothing|momentum")
_OPTIONAL_FLOATS = re.compile("scale|cap$|limit|clamp|temperature|_p$")
_NO_QUANTITY = re.compile(r"^(dim|axis|args\[\d+\])$|seed|bits")
_SMALL = 0.02  # An epsilon, a rate or a decay below this hides the term that it scales.
_TILE = 16  # A power of two from here up may be a tile's size, and stays a power of two.


class CallLog(OperatorObserver):
    """Each operator call, with its Python arguments and the number of elements that it made."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[OpOverload, list[Any], int]] = []

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        plain = [one for one in flatten([args, *kwargs.values()]) if not isinstance(one, Tensor)]
        made = [one for one in flatten(result) if isinstance(one, Tensor) and not op.is_view]
        self.calls.append((op, plain, sum(map(Tensor.numel, made))))
        return result


def watched(value: Any, tests: set[Test]) -> Any:
    """An equal number or string, which adds to `tests` what the reference compares it with."""

    def noting(name: str) -> Callable[..., Any]:
        def compare(_: Any, other: Any = 0) -> Any:
            in_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")  # It only validates.
            if type(other) in (int, float, str) and not in_torch:
                tests.add((name, other))
            return getattr(operator, name)(value, other)

        return compare

    methods = {f"__{name}__": noting(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    methods |= {} if isinstance(value, str) else {"__bool__": noting("ne")}
    return type("Watched", (type(value),), methods | {"__hash__": lambda _: hash(value)})(value)


def other_values(name: str, value: Any, tests: Collection[Test] = (), may_be_limit: bool = False) -> list[Any]:
    """An int that `may_be_limit` of an integer tensor only grows."""
    switches = sorted({one for _, one in tests if one in (-1, 0, 1)})  # As in `if softcap > 0`.
    found: list[Any] = []
    if type(value) is bool:
        found = [not value]
    elif type(value) is str:
        found = sorted(one for _, one in tests if isinstance(one, str))
        found += ["none", "mean", "sum"] if name == "reduction" else []
    elif value is None:
        found = [0.3] if _OPTIONAL_FLOATS.search(name) else [5] if name.endswith(("window", "top_k")) else []
    elif type(value) is float and 0 <= value < math.inf:
        found = [0.1 if value < _SMALL else value // 2 if value > 2 and value.is_integer() else round(0.75 * value, 6)]
        found += [2.0] if _CAP.search(name) and value > 2 else []  # Under a high cap, exp(-cap) is as good as 0.
        found += map(float, [*switches, *([0] if _OFF_AT_ZERO.search(name) else [])])
    elif type(value) is int and not _NO_QUANTITY.search(name):
        choices = {int(one) for kind, one in tests if kind in ("eq", "ne") and not isinstance(one, str)}
        is_choice = any(one > 0 for one in choices) or (bool(choices) and value in (0, 1))
        found = sorted(choices | {0, 1}) if is_choice else [*_other_ints(name, value, may_be_limit), *switches]
        found = [int(one) for one in found] if value >= 0 or tests or WINDOW.search(name) else []
    elif type(value) in (tuple, list) and (WINDOW.search(name) or all(type(one) is float for one in value)):
        changes = [(at, other) for at, one in enumerate(value) for other in other_values(name, one)]
        found = [type(value)([*value[:at], other, *value[at + 1 :]]) for at, other in changes]
    return [one for at, one in enumerate(found) if one != value and one not in found[:at]]


def _other_ints(name: str, value: int, may_be_limit: bool) -> list[int]:
    if value <= 0:
        return [5]
    if WINDOW.search(name):
        return [one for one in (value // 4, value - 1, 1) if one]
    if value >= _TILE and value.bit_count() == 1:
        return [value * 2] if may_be_limit else [value // 2, value * 2]
    return [value + 1] if may_be_limit or value == 1 else [value + 1, value - 1, 1]
