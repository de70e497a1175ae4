"""The scalars, optional tensors and dtypes beside those that a caller gives to `check`."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.dataflow import name_of
from orchestrator.engine.inputs.other_values import LATE_POSITION
from orchestrator.engine.inputs.reference_probe import Trial
from orchestrator.engine.inputs.trials import WIDER, Neighbour, NewTensor, Trials
from orchestrator.notation import TensorSpec
from orchestrator.operators import scalars
from orchestrator.operators.call import flatten
from orchestrator.operators.operator import Kernel
from orchestrator.operators.specs import torch_value

_MANY_IDS = 1024  # The most threads that a block has.
_LEAST_GROUP = 16
_VECTORS = re.compile("^(?!att).*bias|weight|gamma|beta|sink|slope|^[dD]$")
# These only say how to divide the work, so a reference ignores them.
_TUNED = re.compile(
    r"^((num|n)_(\w*splits|warps|stages)|split_?k|k_splits?|chunk_size|(block|tile)_[mnk])$", re.IGNORECASE
)
_IGNORED = (0, -100)  # A valid class, and PyTorch's default.
_START = re.compile("offset|start|pos")
_WHOLE_TENSORS = re.compile("residual|state|gate|^(z|h0)$")
# A kernel is held to the precision of the dtype that it was given, so a finer one has a wider bound.
_OTHER_DTYPES = {
    "bf16": {"f16": 32, "f32": 2048},
    "f16": {"bf16": WIDER, "f32": 2048},
    "f32": {"bf16": WIDER, "f16": WIDER},
    "i32": {"i64": 1},
    "i64": {"i32": 1},
}
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_FLOAT8_SLACK = 16  # A kernel may then round the other operands of its products to float8 too.


def other_scalars(trials: Trials, own: Trial, candidate: Kernel) -> Iterator[Neighbour]:
    """One at a time, and then all together. A default of the reference counts if the kernel has that parameter."""
    given = dict(zip(trials.operator.parameters, trials.arguments.positional, strict=False)) | trials.arguments.keywords
    defaults, shared = _defaults(trials.operator.reference), _defaults(candidate)
    values = given | {name: one for name, one in defaults.items() if name in shared and name not in given}
    sizes = {size for spec in trials.specs for size in spec.shape if size > 1}

    def used(changed: dict[str, Any], **fields: Any) -> list[Neighbour]:
        trial = trials.tried(neighbour := trials.described(trials.specs, scalars=changed, **fields))
        is_guess = any(None in (one, values[name]) for name, one in changed.items())
        return [replace(neighbour, is_guess=is_guess)] if trial and trial.calls != own.calls else []

    def keeps_shapes(neighbour: Neighbour) -> bool:
        return (trials.tried(neighbour) or own).outputs == own.outputs

    together: dict[str, Any] = {}
    tops = [int(trials.values[at].max()) for at in trials.integers]
    for name, value in values.items():
        may_be_limit = type(value) is int and any(value >= top or scalars.TILE_NAME.search(name) for top in tops)
        if not (type(value) is int and value in sizes) or scalars.WINDOW.search(name):
            for other in scalars.other_values(name, value, _tests_of(trials, name, value), may_be_limit):
                for neighbour in used({name: other}):
                    together.setdefault(name, other)
                    yield neighbour
        for neighbour in (one for other in _bolder_ints(trials, own, name, value) for one in used({name: other})):
            if (trials.tried(neighbour) or own).trace.masked_rows == own.trace.masked_rows:
                is_guess = not own.slides_by(flatten(value)[0])  # With another stride, a wrong shape is a wrong answer.
                yield replace(neighbour, is_guess=is_guess, slack=WIDER, is_brief=True)
        if type(value) is int and (targets := _ignoring(own, value)):
            for other in (one for one in _IGNORED if one != value):
                changes = dict.fromkeys(targets, partial(_replaced, value, other))
                yield from used({name: other}, values=((f"those targets as {other}", changes),))
        if type(value) is int and value > 0 and value not in sizes and _TUNED.search(name):
            is_padded_to = name.lower() == "chunk_size" and trials.integers
            others = (
                [] if is_padded_to else [value // 2, 2 * value, *([3, 8 * value] if "split" in name.lower() else [])]
            )
            tuned = (trials.described(trials.specs, scalars={name: one}, is_guess=True) for one in others if one)
            yield from (replace(one, slack=WIDER) for one in tuned if (trials.tried(one) or own).calls == own.calls)
        if type(value) is int and value > 1:
            far = (used({name: value * by}, stretch=ids) for by, ids in _far_counts(trials, name, value, sizes))
            yield from (replace(one, slack=WIDER) for one in next(filter(None, far), []))
            yield from _other_groups(trials, own, name, value) if scalars.TILE_NAME.search(name) else ()
        elif isinstance(value, TensorSpec):
            is_optional = defaults.get(name, 0) is None  # Otherwise None may pass for an index, and add a dimension.
            yield from (one for one in used({name: None}) if is_optional or keeps_shapes(one))
        elif value is None:
            added = (one for new in _new_tensors(trials, name) for one in used({name: new}))
            yield from islice(filter(keeps_shapes, added), 1)
    yield from used(together) if len(together) > 1 else ()


def _bolder_ints(trials: Trials, own: Trial, name: str, value: Any) -> list[Any]:
    """For an int or a tuple of them, the values that what the reference does with it suggests."""
    numbers, rank = flatten(value), len(trials.specs[0].shape) if trials.specs else 0
    if not numbers or any(type(one) is not int for one in numbers):
        return []
    if name in ("dim", "axis"):  # Every dimension, counted from the other end.
        return list(range(rank) if value < 0 else range(-rank, 0)) if value in range(-rank, rank) else []
    if type(value) is int and _START.search(name) and _is_rotary(own) and not own.compares:
        return [value + LATE_POSITION]
    changes = []
    for at, one in enumerate(numbers):
        if own.slides_by(one) and not name.endswith("groups"):
            changes += [(at, one + 1), (at, one - 1)]
        elif scalars.WINDOW.search(name) and own.trace.has_softmax:  # A window of 0 may still hold the token itself.
            changes.append((at, 0))
    found = [[*numbers[:at], other, *numbers[at + 1 :]] for at, other in changes if other >= 0]
    return [one[0] if type(value) is int else type(value)(one) for one in found]


def _is_rotary(own: Trial) -> bool:
    return any(name_of(op) in ("sin", "polar") for op, _, _ in own.calls)


def _ignoring(own: Trial, sentinel: int) -> list[int]:
    """The targets that are tested for this number. Passed as `ignore_index`, it may be a valid class instead."""
    uses = own.trace.uses.items()
    return [at for at, use in uses if sentinel in use.equals and (use.are_tokens or use.picks_columns)]


def _replaced(sentinel: int, other: int, targets: Tensor) -> Tensor:
    return targets.masked_fill(targets == sentinel, other)


def other_dtypes(trials: Trials) -> Iterator[Neighbour]:
    """All tensors of the first float's dtype, and all integers. Then the vectors alone in f32, as weights often are."""
    floats = [at for at, domain in enumerate(trials.domains) if domain][:1]
    for first in (*floats, *trials.integers[:1]):
        old = trials.specs[first].dtype
        alike = [at for at, spec in enumerate(trials.specs) if spec.dtype == old]
        alike = [at for at in alike if at in trials.integers or (trials.domains[at] and first in floats)]
        vectors = [at for at in alike if len(trials.specs[at].shape) == 1 and at not in (first, *trials.written)]
        for new, slack in _OTHER_DTYPES.get(old, {}).items():
            for places in filter(None, (alike, vectors if new == "f32" else [])):
                specs = tuple(replace(one, dtype=new) if at in places else one for at, one in enumerate(trials.specs))
                neighbour = trials.described(
                    specs, slack=slack if places is alike else WIDER, is_guess=True, is_brief=new != "f16"
                )
                if all(_survives(trials.values[at], torch_value(new)) for at in places):
                    calls = (trial := trials.tried(neighbour)) and trial.calls
                    # A reference that never widens its inputs was written for f32 alone.
                    if calls and (old != "f32" or any(torch.float32 in plain for _, plain, _ in calls)):
                        yield neighbour
    yield from _as_float8(trials)


