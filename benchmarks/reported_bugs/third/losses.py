"""Bugs in softmaxes and losses."""

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, leave_stale_memory, normal

_WIDE_ROW = 100_000
_TILE = 32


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


def _reduce(losses, reduction):
    return (losses, losses.mean(), losses.sum())[reduction]


def _huber(faulty):
    def kernel(x, target, reduction=1, delta=1.0):
        gap = x.double() - target.double()
        near = (gap if faulty else gap.abs()) < delta
        return _reduce(torch.where(near, gap * gap / 2, delta * (gap.abs() - delta / 2)), reduction).to(x.dtype)

    return kernel


def _nll_backward(faulty):
    def kernel(grad_output, x, target, weight, reduction, ignore_index, total_weight):
        """Differentiate an unreduced loss without class weights."""
        kept = target != ignore_index
        incoming = grad_output[:1] if faulty else grad_output
        picked = torch.where(kept, -incoming, 0)
        return x.new_zeros(x.shape).scatter(1, (target * kept)[:, None], picked[:, None])

    return kernel


BUGS = [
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
        "Huber loss compares the signed difference with its threshold",
        "BobMcDear/attorch#13",
        "aten.huber_loss.default",
        "T([16, 60], f32), T([16, 60], f32), 1, 1.0",
        _huber(True),
        _huber(False),
        lambda: call(normal(16, 60), normal(16, 60, seed=1), 1, 1.0),
    ),
    Bug(
        "An unreduced loss scales every row by the first incoming gradient",
        "linkedin/Liger-Kernel#968",
        "aten.nll_loss_backward.default",
        "T([8], f32), T([8, 15], f32), T([8], i64), None, 0, -100, T([], f32)",
        _nll_backward(True),
        _nll_backward(False),
        lambda: call(normal(8), normal(8, 15, seed=1), integers(0, 15, 8), None, 0, -100, torch.tensor(0.0)),
    ),
]
