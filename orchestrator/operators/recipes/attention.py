"""Fused attention, in its CPU, flash, efficient and cuDNN forms."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round, overlaps
from orchestrator.operators.operator import parameters_of
from orchestrator.operators.rules import RANGE, Check, always, define
from orchestrator.platform import torch_compat

_KEY_SHIFT = 4.0
_SUNKEN_QUERY = -(2.0**15)  # It fits f16, and its logits stay above the -1e6 that sound kernels mask with.


def _scale(call: Call) -> float:
    return call["query"].shape[-1] ** -0.5 if call["scale"] is None else call["scale"]


def _mask(call: Call) -> Tensor | None:
    return call.get("attn_bias" if "attn_bias" in call else "attn_mask")


def _can_sink_a_row(call: Call) -> bool:
    """A mask would be rounded away beside such logits, and so would a backward pass's log-sum-exp."""
    query, name = call["query"], call.operator.base_name
    plain = _mask(call) is None and "backward" not in name and "cudnn" not in name
    return plain and query.numel() > query.shape[-1] and not overlaps(query) and 0 < _scale(call) <= 1


def _shift_logits(draw: Draw) -> None:
    """Moves each row's logits to about 256 and 128, or to -128 and -256, with one level for each half of the keys.

    Scaling up the queries instead would make the result hang on each rounding. Here the shifts come from two features
    that many keys share, so an error in them cancels, and the others are multiples of 1/8, whose products add exactly.
    """
    query, key, scale = draw["query"], draw["key"], _scale(draw.call)
    if query.shape[-1] < 2 or not 2.0**-10 < abs(scale) < 16:
        return
    queries, keys = ((tensor * 8).round() / 8 for tensor in (query, key))
    for feature, shift in enumerate((192, 64)):
        queries[..., feature] = torch.where(query[..., feature] < 0, -1.0, 1.0) * round(shift / scale / _KEY_SHIFT)
    keys[..., :2] = _KEY_SHIFT
    keys[..., : key.shape[-2] // 2, 1] = -_KEY_SHIFT
    if _can_sink_a_row(draw.call):
        # This row's logits lie below a stand-in for -inf such as -5e4. They are all equal, so they all round alike.
        last = queries[(-1,) * (query.dim() - 1)].zero_()
        last[0] = _SUNKEN_QUERY
    draw.assign(query, queries)
    draw.assign(key, keys)


def _attention(draw: Draw) -> None:
    for name in ("query", "key"):
        draw.normal(name)
    if draw.round is Round.LOGITS:
        _shift_logits(draw)


def _attention_forward(draw: Draw) -> None:
    _attention(draw)
    mask = _mask(draw.call)
    if mask is not None and draw.round in (*RANGE, Round.LOGITS):
        draw.normal(mask)
        if draw.round is Round.LOGITS and mask.is_floating_point() and mask.stride(-1) and not draw["is_causal"]:
            padded = mask.clone()  # As by padding on the left: a running maximum stays -inf for whole blocks.
            padded[..., : mask.shape[-1] * 3 // 4] = -math.inf
            draw.assign(mask, padded)
        _mask_a_row(draw)


def _mask_a_row(draw: Draw) -> None:
    """A query that sees no key gives zeros, and no gradient. cuDNN does not promise that, so its form has none."""
    mask = _mask(draw.call)
    if draw.round is not Round.LOGITS or mask is None or "cudnn" in draw.call.operator.base_name:
        return
    has_others = any(size > 1 and step for size, step in zip(mask.shape[:-1], mask.stride(), strict=False))
    if mask.is_floating_point() and mask.numel() and has_others:
        masked = mask.clone(memory_format=torch.contiguous_format)
        masked[(0,) * (mask.dim() - 1)] = -math.inf
        draw.assign(mask, masked)


def _attention_backward(draw: Draw) -> None:
    """Runs the forward operator, and hands its outputs to the parameters of the same names."""
    call = draw.call
    forward = getattr(torch.ops.aten, call.operator.base_name.removesuffix("_backward")).default
    _attention(draw)
    for name in ("value", "attn_bias", "attn_mask"):
        draw.normal(call.get(name))
    _mask_a_row(draw)
    given = {name: call[name] for name in parameters_of(forward) if name in call}
    if "compute_log_sumexp" in parameters_of(forward):
        given["compute_log_sumexp"] = True
    names = ["out", "logsumexp", *(result.name for result in torch_compat.schema_of(forward).returns[2:])]
    for name, value in zip(names, forward(**given), strict=True):
        if isinstance(call.get(name), Tensor) and isinstance(value, Tensor) and value.numel() == call[name].numel():
            draw.assign(name, value.nan_to_num() if name == "logsumexp" else value)  # its padding is uninitialised


def _attention_flops(call: Call, outputs: list[Tensor]) -> int:
    products = 5 if "grad_out" in call or "grad_out_" in call else 2
    flops = 2 * products * call["query"].numel() * call["key"].shape[-2]
    return flops // 2 if call["is_causal"] else flops


def _unspecified(call: Call) -> list[int]:
    """Past the output and its log-sum-exp come sizes and random-number state."""
    return [*([1] if call.get("compute_log_sumexp") is False else []), *range(2, 9)]


def _rows_of(call: Call, logsumexp: Tensor) -> Tensor:
    """As [batch, heads, queries]. The efficient form has uninitialised padding, and cuDNN's one more dimension."""
    return logsumexp.flatten(2)[..., : call["query"].shape[-2]]


def _with_logsumexp(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    """It is stored in f32, and is only as precise as the inputs. The forms differ on a row that sees no key."""
    found = {"output 0": outputs[0]}
    if len(outputs) > 1 and outputs[1].dim() > 2:
        rows = _rows_of(call, outputs[1])
        if (mask := _mask(call)) is not None and mask.is_floating_point() and mask.numel():
            rows = rows.masked_fill(mask.amax(-1) == -math.inf, 0)
        found["output 1 (the log-sum-exp)"] = rows.masked_fill(rows.isinf(), 0).to(outputs[0].dtype)
    return found


def _per_query_head(call: Call, name: str) -> Tensor:
    return call[name].repeat_interleave(call["query"].shape[1] // call[name].shape[1], 1)


def _logits(call: Call, batch: int) -> Tensor:
    logits = call["query"][batch] @ _per_query_head(call, "key")[batch].mT * _scale(call)  # [heads, queries, keys]
    if (mask := _mask(call)) is not None:
        logits += mask.expand(len(call["query"]), *logits.shape)[batch]
    if call["is_causal"]:
        queries, keys = logits.shape[-2:]
        # CUDA's flash form aligns the diagonal with the last key, and the others with the first.
        from_end = call.operator.base_name.removesuffix("_backward").endswith("flash_attention")
        hidden = torch.ones(queries, keys, dtype=torch.bool, device=logits.device).triu(1 + from_end * (keys - queries))
        logits.masked_fill_(hidden, -math.inf)
    return logits


def _forward_formula(call: Call) -> tuple[Tensor, Tensor]:
    outputs, sums = [], []
    for batch, value in enumerate(_per_query_head(call, "value")):
        logits = _logits(call, batch)
        weights = (logits - logits.amax(-1, keepdim=True)).exp_()
        outputs.append((weights @ value / weights.sum(-1, keepdim=True)).nan_to_num_(0.0))
        sums.append(logits.logsumexp(-1).nan_to_num_(math.nan, math.inf, 0.0))
    return torch.stack(outputs), torch.stack(sums)


def _backward_formula(call: Call) -> tuple[Tensor, ...]:
    key, value = (_per_query_head(call, name) for name in ("key", "value"))
    grads: list[tuple[Tensor, ...]] = []
    for batch, grad in enumerate(call["grad_out" if "grad_out" in call else "grad_out_"]):
        weights = (_logits(call, batch) - _rows_of(call, call["logsumexp"])[batch, ..., None]).exp_()
        slopes = weights * (grad @ value[batch].mT - (grad * call["out"][batch]).sum(-1, keepdim=True)) * _scale(call)
        shared = (slopes.mT @ call["query"][batch], weights.mT @ grad)
        grads.append((slopes @ key[batch], *(part.unflatten(0, (call["key"].shape[1], -1)).sum(1) for part in shared)))
    return tuple(map(torch.stack, zip(*grads, strict=True)))


_FORWARD: dict[str, Any] = {"formula": _forward_formula, "ignored": _unspecified, "observe": _with_logsumexp}
for _kind in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu"):
    _name, _rounds = f"_scaled_dot_product_{_kind}", always(*RANGE, Round.LOGITS)
    _define = partial(define, rounds=_rounds, misreads_wide=_kind == "cudnn_attention", flops=_attention_flops)
    _define(_name, Check.SUMMED, _attention_forward, **_FORWARD)
    _define(f"{_name}_backward", Check.SUMMED, _attention_backward, formula=_backward_formula)
