"""Bugs in softmax, losses and attention."""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, normal

_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_MEAN = 1


@triton.jit
def _softmax_rows(source, target, width: tl.constexpr, block: tl.constexpr, faulty: tl.constexpr):
    row = tl.program_id(0) * width
    peak = tl.full([1], float("-inf"), tl.float32)
    total = tl.zeros([1], tl.float32)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(source + row + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x, 0))
        shift = new_peak
        if not faulty:
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift), 0)
        peak = new_peak
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(source + row + columns, mask=columns < width, other=0.0).to(tl.float32)
        tl.store(target + row + columns, tl.exp(x - peak) / total, mask=columns < width)


def _softmax(faulty):
    def kernel(x, dim, half_to_float):
        rows = x.movedim(dim, -1).contiguous()
        out = torch.empty_like(rows, dtype=torch.float32 if half_to_float else x.dtype)
        _softmax_rows[(rows.numel() // rows.shape[-1],)](rows, out, rows.shape[-1], 256, faulty)
        return out.movedim(-1, dim)

    return kernel


def _softmax_witness():
    logits = normal(4, 1000)
    return call(logits.masked_fill(logits < logits.topk(2).values[:, -1:], -math.inf), 1, False)


def _log_softmax(faulty):
    def kernel(x, dim, half_to_float):
        # Each of 256 lanes takes four neighbours at a time. A short row leaves some lanes with nothing.
        rows = x.movedim(dim, -1).float()
        padded = functional.pad(rows, (0, -rows.shape[-1] % 1024), value=-math.inf)
        lanes = padded.unflatten(-1, (-1, 256, 4)).transpose(-3, -2).flatten(-2)
        lane_peak = lanes.amax(-1, keepdim=True)
        shift = lane_peak if faulty else lane_peak.masked_fill(lane_peak == -math.inf, 0)
        lane_total = (lanes - shift).exp().sum(-1)
        peak = rows.amax(-1, keepdim=True)
        total = (lane_total * (lane_peak.squeeze(-1) - peak).exp()).sum(-1, keepdim=True)
        return (rows - peak - total.log()).movedim(-1, dim).to(torch.float32 if half_to_float else x.dtype)

    return kernel


def _row_weights(x, classes, weight):
    return x.new_ones(classes.shape, dtype=torch.float64) if weight is None else weight.double()[classes]


def _nll_loss(faulty):
    def kernel(x, target, weight, reduction, ignore_index):
        kept = target != ignore_index
        classes = torch.where(kept, target, 0)
        weights = _row_weights(x, classes, weight)
        losses = torch.where(kept, -x.double().gather(1, classes[:, None])[:, 0] * weights, 0)
        if reduction == 0:
            return losses.to(x.dtype), x.new_zeros(())
        total = (weights * kept).sum()
        divisor = (weights.sum() if faulty else total) if reduction == _MEAN else 1
        return (losses.sum() / divisor).to(x.dtype), total.to(x.dtype)

    return kernel


def _nll_loss_witness():
    target = integers(0, 50, 64)
    target[40:] = -100
    return call(normal(64, 50).log_softmax(1), target, None, _MEAN, -100)


def _nll_loss_backward(faulty):
    def kernel(grad_output, x, target, weight, reduction, ignore_index, total_weight):
        kept = target >= 0 if faulty else target != ignore_index
        classes = torch.where(kept, target, 0)
        grad = -grad_output.double() * _row_weights(x, classes, weight)
        if reduction == _MEAN:
            grad = grad / total_weight.double()
        return torch.zeros_like(x).scatter(1, classes[:, None], torch.where(kept, grad, 0).to(x.dtype)[:, None])

    return kernel


def _nll_loss_backward_witness():
    target = integers(0, 100, 16)
    target[0] = 1
    total = (target != 1).sum().float()
    return call(torch.tensor(1.0), normal(16, 100).log_softmax(1), target, None, _MEAN, 1, total)


def _attention(*, shifted_diagonal=False, divides_empty_rows=False):
    def kernel(query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        scores = query.double() @ key.double().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if attn_mask is not None:
            scores = scores + attn_mask
        if is_causal:
            queries, keys = scores.shape[-2:]
            seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
            scores = scores.masked_fill(~seen.tril(keys - queries if shifted_diagonal else 0), -math.inf)
        peak = scores.amax(-1, keepdim=True)
        peak = peak.masked_fill(peak == -math.inf, 0)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        safe_total = total.masked_fill(total == 0, 1)
        out = weights @ value.double() / (total if divides_empty_rows else safe_total)
        return out.to(query.dtype), (peak + safe_total.log())[..., 0].float()

    return kernel


def _attention_inputs(queries, keys):
    return normal(2, 2, queries, 32), normal(2, 2, keys, 32, seed=1), normal(2, 2, keys, 32, seed=2)


def _left_padded_witness():
    mask = torch.zeros(2, 1, 40, 40)
    mask[0, :, :, :6] = -math.inf
    return call(*_attention_inputs(40, 40), 0.0, True, attn_mask=mask)


BUGS = [
    Bug(
        "Online softmax gives NaN when a row starts with a masked block",
        "flashinfer-ai/flashinfer#1178",
        "aten._softmax.default",
        "T([4, 1000], f32), 1, False",
        _softmax(True),
        _softmax(False),
        _softmax_witness,
    ),
    Bug(
        "Idle lanes poison the log-softmax of a short row",
        "gabrieldemarmiesse/torch-mojo-backend#319",
        "aten._log_softmax.default",
        "T([8, 300], f32), 1, False",
        _log_softmax(True),
        _log_softmax(False),
        lambda: call(normal(8, 300), 1, False),
    ),
    Bug(
        "A mean loss counts ignored targets",
        "ROCm/TransformerEngine#336",
        "aten.nll_loss_forward.default",
        "T([64, 50], f32), T([64], i64), None, 1, -100",
        _nll_loss(True),
        _nll_loss(False),
        _nll_loss_witness,
    ),
    Bug(
        "An ignored class still gets a gradient",
        "PaddlePaddle/Paddle#28622",
        "aten.nll_loss_backward.default",
        "T([], f32), T([16, 100], f32), T([16], i64), None, 1, 1, T([], f32)",
        _nll_loss_backward(True),
        _nll_loss_backward(False),
        _nll_loss_backward_witness,
    ),
    Bug(
        "The causal mask starts from the wrong corner for unequal lengths",
        "thu-ml/SageAttention#372",
        _ATTENTION,
        "T([2, 2, 16, 32], f32), T([2, 2, 48, 32], f32), T([2, 2, 48, 32], f32), 0.0, True",
        _attention(shifted_diagonal=True),
        _attention(),
        lambda: call(*_attention_inputs(16, 48), 0.0, True),
        "cpu",
    ),
    Bug(
        "Attention divides zero by zero on a fully masked row",
        "huggingface/candle#3625",
        _ATTENTION,
        "((T([2, 2, 40, 32], f32), T([2, 2, 40, 32], f32), T([2, 2, 40, 32], f32), 0.0, True), "
        "{'attn_mask': T([2, 1, 40, 40], f32)})",
        _attention(divides_empty_rows=True),
        _attention(),
        _left_padded_witness,
        "cpu",
    ),
]
