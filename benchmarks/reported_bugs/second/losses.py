"""Bugs in softmax and in losses."""

import math

import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.second.layout import as_packed_rows
from benchmarks.reported_bugs.values import call, integers, normal

_NONE, _MEAN = 0, 1


def _softmax(faulty):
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


def _binary_cross_entropy(faulty):
    def kernel(x, target, weight=None, reduction=_MEAN):
        floor = -math.inf if faulty else -100.0
        wide, wanted = x.double(), target.double()
        loss = (wanted - 1) * (-wide).log1p().clamp_min(floor) - wanted * wide.log().clamp_min(floor)
        if weight is not None:
            loss = loss * weight
        if reduction != _NONE:
            loss = loss.mean() if reduction == _MEAN else loss.sum()
        return loss.to(x.dtype)

    return kernel


def _saturated_witness():
    logits = normal(64, 10, std=10.0)
    return call(logits.sigmoid(), (logits > 0).float())


def _smooth_l1_backward(faulty):
    def kernel(grad_output, x, target, reduction, beta):
        slope = ((x.double() - target.double()) / beta).clamp(-1, 1)
        if reduction == _MEAN:
            slope = slope / x.numel()
        return (slope if faulty else slope * grad_output.double()).to(x.dtype)

    return kernel


@triton.jit
def _spread_row_gradient(grad, target, out, grad_stride, classes, ignored, lanes: tl.constexpr):
    row = tl.program_id(0)
    column = tl.arange(0, lanes)
    label = tl.load(target + row)
    upstream = tl.load(grad + row * grad_stride)
    chosen = (column == label) & (label != ignored)
    tl.store(out + row * classes + column, tl.where(chosen, -upstream, 0.0), mask=column < classes)


def _nll_backward(faulty):
    def kernel(grad_output, x, target, weight, reduction, ignore_index, total_weight):
        """Differentiate an unweighted loss that was not reduced."""
        rows, classes = x.shape
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        stride = 1 if faulty else grad_output.stride(0)
        lanes = triton.next_power_of_2(classes)
        _spread_row_gradient[(rows,)](grad_output, target.contiguous(), out, stride, classes, ignore_index, lanes)
        return out

    return kernel


def _broadcast_witness():
    """Expand the first element of a larger buffer, so that what lies behind it is known."""
    grad = normal(16)[:1].expand(16)
    return call(grad, normal(16, 50).log_softmax(1), integers(0, 50, 16), None, _NONE, -100, torch.tensor(0.0))


BUGS = [
    Bug(
        "Softmax does not subtract the maximum",
        "uTensor/uTensor#175",
        "aten._softmax.default",
        "T([32, 10], f32), 1, False",
        _softmax(True),
        _softmax(False),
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
        "Binary cross-entropy multiplies zero by the logarithm of zero",
        "tiny-dnn/tiny-dnn#410",
        "aten.binary_cross_entropy.default",
        "T([64, 10], f32), T([64, 10], f32)",
        _binary_cross_entropy(True),
        _binary_cross_entropy(False),
        _saturated_witness,
    ),
    Bug(
        "Smooth L1 backward ignores the incoming gradient",
        "pytorch/pytorch#94226",
        "aten.smooth_l1_loss_backward.default",
        "T([], f32), T([50, 4], f32), T([50, 4], f32), 1, 1.0",
        _smooth_l1_backward(True),
        _smooth_l1_backward(False),
        lambda: call(torch.tensor(0.25), normal(50, 4), normal(50, 4, seed=1), 1, 1.0),
    ),
    Bug(
        "A loss backward reads past a broadcast gradient",
        "ROCm/TransformerEngine#623",
        "aten.nll_loss_backward.default",
        "T([16], f32, stride=(0,)), T([16, 50], f32), T([16], i64), None, 0, -100, T([], f32)",
        _nll_backward(True),
        _nll_backward(False),
        _broadcast_witness,
    ),
]
