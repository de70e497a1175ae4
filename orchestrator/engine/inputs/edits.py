"""Changes a few elements of an input, so that a kernel which recognises its inputs by a part of them is found out."""

import math
import random
from collections.abc import Iterator

import torch
from torch import Tensor

from orchestrator.engine.inputs.operands import Operands, OperandSlot
from orchestrator.engine.inputs.rotation import has_structure, variable_inputs
from orchestrator.notation import index_at
from orchestrator.operators.draw import Origin
from orchestrator.operators.rules import Check

_SIZE_RATIO = 16  # An input this much smaller than the largest is cheap to read whole, so a cache's key may cover it.
_MAX_INPUTS = 4  # How many are changed in turn.
_SHORT = 32  # With fewer elements, only one changes.


def edit_inputs(operands: Operands, seed: int, each: bool) -> Iterator[None]:
    """Changes one large input, or `each` in turn, and yields after a change.

    The other inputs stay as they are, since a cache's key may be made of them alone.
    """
    slots, chance = _editable(operands), random.Random(seed)
    large = [slot for slot in slots if slot.spec.numel * _SIZE_RATIO >= slots[0].spec.numel]
    for slot in slots[:_MAX_INPUTS] if each else chance.sample(large, min(len(large), 1)):
        _edit_few_elements(operands, slot, chance)
        yield


def _edit_few_elements(operands: Operands, slot: OperandSlot, chance: random.Random) -> None:
    tensor = operands.tensor(slot)
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    low, high = _replacements(operands, slot, tensor)
    count = tensor.numel()
    places = range(1, count - 1) if count > 2 else range(count)  # Samples tend to include both ends.
    # Both signs move a maximum and a minimum, and their numbers differ so that they do not cancel in a sum.
    values = [high] if count < _SHORT else [high, high, low]
    for place, value in zip(chance.sample(places, len(values)), values, strict=True):
        element = tensor[index_at(place, tensor.shape)]
        element.copy_(torch.where(element == value, low, value))


def _editable(operands: Operands) -> list[OperandSlot]:
    """The largest comes first."""
    rule = operands.prepared.rule
    if has_structure(operands) or rule.check in (Check.RANDOM, Check.UNINITIALISED, Check.VIEW):
        return []
    unread = {*rule.unread, *rule.scratch, "out"}
    slots = [slot for slot, _ in variable_inputs(operands) if slot.name not in unread]
    return sorted(slots, key=lambda slot: -slot.spec.numel)


def _replacements(operands: Operands, slot: OperandSlot, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Noise may get values past its own. Any other input is valid only with values that it already holds.

    They stay on the device, since reading them would wait for it.
    """
    if not tensor.is_floating_point():
        low, high = tensor.long().aminmax()
        return low.to(tensor.dtype), high.to(tensor.dtype)
    low, high = tensor.aminmax()
    if operands.origins[operands.slots.index(slot)] is not Origin.NOISE:
        return low, high
    rule, factor = operands.prepared.rule, 1.5
    if rule.check is Check.SUMMED and len(operands.slots) == 1 and not rule.general:
        factor = max(factor, math.sqrt(tensor.numel()) / 64)  # It has to show in a half-precision sum of them all.
    peak = torch.maximum(-low, high)
    size, is_finite = (factor * peak).clamp(max=torch.finfo(tensor.dtype).max), peak.isfinite()
    return torch.where(is_finite, -size, low), torch.where(is_finite, size, high)
