"""`@orchestrator.problem`: a fused operator, defined by a plain function."""

import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from orchestrator import notation
from orchestrator.errors import UserError, describe, suggestion
from orchestrator.notation import DTYPES, TensorSpec
from orchestrator.operators import specs
from orchestrator.operators.function import positional_names
from orchestrator.operators.operator import Kernel
from orchestrator.operators.problems import digests, modules
from orchestrator.operators.problems.integers import IntegerTypes
from orchestrator.operators.problems.naming import RANKS
from orchestrator.operators.problems.problem import Axes, BrokenProblem, Instance, Point, Problem
from orchestrator.operators.problems.slicing import UserCode
from orchestrator.tolerance import Tolerance

Function = TypeVar("Function", bound=Kernel)
Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Cost = int | Callable[..., float]

_MAX_POINTS, _MAX_RANKS = 100_000, 1024
_declared: list[tuple["Decorated", Path, int]] = []  # Since the last file began to load, each with its file and line.


def problem(
    *,
    grid: Grid | None = None,
    args: str | None = None,
    inputs: Callable[..., Any] | None = None,
    backward: bool | Sequence[str] = False,
    overwrites: Sequence[str] = (),
    tolerance: str | Mapping[str, float] | None = None,
    bytes: Cost | None = None,
    flops: Cost | None = None,
    name: str | None = None,
    integers: IntegerTypes | Callable[..., IntegerTypes] | None = None,
    ranks: int | Sequence[int] | None = None,
    replicated: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Makes a function the reference of a case at each point of `grid`. The function itself is not changed.

    `grid` maps each axis to its values, and gives every combination. A list of such mappings gives those of each.
    `args` are the function's arguments in the notation, with axes for names: `"T([rows, 2 * half], dtype), 1e-6"`.
    `inputs` makes real arguments: a tuple of them all, or, beside `args`, a dict of those that cannot be drawn.
    `backward` adds a case that takes gradients, of every float input or of those named.
    `overwrites` names the arguments that a kernel may leave anything in.
    `tolerance` is as `measure.tolerance`, or a dict of `rtol` and `atol`.
    `bytes` and `flops` are the forward pass's, as numbers or functions.
    `integers` maps arguments to `Offsets`, `Counts` or `Indices`, or is a function that gives such a dict.
    `ranks` is the size of the process group that the function uses. It is an axis, and may stand in `grid` instead.
    `replicated` names the arguments that are the same on all ranks. Each rank has its own values in the others.

    The functions among these are given the axes that they name as parameters.
    """

    def declare(function: Function) -> Function:
        called = name or getattr(function, "__name__", "")
        declared = Decorated(called, function, grid, args, inputs, backward, overwrites, tolerance, bytes, flops)
        declared.integers, declared.ranks, declared.replicated = integers, ranks, replicated
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "<module>":
                _declared.append((declared, Path(frame.f_code.co_filename), line))
                break
        return function

    return declare


def load(path: Path) -> list[Problem]:
    _declared.clear()
    modules.run_file(path)
    code = UserCode(path)
    for declared, file, line in _declared:  # Now, before any reference has run and filled a cache that they share.
        try:
            declaration = code.file(file).at_line(line) if file.is_file() else code.main.statements
            parts: list[Any] = [declared.reference, declared.inputs]
            if declared.integers:
                parts.append(declared.integers if callable(declared.integers) else repr(declared.integers))
            if declared.replicated:
                parts.append(repr(sorted(_listed(declared.replicated))))
            declared.digest = digests.digest(*digests.essence_of(parts, code, declaration))
        except Exception as error:
            declared.digest = BrokenProblem(f"its code cannot be hashed for its case ids: {describe(error)}")
    return [declared for declared, _, _ in _declared]


@dataclass
class Decorated(Problem):
    """Its settings are checked as they are used, so that a mistake in one problem spares the others of its file."""

    name: str
    reference: Kernel
    grid: Grid | None
    args: str | None
    inputs: Callable[..., Any] | None
    backward: bool | Sequence[str]
    overwrites: Sequence[str]
    tolerance: str | Mapping[str, float] | None
    bytes: Cost | None
    flops: Cost | None
    digest: str | BrokenProblem = ""
    integers: IntegerTypes | Callable[..., IntegerTypes] | None = None
    ranks: int | Sequence[int] | None = None
    replicated: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.has_backward = bool(self.backward)

    def function(self) -> Kernel:
        return self.reference

    def points(self) -> list[Point]:
        if not re.fullmatch(r"\w+", self.name, re.ASCII):
            raise BrokenProblem(f"'{self.name}' cannot name a problem. Give name=, in letters, digits and underscores")
        if not (self.args or self.inputs):
            raise BrokenProblem('it has no arguments. Give args, such as "T([rows, columns], dtype)", or inputs')
        _require_tolerance(self.tolerance)
        grids = self.grid if isinstance(self.grid, list | tuple) else [self.grid or {}]
        found = list(itertools.islice((axes for grid in grids for axes in _product(grid, self.ranks)), _MAX_POINTS + 1))
        if not 0 < len(found) <= _MAX_POINTS:
            raise BrokenProblem(f"its grid must have from 1 to {_MAX_POINTS:,} points")
        has_ranks = self.replicated or any(RANKS in axes for axes in found)
        if has_ranks and not all(type(axes.get(RANKS)) is int and 0 < axes[RANKS] <= _MAX_RANKS for axes in found):
            raise BrokenProblem(f"each of its points needs a whole number of ranks, from 1 to {_MAX_RANKS:,}")
        if isinstance(self.digest, BrokenProblem):
            raise self.digest
        return [Point(axes, self.digest) for axes in found]

    def free_axes(self, point: Point) -> Axes:
        """Integers that `inputs` makes without knowing an axis, such as offsets, may hold only at its present size."""
        tensors = list(notation.tensors_in(specs.described(self.arguments(point))))
        if not (self.inputs and any(spec.dtype[0] in "iu" and spec.itemsize > 1 for spec in tensors)):
            return point.axes
        known, outer = _named_by(self.inputs, point.axes), {size for spec in tensors for size in spec.shape[:-1]}
        return {axis: value for axis, value in point.axes.items() if axis in known or value not in outer}

    def arguments(self, point: Point) -> list[Any]:
        if self.args:
            given = _evaluated(self.args, point.axes)
        else:
            made = self._made_inputs(point.axes, torch.device("meta"))
            given = [made[name] for name in self._parameters(len(made))]
        given += self._defaults(given)
        listed = {"overwrites": _listed(self.overwrites), "replicated": _listed(self.replicated)}
        for setting, names in (listed | {"backward": self._differentiated or ()}).items():
            known = self._parameters(len(given))
            if unknown := [name for name in names if name not in known]:
                raise BrokenProblem(f"{setting} names '{unknown[0]}', not an argument.{suggestion(unknown[0], known)}")
        return given

    def instance(self, point: Point, device: torch.device) -> Instance:
        return Instance(
            self.reference,
            self._parameters(64),
            point.axes,
            own_inputs=(lambda: self._made_inputs(point.axes, device)) if self.inputs else None,
            integers=_called(self.integers, point.axes) if callable(self.integers) else self.integers or {},
            overwrites=_listed(self.overwrites),
            ranks=point.axes.get(RANKS, 0),
            replicated=_listed(self.replicated),
            differentiated=self._differentiated,
            tolerance=self.tolerance,
            bytes=_cost(self.bytes, point),
            flops=_cost(self.flops, point),
        )

    @property
    def _differentiated(self) -> Sequence[str] | None:
        return None if isinstance(self.backward, bool) else _listed(self.backward)

    def _parameters(self, count: int) -> list[str]:
        return positional_names(self.reference, count)

    def _made_inputs(self, axes: Axes, device: torch.device) -> dict[str, Any]:
        assert self.inputs
        own = {"rank": dist.get_rank() if dist.is_initialized() else 0} if RANKS in axes else {}
        made = _called(self.inputs, {"device": device, **own, **axes})
        if isinstance(made, Mapping):
            return dict(made)
        values = list(made) if isinstance(made, list | tuple) else [made]
        return dict(zip(self._parameters(len(values)), values, strict=True))

    def _defaults(self, given: list[Any]) -> list[Any]:
        """A kernel gets the function's defaults too, so that it cannot drift from them with defaults of its own."""
        try:
            signature = inspect.signature(self.reference)
        except ValueError:  # Built-in functions have none.
            return []
        try:
            bound = signature.bind(*given)
        except TypeError as error:
            raise BrokenProblem(f"its arguments do not fit {self.name}{signature}: {error}") from None
        bound.apply_defaults()
        return list(itertools.takewhile(_can_be_written, bound.args[len(given) :]))


def _product(grid: Any, ranks: Any) -> Iterator[Axes]:
    if not isinstance(grid, Mapping):
        raise BrokenProblem('its grid must map axes to values, as in {"rows": [1, 4096]}, or be a list of such')
    if ranks is not None:
        if RANKS in grid:
            raise BrokenProblem("it gives ranks twice, as a setting and in its grid")
        grid = {RANKS: ranks, **grid}
    if bad := [axis for axis in grid if not (isinstance(axis, str) and axis.isidentifier()) or axis[0] == "_"]:
        raise BrokenProblem(f"{bad[0]!r} cannot name an axis. Use a Python name with no leading underscore")
    choices = [values if isinstance(values, list | tuple | range) else [values] for values in grid.values()]
    for values in itertools.product(*choices):
        yield dict(zip(grid, map(_axis_value, values), strict=True))


def _axis_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_axis_value, value))
    if isinstance(value, str) and (value in DTYPES or re.search(r"\d|\.", value)):  # "long" and "half" are words too.
        short = value if value in DTYPES else notation.short_dtype(value)
        return getattr(torch, DTYPES[short][0]) if short else value
    if not _can_be_written(value):
        raise BrokenProblem(f"its grid holds a {type(value).__name__}. Use numbers, strings, dtypes or tuples of them")
    return value


