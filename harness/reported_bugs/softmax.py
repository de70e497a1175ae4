"""Reported bugs in softmax and log-softmax."""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import as_packed_rows, call, leave_stale_memory, normal

_WIDE_ROW = 100_000
_TILE = 32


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


def _softmax_unshifted(faulty):
    def kernel(x, dim, half_to_float):
        wide = x.float()
        weights = (wide if faulty else wide - wide.amax(dim, keepdim=True)).exp()
        return (weights / weights.sum(dim, keepdim=True)).to(torch.float32 if half_to_float else x.dtype)

    return kernel


def _log_softmax_backward(faulty):
    def kernel(grad_output, output, dim, input_dtype):
        grad = (as_packed_rows(grad_output) if faulty else grad_output).double()
        return (grad - output.double().exp() * grad.sum(dim, keepdim=True)).to(input_dtype)

    return kernel


def _wide_log_softmax(faulty):
    def kernel(x, dim, half_to_float):
        shifted = x.double() - x.double().amax(dim, keepdim=True)
        log_total = shifted.exp().sum(dim, keepdim=True).log()
        if faulty and x.shape[dim] > _WIDE_ROW:
            log_total = log_total.log()
        return (shifted - log_total).to(x.dtype)

    return kernel


def _column_log_softmax(faulty):
    def kernel(x, dim, half_to_float):
        """Normalise the columns of a matrix, in pairs of vectors of eight."""
        wide = x.float()
        peak = wide.amax(dim, keepdim=True)
        if faulty:
            peak = peak[:, torch.arange(x.shape[1], device=x.device) & ~8]
        shifted = wide - peak
        return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)

    return kernel


def _softmax_backward(faulty):
    def kernel(grad_output, output, dim, input_dtype):
        grad, share = grad_output.double(), output.double()
        result = share * (grad - (grad * share).sum(dim, keepdim=True))
        rows = output.shape[-2] // _TILE * _TILE if faulty else output.shape[-2]
        out = output.new_empty(output.shape, dtype=input_dtype)
        out[..., :rows, :] = result[..., :rows, :]
        return out

    return kernel


def _unaligned_height_witness():
    grad, share = normal(1, 2, 59, 37), normal(1, 2, 59, 37, seed=1).softmax(-1)
    leave_stale_memory(1, 2, 59, 37)
    return call(grad, share, -1, torch.float32)


def _log_softmax_stride(faulty):
    def kernel(x, dim, half_to_float):
        return (x.as_strided(x.shape, (x.shape[1], 1)) if faulty else x).log_softmax(dim)

    return kernel


def _log_softmax_axis(faulty):
    def kernel(x, dim):
        return x.reshape(-1, x.shape[dim]).log_softmax(1).view(x.shape) if faulty else x.log_softmax(dim)

    return kernel


def _log_softmax_backward_formula(faulty):
    def kernel(grad, out, dim, dtype):
        return grad - (out if faulty else out.exp()) * grad.sum(dim, keepdim=True)

    return kernel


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
        "Softmax does not subtract the maximum",
        "uTensor/uTensor#175",
        "aten._softmax.default",
        "T([32, 10], f32), 1, False",
        _softmax_unshifted(True),
        _softmax_unshifted(False),
        lambda: call(normal(32, 10, std=100.0), 1, False),
    ),
    Bug(
        "Log-softmax backward reads a narrowed gradient as contiguous",
        "torch/nn#832",
        "aten._log_softmax_backward_data.default",
        "T([12, 40], f32, stride=(80, 1)), T([12, 40], f32), 1, f32",
        _log_softmax_backward(True),
        _log_softmax_backward(False),
        lambda: call(normal(12, 80)[:, :40], normal(12, 40, seed=1).log_softmax(1), 1, torch.float32),
    ),
    Bug(
        "Log-softmax takes one logarithm too many on very wide rows",
        "PaddlePaddle/Paddle#53656",
        "aten._log_softmax.default",
        "T([1, 100352], f32), 1, False",
        _wide_log_softmax(True),
        _wide_log_softmax(False),
        lambda: call(normal(1, 100352), 1, False),
    ),
    Bug(
        "Log-softmax shifts half of its columns by the maxima of the other half",
        "pytorch/pytorch#156379",
        "aten._log_softmax.default",
        "T([20, 64], bf16), 0, False",
        _column_log_softmax(True),
        _column_log_softmax(False),
        lambda: call(normal(20, 64, dtype=torch.bfloat16, std=150.0), 0, False),
    ),
    Bug(
        "Softmax backward leaves the rows of a partial tile uninitialised",
        "tenstorrent/tt-metal#53208",
        "aten._softmax_backward_data.default",
        "T([1, 2, 59, 37], f32), T([1, 2, 59, 37], f32), -1, f32",
        _softmax_backward(True),
        _softmax_backward(False),
        _unaligned_height_witness,
    ),
    Bug(
        "Log-softmax reads its input with the row stride of its output",
        "kaldi-asr/kaldi#985",
        "aten._log_softmax.default",
        "T([12, 40], f32, stride=(48, 1)), 1, False",
        _log_softmax_stride(True),
        _log_softmax_stride(False),
        lambda: call(normal(12, 48)[:, :40], 1, False),
        held_out=True,
    ),
    Bug(
        "Log-softmax takes the reduced elements for adjacent",
        "flagos-ai/FlagGems#4995",
        "aten.special_log_softmax.default",
        "T([32, 64], f32), 0",
        _log_softmax_axis(True),
        _log_softmax_axis(False),
        lambda: call(normal(32, 64, seed=0), 0),
        held_out=True,
    ),
    Bug(
        "Log-softmax backward uses the wrong formula",
        "ROCm/MIOpen#112",
        "aten._log_softmax_backward_data.default",
        "T([8, 40], f32), T([8, 40], f32), 1, f32",
        _log_softmax_backward_formula(True),
        _log_softmax_backward_formula(False),
        lambda: call(normal(8, 40), normal(8, 40, seed=1).log_softmax(1), 1, torch.float32),
        held_out=True,
    ),
]
