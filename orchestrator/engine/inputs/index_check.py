"""Raises, before an operator runs, where its GPU kernel would hit a device-side assert that ends the process."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.engine.inputs.dataflow import by_name, name_of
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload


class IndexCheck(OperatorObserver):
    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if not op.is_view:
            checked_indices(op, by_name(op, args, kwargs))
        return op(*args, **kwargs)


def checked_indices(op: OpOverload, named: dict[str, Any]) -> list[tuple[Tensor, int]]:
    """Each tensor of indices that an operator takes, with the size that it indexes."""
    if op.namespace != "aten":
        return []
    require_valid_values(op, named)
    lookups = list(_lookups(name_of(op), named))
    may_wrap = isinstance(named.get("indices"), list | tuple)
    for index, size in lookups:
        live = index[index != named["ignore_index"]] if "ignore_index" in named else index
        if ((live >= size) | (live < (-size if may_wrap else 0))).any():
            raise IndexError("an index is out of range")
    return lookups


def _lookups(name: str, named: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    source = named.get("self")
    if "embedding" in name and ("weight" in named or "num_weights" in named):
        yield named["indices"], named.get("num_weights") or len(named["weight"])
    elif not isinstance(source, Tensor):
        return
    elif isinstance(named.get("indices"), list | tuple):
        dim = 0
        for index in named["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, source.shape[dim]
            dim += index.dim() if is_mask else 1
    elif isinstance(named.get("index"), Tensor):
        yield named["index"], source.shape[named["dim"]] if "dim" in named and source.dim() else source.numel()
    elif name.startswith(("nll_loss", "multi_margin_loss")):
        yield named["target"], source.shape[min(1, source.dim() - 1)]
    elif name.startswith("max_unpool"):
        yield named["indices"], math.prod(named["output_size"])


def require_valid_values(op: OpOverload, named: dict[str, Any]) -> None:
    """The host raises on these too, where a GPU asserts or gives any value."""
    name, first = name_of(op), named.get("self", named.get("repeats"))
    if not isinstance(first, Tensor):
        return
    is_valid: Any = True
    if name == "repeat_interleave":
        is_valid = (first >= 0).all() and named.get("output_size") in (None, int(first.sum()))
    elif name in ("remainder", "fmod", "floor_divide") or named.get("rounding_mode"):
        is_valid = not isinstance(other := named["other"], Tensor) or other.is_floating_point() or other.all()
    elif name == "multinomial":
        is_valid = (first >= 0).all() and (first.sum(-1) > 0).all()
    elif name == "binary_cross_entropy":
        is_valid = all(((one >= 0) & (one <= 1)).all() for one in (first, named["target"]))
    elif op is torch.ops.aten.bernoulli.default or (name == "bernoulli" and isinstance(named.get("p"), Tensor)):
        is_valid = (((chance := named.get("p", first)) >= 0) & (chance <= 1)).all()
    elif name == "masked_scatter":
        is_valid = named["mask"].expand_as(first).sum() <= named["source"].numel()
    elif name == "multilabel_margin_loss_forward":
        is_valid = (named["target"] < first.shape[-1]).all()
    elif name == "_assert_async":
        is_valid = first.all()
    if not is_valid:
        raise ValueError(f"{name} cannot take these values")