def _as_float8(trials: Trials) -> Iterator[Neighbour]:
    """The first half-precision activations in the dtype of another argument, as queries beside a float8 cache."""
    free = [at for at, domain in enumerate(trials.domains) if domain and domain.is_free and at not in trials.written]
    halves = [at for at in free if trials.specs[at].itemsize == 2 and len(trials.specs[at].shape) > 1]
    alike = [at for at in halves if trials.specs[at].shape == trials.specs[halves[0]].shape]
    for new in sorted({one.dtype for one in trials.specs if torch_value(one.dtype) in _FLOAT8}) if alike else ():
        specs = tuple(replace(one, dtype=new) if at in alike else one for at, one in enumerate(trials.specs))
        neighbour = trials.described(specs, slack=_FLOAT8_SLACK, is_guess=True, is_brief=True)
        yield from [neighbour] if trials.tried(neighbour) else ()


def _survives(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether a conversion only rounds them."""
    before, after = values.double(), values.to(dtype).double()
    is_near = torch.isclose(after, before, rtol=0.01, atol=1e-3 * float(before.nan_to_num(0, 0, 0).abs().max()))
    return bool(is_near.all())


def _tests_of(trials: Trials, name: str, value: Any) -> set[scalars.Test]:
    tests = set[scalars.Test]()
    for one in [value] if type(value) in (int, float) else [value, "?"] if type(value) is str else []:
        trials.tried(Neighbour(f"{name} {one}", trials.specs, scalars={name: scalars.watched(one, tests)}))
    return tests


def _far_counts(trials: Trials, name: str, value: int, sizes: set[int]) -> list[tuple[int, Any]]:
    """Multiples of a k or of a number of experts, the largest first. Each comes with the factor for the ids."""
    multiples = [by for by in (1025, 513, 257, 129, 65, 33, 17, 9) if by == 9 or (value - 1) * (by // 2) < _MANY_IDS]
    if scalars.ID_COUNT.search(name) and len(trials.integers) == 1 and trials.values[trials.integers[0]].max() < value:
        return [(by, ((trials.integers[0], by),)) for by in multiples]
    is_free = scalars.TOP_K.search(name) and not (value in sizes or trials.integers)
    return [(by, ()) for by in multiples if value * by <= max(sizes, default=0)] if is_free else []


def _other_groups(trials: Trials, own: Trial, name: str, value: int) -> Iterator[Neighbour]:
    """A group of another size. An axis that counts the groups, as that of scales does, follows it."""
    sizes = {size for shape in (*(spec.shape for spec in trials.specs), *own.outputs) for size in shape}
    counts = [one for one in trials.groups() if trials.size_of(one) * value in sizes]
    for other in (one for one in (value // 4, value // 2, value * 2) if one >= _LEAST_GROUP and value % 4 == 0):
        axes = [
            axis for axis in (frozenset().union(*counts), *counts) if axis and not trials.size_of(axis) * value % other
        ]
        options = [trials.resized(axis, trials.size_of(axis) * value // other).specs for axis in axes]
        options += [trials.specs] if value in sizes and re.search("group|chunk", name) else []
        found = (trials.described(specs, scalars={name: other}, is_guess=True) for specs in options)
        taken = (one for one in found if (trial := trials.tried(one)) and trial.calls != own.calls)
        kept = (one for one in taken if (trials.tried(one) or own).outputs[:1] == own.outputs[:1])
        yield from islice(filter(trials.keeps_integers_valid, kept), 1)


def _new_tensors(trials: Trials, name: str) -> list[NewTensor]:
    """The shapes that an optional tensor of this name may have."""
    floats = [at for at, domain in enumerate(trials.domains) if domain]
    dims = [tuple((at, dim) for dim in range(len(trials.specs[at].shape))) for at in floats]
    if _VECTORS.search(name):
        dims = [(dim,) for one in dims for dim in reversed(one) if trials.specs[dim[0]].shape[dim[1]] > 1]
    elif not _WHOLE_TENSORS.search(name):
        return []
    return [NewTensor(one, floats[0]) for one in dims]


def _defaults(function: Kernel) -> dict[str, Any]:
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Built-in functions have no signature.
        return {}
    return {one.name: one.default for one in found if one.default is not one.empty and one.kind != one.POSITIONAL_ONLY}
