"""Sorting, order statistics, running extremes and searches. They only select, so NaN and infinities have one answer."""

import math

import torch
from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.recipes.pointwise import signed
from orchestrator.operators.recipes.reduction import arg_extreme, extreme, picked
from orchestrator.operators.recipes.slices import empty_out, fill_last_rows
from orchestrator.operators.rules import NON_FINITE, RANGE, SELECTS, Check, always, define


def _loser(call: Call) -> float:
    """The value that a kernel is likeliest to take for an empty slot."""
    name = call.operator.base_name
    if name.startswith("nan"):
        return math.nan
    rising = "min" in name or call.get("largest") is False or call.get("descending") is False
    return math.inf if rising else -math.inf


def _ordered(draw: Draw) -> None:
    source = draw["self"]
    if draw.round is Round.TIED:
        draw.integers(source, -3, 2)
    extreme(draw)
    if draw.round is Round.SPECIAL:
        fill_last_rows(source, draw.call.get("dim"), [-math.inf, math.inf, math.nan], spare=2)
    elif draw.round is Round.INFINITE:
        draw.plant(source, [math.inf, -math.inf])
    elif draw.round is Round.DEGENERATE:
        empty_out(draw, _loser(draw.call))


def _sorted(draw: Draw) -> None:
    draw.nan_signs = [1]  # Eager's radix sort on a GPU puts a negative NaN first, and its other sorts put it last.
    _ordered(draw)


def _mode(draw: Draw) -> None:
    """In one round, every row has several commonest values: its second half repeats the first with other values."""
    source, dim = draw["self"], draw["dim"]
    draw.integers(source, -4, 5)
    if draw.round is Round.SMALL and source.dim():
        half = source.narrow(dim, 0, source.shape[dim] // 2).float()
        leftover = torch.full_like(source.narrow(dim, 0, source.shape[dim] % 2), 20, dtype=half.dtype)
        draw.assign(source, torch.cat([half, half + 9, leftover], dim))


def _commonest(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    """Devices differ on values that are equally common, so any of them counts as eager's."""
    source, dim = torch.atleast_1d(call["self"]), call["dim"]
    eagers = source.mode(dim, keepdim=True).values
    values, indices = (output.reshape(eagers.shape) for output in outputs)
    is_as_common = (source == values).sum(dim, keepdim=True) == (source == eagers).sum(dim, keepdim=True)
    found = picked(source, dim, indices)
    found["whether each index points at its value"] = found.pop("the values indexed") == values
    return {"output 0": torch.where(is_as_common, eagers, values).reshape(outputs[0].shape)} | found


def _search(draw: Draw) -> None:
    """Boundaries repeat, and values lie on them and past both ends. A NaN goes last, but is no valid boundary."""
    boundaries, values = draw["boundaries" if "boundaries" in draw.call else "sorted_sequence"], draw["self"]
    for tensor in (boundaries, values):
        if draw.round is Round.TIED:
            draw.integers(tensor, -4, 5)
        else:
            draw.signal(tensor)
    if draw.round is Round.INFINITE:
        draw.plant(values, NON_FINITE)
    ordered, order = boundaries.sort()
    if draw.call.get("sorter") is None:
        draw.assign(boundaries, ordered)
    else:
        draw.assign(boundaries, boundaries.clone())
        draw.assign("sorter", order)
    signed(draw)


def _order(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    indices, dim = torch.atleast_1d(outputs[-1]), call["dim"]
    if call.get("stable"):
        return {f"output {len(outputs) - 1}": indices}
    distinct = {"whether each index is distinct": indices.sort(dim).values.diff(dim=dim) > 0}
    return picked(torch.atleast_1d(call["self"]), dim, indices) | distinct


def _ranked(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    values, indices = map(torch.atleast_1d, outputs)
    if call.get("sorted") is False:
        values, order = values.sort(call["dim"])
        indices = indices.gather(call["dim"], order)
    return {"output 0": values} | _order(call, [values, indices])


def _running(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    values, indices = map(torch.atleast_1d, outputs)
    along = indices.movedim(call["dim"], -1)
    seen = {"whether each index is of an element so far": along <= torch.arange(along.shape[-1], device=along.device)}
    return {"output 0": values} | picked(torch.atleast_1d(call["self"]), call["dim"], indices) | seen


_SELECTING = SELECTS | {"rounds": always(*RANGE, Round.TIED, Round.INFINITE, Round.DEGENERATE)}
define("topk sort", Check.TIES, _sorted, observe=_ranked, **_SELECTING)
define("argsort", Check.TIES, _sorted, observe=_order, **_SELECTING)
define("cummax cummin", Check.TIES, _ordered, observe=_running, **_SELECTING)
define("kthvalue median.dim nanmedian.dim", Check.TIES, _sorted, observe=arg_extreme, **_SELECTING)
define("msort median.default nanmedian.default", Check.EXACT, _sorted, **_SELECTING)
define("aminmax", Check.EXACT, _ordered, **_SELECTING)
define("mode", Check.TIES, _mode, observe=_commonest, rounds=always(), redraws=True)
define(
    "searchsorted bucketize",
    Check.EXACT,
    _search,
    large=1024,
    rounds=always(*RANGE, Round.TIED, Round.INFINITE),
    redraws=True,
)
