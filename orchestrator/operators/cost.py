"""The least that an operator must move and compute, for rooflines and for the physical floor on its time."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.operators.call import Call, flatten
from orchestrator.operators.rules import Check, Rule

_IN_PLACE_BY_INDEX = re.compile(r"_?(scatter(_add|_reduce)?|index_(add|copy|reduce|put(_impl)?))_")
_STOPS_EARLY = ("any", "all", "equal")


def distinct_bytes(tensor: Tensor) -> int:
    if tensor.layout is not torch.strided or not tensor.numel():
        return 0
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def bus_bytes(name: str, values: Sequence[Any], ranks: int) -> float:
    """A collective's size, times the factor by which nccl-tests turns its bandwidth into that of a rank's link.

    The size is that of the largest among its arguments and its result: what is gathered, or what is scattered.
    """
    size = max(sum(one.nbytes for one in flatten(value) if isinstance(one, Tensor)) for value in values)
    name, others = name.replace("_", ""), (ranks - 1) / ranks
    if name.startswith("allreduce"):
        return 2 * others * size
    if "gather" in name or "scatter" in name or name.startswith("alltoall"):
        return others * size
    return size if name in ("broadcast", "reduce", "send") else 0.0


def bytes_moved(call: Call, rule: Rule, created: list[Tensor], written: Collection[str]) -> int:
    """Each input read once and each result written once. `created` are the outputs that alias no input."""
    if rule.check is Check.UNINITIALISED or call.operator.reshapes_in_place:
        return 0
    total = output = sum(map(distinct_bytes, created))
    inner = rule.operator_call(call) if rule.operator_call else call
    by_name = _shares_touched(inner, created) if inner.operator.name.startswith("aten.") else {}
    shares = {id(tensor): by_name[name] for name, tensor in inner.leaves(Tensor) if name in by_name}
    for name, tensor in call.leaves(Tensor):
        size = int(distinct_bytes(tensor) * min(shares.get(id(tensor), 1), 1))
        if name not in rule.unread:
            total += min(size, output) if name in rule.gathered else size
        if name in written:
            total += size
    return total


def avoidable_bytes(call: Call, rule: Rule, written: Collection[str]) -> int:
    """At most this many of `bytes_moved` can be skipped by a kernel that looks at its values.

    It need not store what is unchanged, read what a mask leaves out or an index repeats, or go on once `any` is true.
    Of a custom operator nothing is known, but that it writes its results.
    """
    tensors = list(call.leaves(Tensor))
    masked = any(tensor.dtype is torch.bool for _, tensor in tensors)
    selective = masked or rule.general or call.operator.base_name in _STOPS_EARLY
    total = 0
    for name, tensor in tensors:
        skips_read = name not in rule.unread and (selective or name in rule.gathered)
        total += distinct_bytes(tensor) * (skips_read + (name in written))
    return total


def _shares_touched(call: Call, created: list[Tensor]) -> dict[str, float]:
    """The inputs of which an operator needs only a part. Counted whole, they put a good kernel under the floor."""
    name = call.operator.base_name
    if name in ("convolution", "convolution_backward"):
        for_input, for_weight = (call.get("output_mask") or [True, True])[:2]
        taps = call["weight"].shape[2:]
        windows = 1.0 if call["transposed"] else _under_windows(taps, call["stride"], len(taps))
        return {"input": windows * for_weight, "weight": for_input}
    if pool := re.fullmatch(r"(?:avg|max)_pool(\d)d(?:_with_indices)?", name):
        return {"self": _under_windows(call["kernel_size"], call["stride"] or call["kernel_size"], int(pool[1]))}
    if name == "upsample_bilinear2d":  # Each result reads four pixels.
        source = "self" if "self" in call else "input"
        return {source: 4 * created[0].numel() / max(call[source].numel(), 1)}
    if name in ("_embedding_bag", "_embedding_bag_forward_only"):
        return {"weight": call["indices"].numel() / max(len(call["weight"]), 1)}
    if _IN_PLACE_BY_INDEX.fullmatch(name):
        picked = call["index" if "scatter" in name else "values" if "put" in name else "source"]
        return {"self": picked.numel() / max(call["self"].numel(), 1)}
    return {}


def _under_windows(sizes: int | Sequence[int], strides: int | Sequence[int], axes: int) -> float:
    """The share of an image that lies under some window. One number stands for all axes."""
    sizes, strides = ([given] if isinstance(given, int) else list(given) for given in (sizes, strides))
    return math.prod(min(sizes[at % len(sizes)] / strides[at % len(strides)], 1) for at in range(axes))
