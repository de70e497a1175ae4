"""The least that an operator must move and compute, for rooflines and for the physical floor on its time."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.rules import Check, Rule


def distinct_bytes(tensor: Tensor) -> int:
    if tensor.layout is not torch.strided or not tensor.numel():
        return 0
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def bytes_moved(call: Call, rule: Rule, created: list[Tensor], written: Collection[str]) -> int:
    """Each input read once and each result written once. `created` are the outputs that alias no input."""
    if rule.check is Check.UNINITIALISED or call.operator.reshapes_in_place:
        return 0
    total = output = sum(map(distinct_bytes, created))
    for name, tensor in call.leaves(Tensor):
        size = distinct_bytes(tensor)
        if name not in rule.unread:
            total += min(size, output) if name in rule.gathered else size
        if name in written:
            total += size
    return total
