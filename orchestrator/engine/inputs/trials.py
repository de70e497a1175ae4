"""A call that differs from the one given to `check`: its arguments, and whether the reference takes them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.arguments import Arguments, Reference
from orchestrator.engine.inputs.dataflow import name_of
from orchestrator.engine.inputs.floats.domains import MASKED, Domain
from orchestrator.engine.inputs.floats.usage import Consumers
from orchestrator.engine.inputs.integers.uses import FINITE_MASKED_ROW, ReferenceTrace
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepared_call import PreparedCall, with_torch_values
from orchestrator.engine.inputs.reference_probe import Trial, probe_reference
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.engine.inputs.size_ties import integers_stay_valid, may_be_metadata
from orchestrator.notation import TensorSpec, mapped, tensors_in
from orchestrator.operators import edges, scalars
from orchestrator.operators.call import Call
from orchestrator.operators.function import FunctionOperator
from orchestrator.operators.narrow import as_bytes
from orchestrator.operators.problems.gradients import can_have_gradient
from orchestrator.operators.specs import spec_of, torch_value

Dim = tuple[int, int]  # A tensor's place among the call's, and one of its dimensions.
# Dimensions that change together, in proportion. Its size is their greatest common divisor.
Axis = frozenset[Dim]
Change = Callable[[Tensor], Tensor]

WIDER = 4  # Times the bound. A formula that is sound on the author's arguments may cancel more far from them.
_MAX_PARTS = 8  # Every subset of a group's parts may cost a call of the reference.


@dataclass(frozen=True)
class NewTensor:
    """It takes the place of an argument that was None."""

    dims: tuple[Dim, ...]  # Those of the call's tensors whose sizes it has.
    like: int  # The place of the tensor whose dtype it has.


@dataclass(frozen=True)
class Neighbour:
    description: str
    specs: tuple[TensorSpec, ...]
    numbers: tuple[tuple[int, int], ...] = ()  # Python ints of a pair's first value state a size, and get its second.
    layout: tuple[int, str] | None = None  # A tensor's place, and the name of its layout.
    gradient_layout: str | None = None
    frozen: str | None = None  # An argument that needs no gradient.
    stretch: tuple[tuple[int, int], ...] = ()  # The places of offsets, counts or ids, and what they are multiplied by.
    values: tuple[tuple[str, Mapping[int, Change]], ...] = field(default=(), compare=False)  # In words, and by place.
    kept: tuple[str, ...] = ()  # The integer arguments that every input set leaves as they are.
    scalars: Mapping[str, Any] = field(default_factory=dict, compare=False)  # The description has them too.
    # Whether it is a form of call that a kernel's author may never have meant, such as another rank.
    is_guess: bool = field(default=False, compare=False)
    slack: int = field(default=1, compare=False)  # A multiple of the bound.
    is_brief: bool = field(default=False, compare=False)  # Whether it gets fewer input sets.
    is_longest: bool = field(default=False, compare=False)  # It is too slow to mix with other changes.
    easier: "Neighbour | None" = None  # A kernel that fails on this too was not written for the form.
    axis: Axis | None = field(default=None, compare=False)  # It is set if nothing but this axis changes.
    parts: tuple["Neighbour", ...] = field(default=(), compare=False)  # The changes that a random sample is made of.
    turn: int | None = field(default=None, compare=False)  # It picks a sample's only later input set.

    @property
    def elements(self) -> int:
        return sum(spec.numel for spec in self.specs)


class Trials:
    def __init__(self, arguments: Arguments, reference: Reference, prepared: PreparedCall, seed: int) -> None:
        """`prepared` is the call with the caller's own shapes."""
        function = arguments.function_of(reference)
        operator = FunctionOperator.of(function, len(arguments.positional), list(arguments.keywords))
        self.arguments, self.operator = arguments, operator
        self.specs = tuple(replace(one, data=None) for one in tensors_in([arguments.positional, arguments.keywords]))
        operands = Operands.allocate(prepared, arguments.device)
        operands.fill(first_round(seed, operator.name, arguments.given))
        slots = operands.slots[: len(self.specs)]  # The gradients of its outputs come after them.
        self.values, self.names = list(map(operands.tensor, slots)), [slot.name for slot in slots]
        self.domains = [Domain.of(one) if _is_plain_float(one) else None for one in self.values]
        self.integers = [at for at, one in enumerate(self.values) if may_be_metadata(one)]
        self.written = {at for at, slot in enumerate(slots) if slot.writable}
        self._has_values = bool(arguments.given) or prepared.has_values
        named = arguments.operator_name(reference)
        self.op, self.is_operator = named or prepared.call.operator.name, bool(named)
        self._trials: dict[Neighbour, Trial | None] = {}
        self.tiles: dict[Axis, tuple[Axis, int]] = {}  # The dimensions that count an axis's tiles, and a tile's size.
        self.own = Neighbour("the given shapes", self.specs)
        self.ints = [(name, one) for name, one in self._call(self.own, self.specs).leaves(int) if type(one) is int]

    @property
    def differentiated(self) -> list[str]:
        """The arguments that get a gradient."""
        asked = self.arguments.backward
        listed = [asked] if isinstance(asked, bool | str) else asked
        floats = dict.fromkeys(
            name for name, one in zip(self.names, self.values, strict=True) if can_have_gradient(one)
        )
        return [name for name in floats if asked is True or name in listed]

    def tried(self, neighbour: Neighbour) -> Trial | None:
        """None if the reference raises, or shows an oddity that it does not show on the given call."""
        if neighbour not in self._trials:
            try:
                call = self._call(neighbour, map(_laid_out, self._fitted(neighbour), neighbour.specs))
                trial = probe_reference(call, self.arguments)
            except Exception:
                trial = None
            if trial and neighbour.values and not _has_finite_mask(trial):
                trial.oddities.discard(FINITE_MASKED_ROW)  # Its logits are that low, and not masked.
            own = self._trials.get(self.own) or trial
            self._trials[neighbour] = trial if trial and own and trial.is_as_sound_as(own) else None
        return self._trials[neighbour]

    def arguments_of(self, neighbour: Neighbour) -> Arguments:
        described = mapped(self._substituted(neighbour, neighbour.specs), Tensor, spec_of)
        given = [one for _, one in self._call(neighbour, self._fitted(neighbour)).leaves(Tensor)]
        return replace(
            self.arguments,
            positional=described[0],
            keywords=described[1],
            given=tuple(given) if self._has_values or neighbour.values else (),
            backward=set(self.differentiated) - {neighbour.frozen} if neighbour.frozen else self.arguments.backward,
            gradient_layout=neighbour.gradient_layout,
            integers={**self.arguments.integers, **dict.fromkeys(neighbour.kept)},
            is_brief=neighbour.is_brief,
            keeps_floats=bool(neighbour.values),
            turn=neighbour.turn,
            has_run=neighbour.elements <= self.own.elements or bool(self._trials.get(neighbour)),
        )

    def keeps_integers_valid(self, neighbour: Neighbour, ints_too: bool = True) -> bool:
        if neighbour.stretch:
            return True
        own, fitted = self.tried(self.own), [torch.empty(one.shape, device="meta") for one in neighbour.specs]
        for at in self.integers:
            fitted[at] = _fitted(self.values[at], None, neighbour.specs[at])
        if self.op.startswith("aten.") or not own:  # It checks its own Python ints.
            return integers_stay_valid(self.values, fitted)
        may_repeat = [self.values[at] for at in self.integers if _may_repeat(self.values[at], at, own.trace)]
        uses = [(self.values[at], own.trace.uses[at]) for at in self.integers]
        indices = [(one, use.size) for one, use in uses if use.size and not (use.is_length or use.on_host)]
        free: dict[str, Any] = {
            name: None for name, one in self.ints if not (ints_too and self._may_depend_on_sizes(name, one, own))
        }
        free |= {name: one for name, one in neighbour.scalars.items() if type(one) is int and name not in free}
        before = self._substituted(replace(self.own, scalars=free), self.values)
        after = self._substituted(replace(neighbour, scalars=free), fitted)
        return integers_stay_valid(before, after, may_repeat, indices)

    def _may_depend_on_sizes(self, name: str, number: int, own: Trial) -> bool:
        """Whether a Python int may state a size or count a part of one, and so be invalid for other sizes."""
        takers = {name_of(op) for op, plain, _ in own.calls if number in plain}
        # Any length may pass a window, and a reference that reshapes by a number of groups checks that it fits.
        if takers and (scalars.WINDOW.search(name) or name.endswith("groups") or own.slides_by(number)):
            return False
        if any(number in spec.shape for spec in self.specs):
            return True
        is_operand = bool(takers) and takers <= {"add", "sub", "mul"} and not own.compares  # As a rotary offset is.
        return not (is_operand or scalars.TOP_K.search(name))

    def consumers(self) -> Consumers:
        """What the reference does with each of the given tensors."""
        call = self._call(self.own, map(_laid_out, self.values, self.specs))
        with torch.no_grad(), Consumers([one for _, one in call.leaves(Tensor)]) as uses:
            call.run(call.op)
        return uses

    def is_offsets(self, at: int) -> bool:
        values = self.values[at]
        return values.dim() == 1 and len(values) > 1 and bool(values[0] == 0 and (values.diff() >= 0).all())

    def groups(self) -> list[Axis]:
        """The dimensions of each size."""
        groups: dict[int, set[Dim]] = {}
        for at, spec in enumerate(self.specs):
            for dim, size in enumerate(spec.shape):
                if size > 1 or (size == 1 and dim == 0 and len(spec.shape) > 1):  # Other ones are mostly broadcast.
                    groups.setdefault(size, set()).add((at, dim))
        return list(map(frozenset, groups.values()))

    def size_of(self, axis: Axis, specs: tuple[TensorSpec, ...] = ()) -> int:
        return math.gcd(*((specs or self.specs)[at].shape[dim] for at, dim in axis))

    def resized(self, axis: Axis, size: int) -> Neighbour:
        unit, specs, (counts, tile) = self.size_of(axis), [], self.tiles.get(axis, (frozenset(), 1))
        sizes = {(at, dim): self.specs[at].shape[dim] * size // unit for at, dim in axis}
        sizes |= dict.fromkeys(counts, -(-size // tile))
        for at, spec in enumerate(self.specs):
            specs.append(edges.resized(spec, tuple(sizes.get((at, dim), old) for dim, old in enumerate(spec.shape))))
        return self.described(tuple(specs), axis=axis)

    def described(self, specs: tuple[TensorSpec, ...], **changes: Any) -> Neighbour:
        """The neighbour with these tensors and other fields."""
        found, parts = Neighbour("", specs, **changes), []
        if any(new.shape != old.shape for new, old in zip(specs, self.specs, strict=True)):
            parts += [f"{name} {list(spec.shape)}" for name, spec in zip(self.names, specs, strict=True)]
        pairs = zip(self.names, specs, self.specs, strict=True)
        parts += [f"{name} in {new.dtype}" for name, new, old in pairs if new.dtype != old.dtype]
        parts += [f"{name}={new}" for name, one in self.ints for old, new in found.numbers if one == old]
        for name, one in found.scalars.items():
            parts.append(f"{name} {_shape(one, specs)}" if isinstance(one, NewTensor) else f"{name}={one!r}")
        parts += [what for what, _ in found.values]
        if found.layout:
            at, kind = found.layout
            parts.append(f"{self.names[at]} {list(specs[at].shape)} {kind} to strides {specs[at].strides}")
        parts += [f"no gradient for {found.frozen}"] if found.frozen else []
        parts += [f"the incoming {found.gradient_layout}"] if found.gradient_layout else []
        return replace(found, description=", ".join(parts))

    def combined(self, first: Neighbour, second: Neighbour) -> Neighbour | None:
        """Both changes at once, unless they change the same thing."""
        specs, layout = [], first.layout or second.layout
        if (
            first.scalars.keys() & second.scalars.keys()
            or (first.layout and second.layout)
            or (first.values and second.values)
        ):
            return None
        for at, (own, one, other) in enumerate(zip(self.specs, first.specs, second.specs, strict=True)):
            choices = [*zip((own.dtype, *own.shape), (one.dtype, *one.shape), (other.dtype, *other.shape), strict=True)]
            if any(old not in (a, b) for old, a, b in choices):
                return None
            merged: list[Any] = [b if a == old else a for old, a, b in choices]
            spec = edges.resized(replace(own, dtype=merged[0]), tuple(merged[1:]))
            specs.append(edges.INPUT_LAYOUTS[layout[1]](spec) if layout and layout[0] == at else spec)
        return self.described(
            tuple(specs),
            numbers=first.numbers + second.numbers,
            values=first.values or second.values,
            stretch=first.stretch + second.stretch,
            kept=first.kept or second.kept,
            layout=layout,
            gradient_layout=first.gradient_layout or second.gradient_layout,
            frozen=first.frozen or second.frozen,
            scalars={**first.scalars, **second.scalars},
            is_guess=first.is_guess or second.is_guess,
            slack=max(first.slack, second.slack, WIDER),
            is_brief=True,
        )

    def _fitted(self, neighbour: Neighbour) -> list[Tensor]:
        fitted = list(map(_fitted, self.values, self.domains, neighbour.specs))
        for at, factor in neighbour.stretch:
            fitted[at] = fitted[at].where(fitted[at] < 0, fitted[at] * factor)
        for at, change in (pair for _, changes in neighbour.values for pair in changes.items()):
            fitted[at] = change(fitted[at])
        return fitted

    def _substituted(self, neighbour: Neighbour, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining, numbers = iter(tensors), dict(neighbour.numbers)
        values = mapped((self.arguments.positional, self.arguments.keywords), TensorSpec, lambda _: next(remaining))
        values = mapped(values, int, lambda one: numbers.get(one, one) if type(one) is int else one)
        changed = mapped(dict(neighbour.scalars), NewTensor, partial(self._new_values, neighbour.specs))
        positional = [changed.pop(name, one) for name, one in zip(self.operator.parameters, values[0], strict=False)]
        return positional, values[1] | changed

    def _new_values(self, specs: tuple[TensorSpec, ...], new: NewTensor) -> Tensor:
        """They are positive, which suits scales and slopes as well as biases."""
        values = torch.rand(_shape(new, specs), generator=torch.Generator().manual_seed(0), device="cpu") + 0.5
        return values.to(self.arguments.device, torch_value(specs[new.like].dtype))

    def _call(self, neighbour: Neighbour, tensors: Iterable[Any]) -> Call:
        positional, keywords = self._substituted(neighbour, tensors)
        operator = FunctionOperator.of(self.operator.reference, len(positional), list(keywords))
        return with_torch_values(Call(operator, positional, keywords), self.arguments.device)


def _has_finite_mask(trial: Trial) -> bool:
    numbers = (one for _, plain, _ in trial.calls for one in plain if type(one) in (int, float))
    return any(-math.inf < one <= MASKED for one in numbers)


def _shape(new: NewTensor, specs: tuple[TensorSpec, ...]) -> list[int]:
    return [specs[at].shape[dim] for at, dim in new.dims]


def _may_repeat(values: Tensor, at: int, seen: ReferenceTrace) -> bool:
    """Lengths, targets and pages that are only read may. Values that rise may be offsets."""
    use = seen.uses[at]
    may_be_offsets = values.dim() == 1 and not use.size and bool((values.diff() >= 0).all())
    return use.is_read and not (may_be_offsets or seen.is_opaque or (seen.updates and not use.are_tokens))


def least_unions(parts: list[Axis], is_axis: Callable[[Axis], bool]) -> list[Axis]:
    found: list[Axis] = []
    for count in range(1, len(parts)) if len(parts) <= _MAX_PARTS else ():
        for chosen in combinations(parts, count):
            axis = frozenset().union(*chosen)
            if not any(axis & other for other in found) and is_axis(axis):
                found.append(axis)
    return found


def _is_plain_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0


def _fitted(values: Tensor, domain: Domain | None, spec: TensorSpec) -> Tensor:
    """Cuts each dimension, or repeats slices in place, which keeps the values' range and their order."""
    values = values.to(torch_value(spec.dtype))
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
