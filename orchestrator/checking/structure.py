"""Everything about a result but its values: nesting, types, shapes, aliasing, and what became of the inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orchestrator.checking.verdict import Incorrect
from orchestrator.inputs.operands import Operands, Slot
from orchestrator.operators.call import Call
from orchestrator.operators.draw import overlaps
from orchestrator.operators.rules import Check


@dataclass(frozen=True)
class FinishedCall:
    """One side after a call."""

    operands: Operands
    call: Call
    result: Any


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


def match(reference: FinishedCall, candidate: FinishedCall) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both sides' outputs by label, once everything but their values is known to agree."""
    rule = reference.operands.prepared.rule
    ignored = ignored_outputs(reference.operands, reference.call)
    _same_nesting("the result", reference.result, candidate.result, ignored)
    expected = outputs(reference.result, ignored)
    returned = outputs(candidate.result, ignored)
    actual = {label: returned.get(label) for label in expected}
    memory_format = reference.call.get("memory_format")
    strides_matter = rule.check is Check.UNINITIALISED or memory_format not in (None, torch.preserve_format)
    free_shapes = [f"output {at}" for at in rule.any_shape(reference.call)] if rule.any_shape else []
    for label, wanted in expected.items():
        got = actual[label]
        if type(got) is not type(wanted):  # a subclass could put off its work until it is compared
            raise Incorrect(f"{label} is a {type(got).__name__}, expected a plain {type(wanted).__name__}")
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
    if not rule.chain:  # Where two of a chain's outputs are equal, as gradients often are, one tensor serves for both.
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
    def place(found: tuple[Slot, int] | None) -> str:
        return f"a view of input '{found[0].name}' at element {found[1]}" if found else "new memory"

    alias = reference.operands.locate(wanted)
    got_alias = candidate.operands.locate(got)
    if reference.operands.prepared.rule.chain and (not got_alias or got_alias[0].writable):
        alias = got_alias = None  # A fused kernel may put a result in new memory, or in an input that it may write.
    if got_alias != alias:
        raise Incorrect(f"{label} is {place(got_alias)}, expected {place(alias)}")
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
    def metadata(tensor: Tensor, operands: Operands) -> tuple[Any, ...]:
        home = operands.locate(tensor) if len(operands.slots) < 16 else None  # quadratic, so not for long lists
        return list(tensor.shape), _steps(tensor), tensor.dtype, home and (home[0].name, home[1])

    got_tensors = list(candidate.call.leaves(Tensor))
    _same("after the call, the number of input tensors is", len(got_tensors), len(reference.operands.slots))
    for (name, wanted), (_, got) in zip(reference.call.leaves(Tensor), got_tensors, strict=True):
        what = f"after the call, input '{name}' has shape, strides, dtype and memory"
        _same(what, metadata(got, candidate.operands), metadata(wanted, reference.operands))


def require_untouched(reference: Operands, candidate: Operands, writable: bool) -> None:
    """Both sides' buffers must be equal, byte for byte."""
    wanted, got = (side.writable if writable else side.frozen for side in (reference, candidate))
    if not wanted.numel() or torch.equal(wanted, got):
        return
    words = wanted != got
    word = int(words.view(torch.uint8).argmax())
    first = 8 * word + int(
        (wanted[word : word + 1].view(torch.uint8) != got[word : word + 1].view(torch.uint8)).byte().argmax()
    )
    slots = [slot for slot in reference.slots if slot.writable == writable]
    slot = min(slots, key=lambda slot: max(slot.start - first, first - slot.stop + 1))
    if not slot.start <= first < slot.stop:
        raise Incorrect(
            f"the candidate wrote out of bounds, {'before' if first < slot.start else 'past'} input '{slot.name}'"
        )
    what = "wrote between the elements of" if writable else "changed the read-only"
    element = (first - slot.start) // slot.spec.itemsize
    raise Incorrect(f"the candidate {what} input '{slot.name}', first at element {element} of its storage")
