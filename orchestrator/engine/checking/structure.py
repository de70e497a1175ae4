"""Everything about a result but its values: nesting, types, shapes, aliasing, and what became of the inputs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.engine.checking.verdict import Incorrect
from orchestrator.engine.inputs.operands import Operands, OperandSlot
from orchestrator.errors import describe
from orchestrator.operators.call import Call
from orchestrator.operators.draw import overlaps, span
from orchestrator.operators.rules import Check


@dataclass(frozen=True)
class FinishedCall:
    """One side after a call."""

    operands: Operands
    call: Call
    result: Any


class OutputKind(NamedTuple):
    """What an output is, whatever its shape. A number has only a type."""

    type: type
    layout: torch.layout | None = None
    device: torch.device | None = None
    dtype: torch.dtype | None = None


def outputs(result: Any, ignored: set[int]) -> dict[str, Any]:
    """The reference's outputs that are specified, by label."""
    if not isinstance(result, list | tuple):
        return {} if result is None else {"output": result}
    found: dict[str, Any] = {}
    for position, item in enumerate(result):
        if position not in ignored:
            parts = enumerate(item) if isinstance(item, list | tuple) else [(None, item)]
            found |= {f"output {position}" + ("" if at is None else f".{at}"): part for at, part in parts}
    return {label: value for label, value in found.items() if value is not None}


def ignored_outputs(operands: Operands, call: Call) -> set[int]:
    rule = operands.prepared.rule
    mask = call.get("output_mask") or call.get("grad_input_mask") or []
    return {at for at, wanted in enumerate(mask) if not wanted} | set(rule.ignored(call) if rule.ignored else ())


