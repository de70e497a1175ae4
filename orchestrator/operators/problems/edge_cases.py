"""The cases that `suite=edge` derives from a problem: other sizes, layouts and scalars of a small point of its grid.

Like all planning this runs on the meta device. A case whose reference needs values is kept, and tried by its worker.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from orchestrator.notation import Symbol, TensorSpec, mapped, tensors_in
from orchestrator.operators import edges, scalars, specs
from orchestrator.operators.call import flatten
from orchestrator.operators.edges import Shape
from orchestrator.operators.problems.problem import Point, Problem
from orchestrator.platform.torch_compat import version_of

_Axis = tuple[str, int | None]  # Its name, and its place in the value if that is a tuple.

_SEEDS = 2  # Points taken from each problem, which differ in more than their sizes.
# Axes are halved down to the first number, while a tensor has more elements than the second. A sequence thus keeps
# several blocks unless its rows are very long.
_SHRINKING = ((128, 2**16), (4, 2**20))


@dataclass(frozen=True)
class EdgeCase:
    change: str  # Its last word is its kind.
    point: Point
    arguments: list[Any]
    backward_only: bool = False


@dataclass(frozen=True)
class _Trial:
    """What the meta device shows of a point."""

    point: Point
    arguments: list[Any]
    names: list[str]  # Of each tensor.
    written: set[int]  # The places of tensors.
    outputs: list[Shape] | None  # None if the reference needs values.
    calls: list[Any]
    settings: dict[str, int]  # The place of each flag and float. Empty if the problem's own inputs may use them.

    @property
    def tensors(self) -> list[TensorSpec]:
        return list(tensors_in(self.arguments))

    def with_tensors(self, changed: dict[int, TensorSpec]) -> list[Any]:
        remaining = (changed.get(at, spec) for at, spec in enumerate(self.tensors))
        return mapped(self.arguments, TensorSpec, lambda _: next(remaining))


def edge_cases(problem: Problem, points: Sequence[Point]) -> Iterator[EdgeCase]:
    for seed in _seeds(problem, points):
        if trial := _tried(problem, _shrunk(problem, seed)):
            yield EdgeCase("small", trial.point, trial.arguments)
            yield from _other_sizes(problem, trial.point)
            yield from _other_layouts(problem, trial)
            yield from _other_scalars(problem, trial)
        else:  # The reference fails on its own point, and the worker says why.
            yield EdgeCase("small", seed, _arguments(problem, seed))


def _seeds(problem: Problem, points: Sequence[Point]) -> list[Point]:
    """The smallest point of each form, such as a dtype. One with an axis at 1 has less to vary, and comes last."""

    def rank(point: Point) -> tuple[int, int]:
        tensors = list(tensors_in(_arguments(problem, point)))
        return sum(size <= 1 for spec in tensors for size in spec.shape), sum(spec.numel for spec in tensors)

    by_form: dict[str, Point] = {}
    for point in sorted(points, key=rank):
        by_form.setdefault(repr(mapped(dict(point.axes), int, lambda one: one if type(one) is bool else 0)), point)
    return list(by_form.values())[:_SEEDS]


def _other_sizes(problem: Problem, point: Point) -> Iterator[EdgeCase]:
    for axis, size in _sizes(problem, point).items():
        if not _dims_of(problem, point, axis, size):
            continue
        for kind, sizes in zip(("least", "below", "above"), edges.sizes_beside(size), strict=True):
            trials = (_tried(problem, _moved(problem, point, axis, other)) for other in sizes)
            if trial := next(filter(None, trials), None):
                yield EdgeCase(f"{axis[0]} {kind}", trial.point, trial.arguments)


def _other_layouts(problem: Problem, trial: _Trial) -> Iterator[EdgeCase]:
    for at, kind, spec in edges.other_layouts(trial.tensors, trial.written):
        if _tried(problem, trial.point, arguments := trial.with_tensors({at: spec})):
            yield EdgeCase(f"{trial.names[at]} {kind}", trial.point, arguments)
    for changed in edges.broadcasts(trial.tensors, trial.written) if trial.outputs else ():
        other = _tried(problem, trial.point, trial.with_tensors(changed))
        if other and other.outputs == trial.outputs:
            yield EdgeCase(f"{trial.names[min(changed)]} broadcast", trial.point, other.arguments)
    for name in edges.gradient_layouts(trial.outputs or [spec.shape for spec in trial.tensors]):
        yield EdgeCase(name, trial.point, trial.arguments, backward_only=True)


def _other_scalars(problem: Problem, trial: _Trial) -> Iterator[EdgeCase]:
    for name, at in trial.settings.items():
        for value in scalars.other_values(name, trial.arguments[at]):
            other = _tried(problem, trial.point, [*trial.arguments[:at], value, *trial.arguments[at + 1 :]])
            if other and other.calls != trial.calls:
                yield EdgeCase(f"{name} scalar", trial.point, other.arguments)


def _shrunk(problem: Problem, point: Point) -> Point:
    """The last dimensions keep their sizes, since kernels are often written for one width.

    A problem that needs values stays as it is, since nothing shows that it can be smaller.
    """
    dims = {axis: _dims_of(problem, point, axis, size) for axis, size in _sizes(problem, point).items()}
    outer = sorted((axis for axis in dims if dims[axis] and -1 not in dims[axis]), key=lambda axis: min(dims[axis]))
    for least, elements in _SHRINKING:
        for axis in outer:
            largest = max(spec.numel for spec in tensors_in(_arguments(problem, point)))
            size, smaller = _sizes(problem, point).get(axis, 0), list[Point]()
            while largest > elements and size // 2 >= least:
                size, largest = size // 2, largest // 2
                smaller.append(_moved(problem, point, axis, size))
            trials = filter(None, (_tried(problem, one) for one in reversed(smaller)))
            point = next((trial.point for trial in trials if trial.outputs is not None), point)
    return point


def _sizes(problem: Problem, point: Point) -> dict[_Axis, int]:
    found: dict[_Axis, Any] = {}
    for name, value in problem.free_axes(point).items():
        found |= {(name, at): one for at, one in enumerate(value)} if type(value) is tuple else {(name, None): value}
    return {axis: size for axis, size in found.items() if type(size) is int and size > 0}


def _moved(problem: Problem, point: Point, axis: _Axis, size: int) -> Point:
    name, at = axis
    old = () if at is None else problem.free_axes(point)[name]
    return replace(point, axes={**point.axes, name: size if at is None else (*old[:at], size, *old[at + 1 :])})


def _dims_of(problem: Problem, point: Point, axis: _Axis, size: int) -> set[int]:
    """The dimensions that follow an axis, counted from the end, with 0 for that of a vector."""
    try:
        points = point, _moved(problem, point, axis, 2 * size)
        pairs = zip(*(tensors_in(_arguments(problem, one)) for one in points), strict=True)
        shapes = [(old.shape, new.shape) for old, new in pairs]
        return {at if len(old) > 1 else 0 for old, new in shapes for at in range(-len(old), 0) if old[at] != new[at]}
    except Exception:
        return set()


def _arguments(problem: Problem, point: Point) -> list[Any]:
    return specs.described(problem.arguments(point))


def _tried(problem: Problem, point: Point, arguments: list[Any] | None = None) -> _Trial | None:
    """None if the problem's code raises for a reason other than the lack of values, or a tensor is empty."""
    try:
        arguments = arguments or _arguments(problem, point)
        instance = problem.instance(point, torch.device("meta"))
        call = mapped(
            mapped(arguments, TensorSpec, specs.on_meta), Symbol, lambda symbol: specs.torch_value(symbol.name)
        )
    except Exception:
        return None
    named = [*zip(instance.parameters, call, strict=False)]
    tensors = [(name, one) for name, value in named for one in flatten(value) if isinstance(one, Tensor)]
    log = scalars.CallLog()
    try:
        made = instance.own_inputs() if instance.own_inputs else {}
        for name, tensor in tensors:
            if isinstance(made.get(name), Tensor):
                made[name].expand(tensor.shape)  # This raises where `inputs` and `args` part ways, as at an odd size.
        with torch.no_grad(), log:
            outputs = [tuple(one.shape) for one in flatten(instance.reference(*call)) if isinstance(one, Tensor)]
    except Exception as error:
        if not (isinstance(error, NotImplementedError) or "meta" in str(error).lower()):
            return None
        outputs = None
    if any(0 in shape for shape in [*(outputs or ()), *(one.shape for _, one in tensors)]):
        return None
    written = {at for at, (name, one) in enumerate(tensors) if name in instance.overwrites or version_of(one)}
    free = [] if instance.own_inputs else named
    settings = {name: at for at, (name, one) in enumerate(free) if type(one) in (bool, float)}
    return _Trial(point, arguments, [name for name, _ in tensors], written, outputs, log.calls, settings)
