"""The shapes and layouts beside those that a caller gives to `check`.

Tensors have no named axes, so dimensions of equal size are taken for one axis. The reference is then called on other
shapes, to see which it takes, and whether such a group holds several axes that share their size by chance.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.arguments import Arguments, Reference
from orchestrator.engine.inputs.index_check import IndexCheck
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepared_call import PreparedCall, with_torch_values
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.engine.inputs.size_ties import integers_stay_valid
from orchestrator.notation import TensorSpec, mapped, tensors_in
from orchestrator.operators import edges
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.edges import Shape
from orchestrator.operators.families import family
from orchestrator.operators.function import FunctionOperator
from orchestrator.operators.narrow import as_bytes
from orchestrator.platform.torch_compat import OpOverload

_Dim = tuple[int, int]  # A tensor's place among the call's, and one of its dimensions.
_Axis = frozenset[_Dim]

_MAX_PARTS = 8  # Every subset of a group's parts may cost a call of the reference.
_CHECKS_SHAPES = ("matmul", "pointwise")  # Other aten kernels may read past a tensor that does not match the rest.


@dataclass(frozen=True)
class Neighbour:
    description: str
    specs: tuple[TensorSpec, ...]
    number: tuple[int, int] | None = None  # Python ints of the first value state a size, and get the second.
    gradient_layout: str | None = None

    @property
    def elements(self) -> int:
        return sum(spec.numel for spec in self.specs)


class Neighbourhood:
    def __init__(self, arguments: Arguments, reference: Reference, prepared: PreparedCall, seed: int) -> None:
        """`prepared` is the call with the caller's own shapes."""
        function = arguments.function_of(reference)
        operator = FunctionOperator.of(function, len(arguments.positional), list(arguments.keywords))
        self._arguments, self._operator = arguments, operator
        self._specs = tuple(replace(one, data=None) for one in tensors_in([arguments.positional, arguments.keywords]))
        operands = Operands.allocate(prepared, arguments.device)
        operands.fill(first_round(seed, operator.name, arguments.given))
        slots = operands.slots[: len(self._specs)]  # The gradients of its outputs come after them.
        self._values, self._names = list(map(operands.tensor, slots)), [slot.name for slot in slots]
        self._written = {at for at, slot in enumerate(slots) if slot.writable}
        self._has_values = bool(arguments.given) or prepared.has_values
        self._op = arguments.operator_name(reference) or prepared.call.operator.name
        self._checks_shapes = not self._op.startswith("aten.") or family(self._op) in _CHECKS_SHAPES
        self._outputs: dict[Neighbour, list[Shape] | None] = {}
        self.own = Neighbour("the given shapes", self._specs)
        self._own_oddities = set[str]()

    def find(self) -> list[list[Neighbour]]:
        """Lists of alternatives. Where a kernel declines one, the next takes its place."""
        outputs = self._output_shapes(self.own)
        is_fixed = edges.has_fixed_layout(self._op)
        if outputs is None or (is_fixed and ("backward" in self._op or "_cudnn_rnn" in self._op)):
            return []  # Their saved buffers belong to one exact configuration.
        found = [sizes for axis in self._axes() for sizes in self._beside(axis)]
        for at, kind, spec in () if is_fixed else edges.other_layouts(self._specs, self._written):
            found.append([self._with_specs({at: spec}, f"{kind} to strides {spec.strides}")])
        for changed in edges.broadcasts(self._specs, self._written) if self._checks_shapes else ():
            spec = changed[min(changed)]
            neighbour = self._with_specs(changed, f"broadcast to {list(spec.shape)} and strides {spec.strides}")
            if self._output_shapes(neighbour) == outputs and self._keeps_integers_valid(neighbour):
                found.append([neighbour])
        for name in edges.gradient_layouts(outputs) if self._arguments.backward else ():
            found.append([Neighbour(f"the incoming {name}", self._specs, gradient_layout=name)])
        return found

    def arguments_of(self, neighbour: Neighbour) -> Arguments:
        positional, keywords = self._substituted(neighbour, neighbour.specs)
        given = tuple(map(_fitted, self._values, neighbour.specs)) if self._has_values else ()
        layout = neighbour.gradient_layout
        return replace(self._arguments, positional=positional, keywords=keywords, given=given, gradient_layout=layout)

    def _axes(self) -> Iterator[_Axis]:
        groups: dict[int, set[_Dim]] = {}
        for at, spec in enumerate(self._specs):
            for dim, size in enumerate(spec.shape):
                if size > 1 or (size == 1 and dim == 0 and len(spec.shape) > 1):  # Other ones are mostly broadcast.
                    groups.setdefault(size, set()).add((at, dim))
        for size, group in groups.items():
            yield frozenset(group)
            if self._checks_shapes and size > 1 and len(group) > 1:
                yield from self._axes_within(frozenset(group), size)

    def _axes_within(self, group: _Axis, size: int) -> list[_Axis]:
        """A reference may take sizes that its author means to be equal, so a group is split only on evidence.

        That is a tensor that has the size twice, or a reference that refuses to have all of the group changed.
        """
        outputs = self._output_shapes(self.own) or []
        is_stuck = not self._is_free(group, size)
        twice = {(at, dim) for at, dim in group if self._specs[at].shape.count(size) > 1}
        telling = [at for at, shape in enumerate(outputs) if is_stuck or shape.count(size) > 1]

        def is_evident(axis: _Axis) -> bool:
            changed = self._output_shapes(self._resized(axis, size + 1)) or outputs
            return bool(axis & twice) or any(changed[at : at + 1] != [outputs[at]] for at in telling)

        # Queries, keys and values stay alike, unless that leaves nothing to split, as with two square matrices.
        alike: dict[tuple[int, int], set[_Dim]] = {}
        for at, dim in sorted(group):
            alike.setdefault((len(self._specs[at].shape), dim), set()).add((at, dim))
        attempts = [list(map(frozenset, alike.values()))]
        if len({at for at, _ in twice}) > 1:
            attempts.append([frozenset([dim]) for dim in sorted(group)])
        for parts in attempts if twice or telling else ():
            axes = self._least_unions(parts, size)
            if axes and all(map(is_evident, axes)) and (is_stuck or frozenset().union(*axes) == group):
                return axes
        return []

    def _least_unions(self, parts: list[_Axis], size: int) -> list[_Axis]:
        """The least unions of parts that can change without the rest."""
        found: list[_Axis] = []
        for count in range(1, len(parts)) if len(parts) <= _MAX_PARTS else ():
            for chosen in combinations(parts, count):
                axis = frozenset().union(*chosen)
                if not any(axis & other for other in found) and self._is_free(axis, size):
                    found.append(axis)
        return found

    def _beside(self, axis: _Axis) -> Iterator[list[Neighbour]]:
        size = self._size_of(axis)
        least, below, above = edges.sizes_beside(size)
        # Any size broadcasts with 1, so the reference has to take the same step from the given size too.
        least = [step for step in least if self._taken(axis, size + step) or self._taken(axis, max(size - step, 2))]
        for sizes in (least, [one for one in below if one > 1], above):
            taken = filter(None, (self._taken(axis, one) for one in sizes))
            if valid := list(filter(self._keeps_integers_valid, taken)):
                yield valid

    def _taken(self, axis: _Axis, size: int) -> Neighbour | None:
        """The call at this size, if the reference takes it. Python ints change with it only if they have to."""
        plain, old = self._resized(axis, size), self._size_of(axis)
        is_stated = old > 1 and old in [one for _, one in self._call(self.own, self._specs).leaves(int)]
        options = [plain, replace(plain, number=(old, size))] if is_stated else [plain]
        return next((one for one in options if size != old and self._output_shapes(one) is not None), None)

    def _is_free(self, axis: _Axis, size: int) -> bool:
        """It has to both grow and shrink, since a tensor that is too long often goes unnoticed."""
        return all(self._taken(axis, size + by) for by in (1, -1))

    def _size_of(self, axis: _Axis) -> int:
        at, dim = min(axis)
        return self._specs[at].shape[dim]

    def _resized(self, axis: _Axis, size: int) -> Neighbour:
        specs = tuple(
            edges.resized(spec, tuple(size if (at, dim) in axis else old for dim, old in enumerate(spec.shape)))
            for at, spec in enumerate(self._specs)
        )
        shapes = (f"{name} {list(spec.shape)}" for name, spec in zip(self._names, specs, strict=True))
        return Neighbour(", ".join(shapes), specs)

    def _with_specs(self, changed: dict[int, TensorSpec], how: str) -> Neighbour:
        names = " and ".join(f"{self._names[at]} {list(self._specs[at].shape)}" for at in changed)
        return Neighbour(f"{names} {how}", tuple(changed.get(at, spec) for at, spec in enumerate(self._specs)))

    def _keeps_integers_valid(self, neighbour: Neighbour) -> bool:
        fitted = list(map(_fitted, self._values, neighbour.specs))
        if self._op.startswith("aten."):  # It checks its own Python ints.
            return integers_stay_valid(self._values, fitted)
        return integers_stay_valid(self._substituted(self.own, self._values), self._substituted(neighbour, fitted))

    def _substituted(self, neighbour: Neighbour, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(tensors)
        values = mapped((self._arguments.positional, self._arguments.keywords), TensorSpec, lambda _: next(remaining))
        if number := neighbour.number:
            return mapped(values, int, lambda one: number[1] if one == number[0] else one)
        return values

    def _call(self, neighbour: Neighbour, tensors: Iterable[Any]) -> Call:
        return with_torch_values(Call(self._operator, *self._substituted(neighbour, tensors)), self._arguments.device)

    def _output_shapes(self, neighbour: Neighbour) -> list[Shape] | None:
        """None if the reference raises, or shows an oddity that it does not show on the given shapes."""
        if neighbour not in self._outputs:
            self._outputs[neighbour] = None
            try:
                call = self._call(neighbour, map(_laid_out, self._values, neighbour.specs))
                with _Probe() as probe:
                    outputs = [one for one in flatten(call.run(call.op)) if isinstance(one, Tensor)]
            except Exception:
                return None
            oddities = probe.oddities(outputs)
            if neighbour is self.own:
                self._own_oddities = oddities
            if oddities <= self._own_oddities:
                self._outputs[neighbour] = [tuple(one.shape) for one in outputs]
        return self._outputs[neighbour]


class _Probe(IndexCheck):
    """Watches a call of the reference for signs that it runs on a shape that it was not written for."""

    _has_uneven_halves = False

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.cat.default and len(args[0]) == 2:
            self._has_uneven_halves |= args[0][0].shape[-1] - args[0][1].shape[-1] in (1, -1)
        return super().handle(op, args, kwargs)

    def oddities(self, outputs: Sequence[Tensor]) -> set[str]:
        found = {
            "empty": any(not one.numel() for one in outputs),
            "nan": any(one.itemsize > 1 and one.isnan().any() for one in outputs),  # The variance of one element.
            "uneven halves": self._has_uneven_halves,  # A rotary embedding of an odd width.
        }
        return set(filter(found.get, found))


def _fitted(values: Tensor, spec: TensorSpec) -> Tensor:
    """Cuts each dimension, or repeats its last slice, which keeps the values' range and their order."""
    fitted = as_bytes(values)
    for dim, size in enumerate(spec.shape):
        if (missing := size - fitted.shape[dim]) > 0:
            fitted = torch.cat([fitted, *[fitted.narrow(dim, -1, 1)] * missing], dim)
        fitted = fitted.narrow(dim, 0, size)
    return fitted.view(values.dtype)


def _laid_out(values: Tensor, spec: TensorSpec) -> Tensor:
    """A copy, since the reference may write it."""
    tensor = values.new_empty_strided(spec.shape, spec.strides)
    stored = tuple(slice(None if step else 1) for step in spec.strides)
    as_bytes(tensor)[stored].copy_(as_bytes(_fitted(values, spec))[stored])
    return tensor