def kinds_of(found: Mapping[str, Any]) -> dict[str, OutputKind]:
    return {
        label: OutputKind(type(one), one.layout, one.device, one.dtype)
        if isinstance(one, Tensor)
        else OutputKind(type(one))
        for label, one in found.items()
    }


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Blames the candidate for any error, around code that has already worked on eager's result."""
    try:
        yield
    except (Incorrect, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Incorrect(f"{what} cannot be read: {describe(error)}") from None


def candidate_outputs(results: list[Any], kinds: Mapping[str, OutputKind], ignored: set[int]) -> list[dict[str, Any]]:
    """`outputs` of each of the candidate's results. It raises `Incorrect` unless they are safe to compute with.

    Every result goes through here before anything else reads it: a tensor without its memory would kill the process.
    """
    with reading("the result"):
        every = [outputs(result, ignored) for result in results]
        for found in every:
            for label, value in list(found.items()):
                if label in kinds:
                    _require_kind(label, value, kinds[label])
                elif isinstance(value, Tensor) and not is_readable(value):
                    del found[label]
    return every


def repeated_outputs(result: Any, kinds: Mapping[str, OutputKind], ignored: set[int]) -> dict[str, Any]:
    """The same for one more call on the first round's values, which has to give every output that eager gave."""
    (found,) = candidate_outputs([result], kinds, ignored)
    if missing := [label for label in kinds if label not in found]:
        raise Incorrect(f"{missing[0]} is missing when the candidate is called again")
    return found


def is_readable(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not _defect(tensor)


def _require_kind(label: str, got: Any, wanted: OutputKind) -> None:
    if type(got) is not wanted.type:  # a subclass could put off its work until it is compared
        raise Incorrect(f"{label} is a {type(got).__name__}, expected a plain {wanted.type.__name__}")
    if not isinstance(got, Tensor):
        return
    if defect := _defect(got):
        raise Incorrect(f"{label} {defect}")
    # `match` knows which outputs may be left empty, and which may be f32.
    if (got.layout, got.device, got.dtype) != wanted[1:] and got.numel():
        for name in ("layout", "device", *([] if got.dtype is torch.float32 else ["dtype"])):
            _same(f"{label} has {name}", getattr(got, name), getattr(wanted, name))


def _defect(tensor: Tensor) -> str | None:
    """Why a tensor's elements cannot be read, if they cannot."""
    if tensor.is_nested:
        return "is a nested tensor"
    if tensor.layout is not torch.strided or tensor.is_meta or not tensor.numel():
        return None
    needed = (tensor.storage_offset() + span(tensor)) * tensor.itemsize
    try:
        held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    except RuntimeError:  # It only wraps another tensor, as those of vmap do.
        held = 0
    return f"needs {needed:,} bytes of storage, and has {held:,}" if held < needed else None


def match(reference: FinishedCall, candidate: FinishedCall) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both sides' outputs by label, once everything but their values is known to agree."""
    rule = reference.operands.prepared.rule
    ignored = ignored_outputs(reference.operands, reference.call)
    expected = outputs(reference.result, ignored)
    with reading("the result"):
        _same_nesting("the result", reference.result, candidate.result, ignored)
    kinds = kinds_of(expected)
    (returned,) = candidate_outputs([candidate.result], kinds, ignored)
    actual = {label: returned.get(label) for label in expected}
    memory_format = reference.call.get("memory_format")
    strides_matter = rule.check is Check.UNINITIALISED or memory_format not in (None, torch.preserve_format)
    free_shapes = [f"output {at}" for at in rule.any_shape(reference.call)] if rule.any_shape else []
    for label, wanted in expected.items():
        got = actual[label]
        if got is None:
            _require_kind(label, got, kinds[label])
        if not isinstance(wanted, Tensor):
            continue
        assert isinstance(got, Tensor)
        statistic = label in (f"output {at}" for at in rule.statistics)
        if statistic and wanted.is_cpu and got.dtype is torch.float32:
            got = actual[label] = got.to(wanted.dtype)
        any_shape = label in free_shapes
        if any_shape and not got.numel():  # It was left out, which `observe` judges.
            continue
        for name in ("layout", "device", "dtype", *([] if any_shape else ["shape"])):
            _same(f"{label} has {name}", getattr(got, name), getattr(wanted, name))
        if wanted.layout is torch.strided and not any_shape:
            _same_memory(label, got, wanted, reference, candidate, strides_matter)
    if rule.aliasing_matters:
        _same("the outputs that share memory are", list(_sharing(actual)), list(_sharing(expected)))
    _same_input_metadata(reference, candidate)
    return expected, actual


def _same(what: str, got: Any, wanted: Any) -> None:
    if got != wanted:
        got, wanted = (list(value) if isinstance(value, torch.Size) else value for value in (got, wanted))
        raise Incorrect(f"{what} {got}, expected {wanted}")


def _same_nesting(label: str, wanted: Any, got: Any, ignored: set[int]) -> None:
    def kind(value: Any) -> str:
        return f"a sequence of {len(value)}" if isinstance(value, list | tuple) else "a single value"

    if wanted is not None:
        _same(f"{label} is", kind(got), kind(wanted))
    if isinstance(wanted, list | tuple):
        for position, item in enumerate(wanted):
            if position not in ignored:
                _same_nesting(f"output {position}", item, got[position], set())


def _steps(tensor: Tensor) -> list[int | None]:
    """The strides that address anything."""
    return [
        step if size > 1 and tensor.numel() else None for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def _same_memory(
    label: str, got: Tensor, wanted: Tensor, reference: FinishedCall, candidate: FinishedCall, strides: bool
) -> None:
    def place(found: tuple[OperandSlot, int] | None) -> str:
        return f"a view of input '{found[0].name}' at element {found[1]}" if found else "new memory"

    alias = reference.operands.locate(wanted)
    got_alias = candidate.operands.locate(got)
    if not reference.operands.prepared.rule.aliasing_matters and (not got_alias or got_alias[0].writable):
        alias = got_alias = None  # A fused kernel may put a result in new memory, or in an input that it may write.
    if got_alias != alias:
        advice = _overwrites_advice(reference.operands) if got_alias else ""
        raise Incorrect(f"{label} is {place(got_alias)}, expected {place(alias)}{advice}")
    if _steps(got) != _steps(wanted) and (alias or strides or (overlaps(got) and not overlaps(wanted))):
        raise Incorrect(f"{label} has strides {got.stride()}, expected {wanted.stride()}")


def _sharing(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    first_at: dict[int, str] = {}
    for label, value in found.items():
        if isinstance(value, Tensor) and value.layout is torch.strided and value.numel():
            first = first_at.setdefault(value.data_ptr(), label)
            if first != label:
                yield first, label


def _same_input_metadata(reference: FinishedCall, candidate: FinishedCall) -> None:
    def metadata(tensor: Tensor, operands: Operands, slot: OperandSlot) -> tuple[Any, ...]:
        home = operands.locate(tensor, likely=slot)
        return list(tensor.shape), _steps(tensor), tensor.dtype, home and (home[0].name, home[1])

    got_tensors = list(candidate.call.leaves(Tensor))
    _same("after the call, the number of input tensors is", len(got_tensors), len(reference.operands.slots))
    slots, wanted_tensors = reference.operands.slots, reference.call.leaves(Tensor)
    wanted = [metadata(one, reference.operands, slot) for slot, (_, one) in zip(slots, wanted_tensors, strict=True)]
    with reading("after the call, an input"):
        for slot, (name, got), expected in zip(slots, got_tensors, wanted, strict=True):
            what = f"after the call, input '{name}' has shape, strides, dtype and memory"
            _same(what, metadata(got, candidate.operands, slot), expected)


def require_untouched(reference: Operands, candidate: Operands, writable: bool) -> None:
    """Both sides' buffers must be equal, byte for byte."""
    wanted, got = (side.writable if writable else side.frozen for side in (reference, candidate))
    if not wanted.numel() or torch.equal(wanted, got):
        return
    word = int((wanted != got).view(torch.uint8).argmax())
    old, new = (side[word : word + 1].view(torch.uint8) for side in (wanted, got))
    first = 8 * word + int((old != new).byte().argmax())
    slots = [slot for slot in reference.slots if slot.writable == writable]
    slot = min(slots, key=lambda slot: max(slot.start - first, first - slot.stop + 1))
    if not slot.start <= first < slot.stop:
        where = "before" if first < slot.start else "past"
        raise Incorrect(f"the candidate wrote out of bounds, {where} input '{slot.name}'")
    what = "wrote between the elements of" if writable else "changed the read-only"
    element = (first - slot.start) // slot.spec.itemsize
    advice = "" if writable else _overwrites_advice(reference)
    raise Incorrect(f"the candidate {what} input '{slot.name}', first at element {element} of its storage{advice}")


def _overwrites_advice(operands: Operands) -> str:
    is_fused = operands.prepared.rule.fused
    return ". If the kernel is meant to work in place, name that input in `overwrites`" if is_fused else ""