def _evaluated(args: str, axes: Axes) -> list[Any]:
    """The notation is a part of Python, so Python reads it here, which gives axes their arithmetic."""
    names = {short: getattr(torch, long) for short, (long, _) in DTYPES.items()}
    names |= {"T": _tensor, "torch": torch, "inf": torch.inf, "nan": torch.nan}
    try:
        return list(eval(f"[{args}]", {**names, **axes}))
    except Exception as error:
        raise BrokenProblem(f"its args cannot be read: {describe(error)}") from None


def _tensor(shape: Sequence[int], dtype: Any, stride: Sequence[int] | None = None, offset: int = 0) -> TensorSpec:
    name = specs.described(_axis_value(dtype)).name
    return TensorSpec(tuple(shape), name, None if stride is None else tuple(stride), offset)


def _called(function: Callable[..., Any], offered: Axes) -> Any:
    return function(**_named_by(function, offered))


def _named_by(function: Callable[..., Any], offered: Axes) -> Axes:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _cost(stated: Cost | None, point: Point) -> int | None:
    return None if stated is None else int(_called(stated, point.axes) if callable(stated) else stated)


def _listed(names: Sequence[str]) -> Sequence[str]:
    return names.replace(",", " ").split() if isinstance(names, str) else names


def _can_be_written(value: Any) -> bool:
    try:
        return not isinstance(specs.described(value), TensorSpec)
    except ValueError:
        return False


def _require_tolerance(stated: Any) -> None:
    if isinstance(stated, Mapping):
        sound = all(isinstance(value, int | float) and 0 <= value < torch.inf for value in stated.values())
        if not (sound and stated.keys() <= {"rtol", "atol"}):
            raise BrokenProblem("a dict for its tolerance holds rtol and atol, neither of them negative")
    elif stated is not None:
        try:
            Tolerance.parse(stated)
        except UserError as error:
            raise BrokenProblem(str(error).replace("measure.", "its ", 1)) from None
