"""Reported bugs in losses."""

import math

import torch
import triton
import triton.language as tl

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, integers, normal

_NONE, _MEAN = 0, 1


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


def _reduce(losses, reduction):
    return (losses, losses.mean(), losses.sum())[reduction]


def _huber(faulty):
    def kernel(x, target, reduction=1, delta=1.0):
        gap = x.double() - target.double()
        near = (gap if faulty else gap.abs()) < delta
        return _reduce(torch.where(near, gap * gap / 2, delta * (gap.abs() - delta / 2)), reduction).to(x.dtype)

    return kernel


def _nll_backward_unreduced(faulty):
    def kernel(grad_output, x, target, weight, reduction, ignore_index, total_weight):
        """Differentiate an unreduced loss without class weights."""
        kept = target != ignore_index
        incoming = grad_output[:1] if faulty else grad_output
        picked = torch.where(kept, -incoming, 0)
        return x.new_zeros(x.shape).scatter(1, (target * kept)[:, None], picked[:, None])

    return kernel


BUGS = [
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
        _nll_backward_unreduced(True),
        _nll_backward_unreduced(False),
        lambda: call(normal(8), normal(8, 15, seed=1), integers(0, 15, 8), None, 0, -100, torch.tensor(0.0)),
    ),
]
