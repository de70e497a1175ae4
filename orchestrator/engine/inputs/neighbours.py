"""The shapes, layouts and scalars beside those that a caller gives to `check`.

Tensors have no named axes, so dimensions of equal size are taken for one axis. The reference is then called on other
shapes, to see which it takes, and whether such a group holds several axes that share their size by chance.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.arguments import Arguments, Reference
from orchestrator.engine.inputs.dataflow import name_of
from orchestrator.engine.inputs.floats.domains import MASKED, Domain
from orchestrator.engine.inputs.integers.uses import is_integer, trace
from orchestrator.engine.inputs.observation import random_state
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepared_call import PreparedCall, with_torch_values
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.engine.inputs.size_ties import integers_stay_valid
from orchestrator.notation import TensorSpec, mapped, tensors_in
from orchestrator.operators import edges, scalars
from orchestrator.operators.call import Call, flatten
from orchestrator.operators.edges import Shape
from orchestrator.operators.families import family
from orchestrator.operators.function import FunctionOperator
from orchestrator.operators.narrow import as_bytes
from orchestrator.operators.operator import Kernel
from orchestrator.platform.torch_compat import OpOverload

_Dim = tuple[int, int]  # A tensor's place among the call's, and one of its dimensions.
_Axis = frozenset[_Dim]

_MAX_PARTS = 8  # Every subset of a group's parts may cost a call of the reference.
_CHECKS_SHAPES = ("matmul", "pointwise")  # Other aten kernels may read past a tensor that does not match the rest.
_MAKERS = ("arange", "ones", "full", "new_ones", "new_full")
# An odd multiple of a size is as aligned as that size, and ends in a part of any larger tile. Widths take the last two.
_MULTIPLES = (3, 5, 9, 17, 33, 65)
_DIVERGING = 1e6  # Times the given call's result, as in a recurrence whose keys are no longer normalised.
# An axis stops growing once the reference makes this many operator calls, or they return this many elements.
_MANY_CALLS, _MANY_ELEMENTS = 2000, {"cpu": 2**21, "cuda": 2**27}


@dataclass(frozen=True)
class Neighbour:
    description: str
    specs: tuple[TensorSpec, ...]
    number: tuple[int, int] | None = None  # Python ints of the first value state a size, and get the second.
    gradient_layout: str | None = None
    stretch: int = 0  # Offsets or counts are multiplied by this, as the axis that they cover is.
    scalars: Mapping[str, Any] = field(default_factory=dict, compare=False)  # The description has them too.
    # Whether it is a form of call that a kernel's author may never have meant, such as another rank.
    is_guess: bool = field(default=False, compare=False)
    is_far: bool = field(default=False, compare=False)  # Whether an axis has many times its size.
    easier: "Neighbour | None" = None  # A kernel that fails on this too was not written for the form.

    @property
    def elements(self) -> int:
        return sum(spec.numel for spec in self.specs)


@dataclass(frozen=True)
class _Trial:
    """A call that the reference took."""

    outputs: list[Shape]
    calls: list[tuple[OpOverload, list[Any], int]]
    oddities: set[Any]
    norms: list[float]  # Of each output, with weights that tell its elements apart.

    def is_as_sound_as(self, own: "_Trial") -> bool:
        diverges = max(self.norms, default=0) > _DIVERGING * max([*own.norms, 1])
        return self.oddities <= own.oddities and not diverges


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
        self._domains = [Domain.of(one) if _is_plain_float(one) else None for one in self._values]
        self._integers = [at for at, one in enumerate(self._values) if is_integer(one) and one.itemsize > 1]
        self._written = {at for at, slot in enumerate(slots) if slot.writable}
        self._has_values = bool(arguments.given) or prepared.has_values
        self._op = arguments.operator_name(reference) or prepared.call.operator.name
        self._is_fused = self._op.startswith("function.")
        self._checks_shapes = not self._op.startswith("aten.") or family(self._op) in _CHECKS_SHAPES
        self._trials: dict[Neighbour, _Trial | None] = {}
        self.own = Neighbour("the given shapes", self._specs)

    def find(self, candidate: Kernel) -> list[list[Neighbour]]:
        """Lists of alternatives. Where a kernel declines one, the next takes its place."""
        own, is_fixed = self._tried(self.own), edges.has_fixed_layout(self._op)
        if own is None or (is_fixed and ("backward" in self._op or "_cudnn_rnn" in self._op)):
            return []  # Their saved buffers belong to one exact configuration.
        found = [sizes for group in self._groups() for sizes in self._other_sizes(group, own)]
        for at, kind, spec in () if is_fixed else edges.other_layouts(self._specs, self._written):
            found.append([self._with_specs({at: spec}, f"{kind} to strides {spec.strides}")])
        for changed in edges.broadcasts(self._specs, self._written) if self._checks_shapes else ():
            spec = changed[min(changed)]
            neighbour = self._with_specs(changed, f"broadcast to {list(spec.shape)} and strides {spec.strides}")
            trial = self._tried(neighbour)
            if trial and trial.outputs == own.outputs and self._keeps_integers_valid(neighbour):
                found.append([neighbour])
        for name in edges.gradient_layouts(own.outputs) if self._arguments.backward else ():
            found.append([Neighbour(f"the incoming {name}", self._specs, gradient_layout=name)])
        if self._is_fused:
            found += [[one] for one in (*self._other_rank(own), *self._other_scalars(own, candidate))]
        return found

    def arguments_of(self, neighbour: Neighbour) -> Arguments:
        positional, keywords = self._substituted(neighbour, neighbour.specs)
        given, layout = tuple(self._fitted(neighbour)) if self._has_values else (), neighbour.gradient_layout
        return replace(self._arguments, positional=positional, keywords=keywords, given=given, gradient_layout=layout)

    def _groups(self) -> list[_Axis]:
        groups: dict[int, set[_Dim]] = {}
        for at, spec in enumerate(self._specs):
            for dim, size in enumerate(spec.shape):
                if size > 1 or (size == 1 and dim == 0 and len(spec.shape) > 1):  # Other ones are mostly broadcast.
                    groups.setdefault(size, set()).add((at, dim))
        return list(map(frozenset, groups.values()))

    def _other_sizes(self, group: _Axis, own: _Trial) -> Iterator[list[Neighbour]]:
        yield from self._beside(group)
        can_split = self._checks_shapes and self._size_of(group) > 1 and len(group) > 1
        for axis, may_shrink in self._axes_within(group, own).items() if can_split else ():
            yield from ([replace(one, is_guess=True) for one in sizes] for sizes in self._beside(axis, may_shrink))

    def _axes_within(self, group: _Axis, own: _Trial) -> dict[_Axis, bool]:
        """Each with whether it may shrink. A reference may take sizes that its author means to be equal, so a group is
        split only on evidence.
        """
        size = self._size_of(group)
        twice = {(at, dim) for at, dim in group if self._specs[at].shape.count(size) > 1}
        steps = [self._taken(group, size + by) for by in (1, -1)]
        is_stuck = not all(one and self._keeps_integers_valid(one) for one in steps)

        def shows_in_outputs(axis: _Axis, only_if_twice: bool) -> bool:
            trial = self._tried(self._resized(axis, size + 1)) or own
            pairs = zip(own.outputs, trial.outputs, strict=False)
            return any(old != new and old.count(size) > only_if_twice for old, new in pairs)

        def is_written_for(axis: _Axis) -> bool:
            """Whether the reference makes ranges or masks of both sizes, as for queries and keys."""
            for other in (size - 1, size + 1):
                calls = (self._tried(self._resized(axis, other)) or own).calls
                made = flatten([plain for op, plain, _ in calls if name_of(op) in _MAKERS])
                if other > 1 and size in made and other in made:
                    return True
            return False

        # Queries, keys and values stay alike at first.
        alike: dict[tuple[int, int], set[_Dim]] = {}
        for at, dim in sorted(group):
            alike.setdefault((len(self._specs[at].shape), dim), set()).add((at, dim))
        is_free = partial(self._is_free, size=size)
        found = _least_unions(list(map(frozenset, alike.values())), is_free)
        are_evident = all(axis & twice or shows_in_outputs(axis, True) for axis in found)
        if not (is_stuck or (are_evident and frozenset().union(*found) == group)):
            found = []
        are_square, axes = not found and len({at for at, _ in twice}) > 1, dict.fromkeys(found, True)
        for whole in found or [group]:
            singles = [frozenset([dim]) for dim in sorted(whole)]
            for axis in _least_unions(singles, is_free):
                # A kernel that takes this size from the first tensor shows that by its result's shape, and reads
                # nothing out of bounds as long as the size only grows.
                if are_square or (min(whole) not in axis and shows_in_outputs(axis, False)):
                    axes[axis] = are_square
            axes |= dict.fromkeys(_least_unions(singles, is_written_for), True)
            # Only on purpose does a reference take any multiple of a size and nothing between, as of heads under GQA.
            if self._taken(singles[0], 3 * size) and not self._taken(singles[0], 3 * size + 1):
                axes[singles[0]] = True
        return axes

    def _beside(self, axis: _Axis, may_shrink: bool = True) -> Iterator[list[Neighbour]]:
        size = self._size_of(axis)
        least, below, above = edges.sizes_beside(size)
        # Any size broadcasts with 1, so the reference has to take the same step from the given size too.
        least = [step for step in least if self._taken(axis, size + step) or self._taken(axis, max(size - step, 2))]
        smaller = [least, [one for one in below if one > 1]] if may_shrink else []
        for sizes in (*smaller, above, far := self._far_above(axis, size)):
            taken = filter(None, (self._taken(axis, one) for one in sizes))
            if valid := list(filter(self._keeps_integers_valid, taken)):
                yield [replace(one, is_far=sizes is far) for one in valid]

    def _far_above(self, axis: _Axis, size: int) -> list[int]:
        """Many times the size, where a loop over tiles, splits or a group's heads has more than one turn."""
        if not self._is_fused or any((domain := self._domains[at]) and domain.fixed for at, _ in axis):
            return []
        is_width = any(dim == len(self._specs[at].shape) - 1 > 0 for at, dim in axis)
        reached, last = 1, self._tried(self.own) if self._taken(axis, 2 * size) else None
        for multiple in _MULTIPLES if is_width else _MULTIPLES[:-2]:
            elements = sum(count for _, _, count in last.calls) if last else 0
            if not last or len(last.calls) > _MANY_CALLS or elements > _MANY_ELEMENTS[self._arguments.device.type]:
                break
            taken = self._taken(axis, size * multiple)
            reached, last = (multiple, self._tried(taken)) if taken else (reached, None)
        return [size * multiple for multiple in (reached, reached - 1, 2)] if reached > 1 else []

    def _other_rank(self, own: _Trial) -> list[Neighbour]:
        """[tokens, hidden] as [batch, sequence, hidden], or the reverse, if the reference gives the same numbers."""
        if not self._specs or len(first := self._specs[0].shape) not in (2, 3):
            return []
        old, rows = first[:-1], math.prod(first[:-1])
        batch = next((one for one in (2, 3, 5) if rows % one == 0 and one < rows), 1)
        new = (rows,) if len(old) > 1 else (batch, rows // batch)
        places = [at for at, spec in enumerate(self._specs) if spec.shape[: len(old)] == old]

        def reshaped(chosen: list[int], leading: Shape) -> Neighbour:
            specs = list(self._specs)
            for at in chosen:
                specs[at] = TensorSpec((*leading, *specs[at].shape[len(old) :]), specs[at].dtype)
            return self._with_shapes(tuple(specs))

        for chosen in (places, places[:1]):  # A weight may have as many rows by chance.
            trial = self._tried(neighbour := reshaped(chosen, new))
            shows_rank = trial and trial.outputs != own.outputs and len(trial.outputs) == len(own.outputs)
            if trial and shows_rank and all(map(_are_close, trial.norms, own.norms)):
                # Sequences of one token show whether the kernel takes the last dimension for the width at all.
                return [replace(neighbour, is_guess=True, easier=reshaped(chosen, (rows, 1)) if new[1:] else None)]
        return []

    def _other_scalars(self, own: _Trial, candidate: Kernel) -> Iterator[Neighbour]:
        """One at a time, and then all together. A default of the reference counts if the kernel has that parameter."""
        given = dict(zip(self._operator.parameters, self._arguments.positional, strict=False))
        given |= self._arguments.keywords
        defaults, shared = _defaults(self._operator.reference), _defaults(candidate)
        values = given | {name: one for name, one in defaults.items() if name in shared and name not in given}
        sizes = {size for spec in self._specs for size in spec.shape if size > 1}

        def used(changed: dict[str, Any]) -> Iterator[Neighbour]:
            description = ", ".join(f"{name}={one!r}" for name, one in changed.items())
            trial = self._tried(neighbour := Neighbour(description, self._specs, scalars=changed))
            if trial and trial.calls != own.calls:
                yield replace(neighbour, is_guess=any(values[name] is None for name in changed))

        together: dict[str, Any] = {}
        for name, value in values.items():
            if not (type(value) is int and value in sizes) or scalars.WINDOW.search(name):
                for other in scalars.other_values(name, value, self._tests_of(name, value), bool(self._integers)):
                    for neighbour in used({name: other}):
                        together.setdefault(name, other)
                        yield neighbour
        yield from used(together) if len(together) > 1 else ()

    def _tests_of(self, name: str, value: Any) -> set[scalars.Test]:
        tests = set[scalars.Test]()
        for one in [value] if type(value) in (int, float) else [value, "?"] if type(value) is str else []:
            self._tried(Neighbour(f"{name} {one}", self._specs, scalars={name: scalars.watched(one, tests)}))
        return tests

    def _taken(self, axis: _Axis, size: int) -> Neighbour | None:
        """The call at this size, if the reference takes it. Python ints change with it only if they have to."""
        plain, old = self._resized(axis, size), self._size_of(axis)
        options, names = (
            [plain],
            [name for name, one in self._call(self.own, self._specs).leaves(int) if one == old > 1],
        )
        if self._is_fused and size >= 2 * old and self._is_partitioned(axis):
            options = [replace(plain, stretch=size // old)]
        elif names and (size.bit_count() == 1 or not any(map(scalars.TILE_NAME.search, names))):
            options.append(Neighbour(f"{plain.description}, {names[0]}={size}", plain.specs, (old, size)))
        return next((one for one in options if size != old and self._tried(one)), None)

    def _is_partitioned(self, axis: _Axis) -> bool:
        """Whether offsets or counts cover it, with no other integer that could follow from them."""
        numbers = [name for name, one in self._call(self.own, self._specs).leaves(int) if type(one) is int]
        if len(self._integers) != 1 or not all(map(scalars.WINDOW.search, numbers)):
            return False
        at = self._integers[0]
        values, is_resized = self._values[at], any(at == other for other, _ in axis)
        if is_resized or values.dim() != 1 or len(values) < 2:
            return False
        is_offsets = values[0] == 0 and (values.diff() >= 0).all()
        return int(values[-1] if is_offsets else values.sum()) == self._size_of(axis)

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
        return self._with_shapes(specs)

    def _with_shapes(self, specs: tuple[TensorSpec, ...]) -> Neighbour:
        shapes = (f"{name} {list(spec.shape)}" for name, spec in zip(self._names, specs, strict=True))
        return Neighbour(", ".join(shapes), specs)

    def _with_specs(self, changed: dict[int, TensorSpec], how: str) -> Neighbour:
        names = " and ".join(f"{self._names[at]} {list(self._specs[at].shape)}" for at in changed)
        return Neighbour(f"{names} {how}", tuple(changed.get(at, spec) for at, spec in enumerate(self._specs)))

    def _fitted(self, neighbour: Neighbour) -> list[Tensor]:
        fitted = list(map(_fitted, self._values, self._domains, neighbour.specs))
        if neighbour.stretch:
            fitted[self._integers[0]] = fitted[self._integers[0]] * neighbour.stretch
        return fitted

    def _keeps_integers_valid(self, neighbour: Neighbour) -> bool:
        if neighbour.stretch:
            return True
        fitted = self._fitted(neighbour)
        if self._op.startswith("aten."):  # It checks its own Python ints.
            return integers_stay_valid(self._values, fitted)
        return integers_stay_valid(self._substituted(self.own, self._values), self._substituted(neighbour, fitted))

    def _substituted(self, neighbour: Neighbour, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(tensors)
        values = mapped((self._arguments.positional, self._arguments.keywords), TensorSpec, lambda _: next(remaining))
        if number := neighbour.number:
            return mapped(values, int, lambda one: number[1] if one == number[0] else one)
        changed = dict(neighbour.scalars)
        positional = [changed.pop(name, one) for name, one in zip(self._operator.parameters, values[0], strict=False)]
        return positional, values[1] | changed

    def _call(self, neighbour: Neighbour, tensors: Iterable[Any]) -> Call:
        return with_torch_values(Call(self._operator, *self._substituted(neighbour, tensors)), self._arguments.device)

    def _tried(self, neighbour: Neighbour) -> _Trial | None:
        """None if the reference raises, or shows an oddity that it does not show on the given call."""
        if neighbour not in self._trials:
            try:
                call = self._call(neighbour, map(_laid_out, self._fitted(neighbour), neighbour.specs))
                trial = _trial(call, self._arguments)
            except Exception:
                trial = None
            own = self._trials.get(self.own) or trial
            self._trials[neighbour] = trial if trial and own and trial.is_as_sound_as(own) else None
        return self._trials[neighbour]


def _least_unions(parts: list[_Axis], is_axis: Callable[[_Axis], bool]) -> list[_Axis]:
    found: list[_Axis] = []
    for count in range(1, len(parts)) if len(parts) <= _MAX_PARTS else ():
        for chosen in combinations(parts, count):
            axis = frozenset().union(*chosen)
            if not any(axis & other for other in found) and is_axis(axis):
                found.append(axis)
    return found


class _Probe(scalars.CallLog):
    """Watches a call of the reference for signs that it was not written for these arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.oddities = set[Any]()

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().handle(op, args, kwargs)
        if op is torch.ops.aten.cat.default and len(args[0]) == 2:
            if args[0][0].shape[-1] - args[0][1].shape[-1] in (1, -1) and result.shape[:-1] == args[0][0].shape[:-1]:
                self.oddities.add("a rotary embedding of an odd width")
        elif op is torch.ops.aten.topk.default and result[0].is_floating_point() and (result[0] <= MASKED).any():
            self.oddities.add("a masked score among the best")
        return result


def _trial(call: Call, arguments: Arguments) -> _Trial | None:
    state = random_state(arguments.device)
    with warnings.catch_warnings(action="ignore"), _Probe() as probe:
        found = trace(call, may_be_opaque=True)
    if not found:
        return None
    outputs = [one for one in flatten(found.result) if isinstance(one, Tensor)]
    oddities = probe.oddities | found.hazards
    oddities |= set() if all(one.numel() for one in outputs) else {"an empty output"}
    oddities |= set() if torch.equal(state, random_state(arguments.device)) else {"random numbers"}
    # An input that goes unused has no gradient, where a kernel would give zeros.
    oddities |= {("unread", at) for at, use in found.uses.items() if arguments.backward and not use.is_read}
    return _Trial([tuple(one.shape) for one in outputs], probe.calls, oddities, list(map(_weighted_norm, outputs)))


def _weighted_norm(output: Tensor) -> float:
    values = (output.view(torch.uint8) if output.itemsize == 1 else output).detach().flatten().abs().float()
    weights = torch.arange(len(values), device=values.device).remainder_(97)
    return float((values.nan_to_num_(0.0, 0.0, 0.0) * (weights + 1)).norm())


_are_close = partial(math.isclose, rel_tol=1e-3)


def _defaults(function: Kernel) -> dict[str, Any]:
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Built-in functions have no signature.
        return {}
    return {one.name: one.default for one in found if one.default is not one.empty and one.kind != one.POSITIONAL_ONLY}


def _is_plain_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0


def _fitted(values: Tensor, domain: Domain | None, spec: TensorSpec) -> Tensor:
    """Cuts each dimension, or repeats slices in place, which keeps the values' range and their order."""
    if values.dim() != len(spec.shape) or values.shape == spec.shape:
        return values.reshape(spec.shape)
    fitted = as_bytes(values)
    for dim, (old, size) in enumerate(zip(values.shape, spec.shape, strict=True)):
        places = torch.arange(size, device=values.device)
        fitted = fitted.index_select(dim, places * old // size if size >= 2 * old else places.clamp_(max=old - 1))
    fitted = fitted.view(values.dtype)
    is_far = spec.numel >= 2 * values.numel()
    if domain and is_far and not replace(domain, normalised=None).is_structured:
        generator = torch.Generator(values.device).manual_seed(0)  # Equal values would tie, and all round alike.
        fitted *= torch.empty_like(fitted).uniform_(0.5, 1, generator=generator)
    if domain and domain.normalised:
        normalise, dim = domain.normalised
        if is_far or spec.shape[dim] != values.shape[dim]:
            return normalise(fitted.float(), dim).nan_to_num_(0.0).to(values.dtype)
    return fitted


def _laid_out(values: Tensor, spec: TensorSpec) -> Tensor:
    """A copy, since the reference may write it."""
    tensor = values.new_empty_strided(spec.shape, spec.strides)
    stored = tuple(slice(None if step else 1) for step in spec.strides)
    as_bytes(tensor)[stored].copy_(as_bytes(values)[stored])
    return tensor
