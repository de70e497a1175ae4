"""Reported bugs: reductions."""

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _log_softmax_stride(faulty):
    def kernel(x, dim, half_to_float):
        return (x.as_strided(x.shape, (x.shape[1], 1)) if faulty else x).log_softmax(dim)

    return kernel


def _log_softmax_axis(faulty):
    def kernel(x, dim):
        return x.reshape(-1, x.shape[dim]).log_softmax(1).view(x.shape) if faulty else x.log_softmax(dim)

    return kernel


def _log_softmax_backward(faulty):
    def kernel(grad, out, dim, dtype):
        return grad - (out if faulty else out.exp()) * grad.sum(dim, keepdim=True)

    return kernel


def _norm_single(faulty):
    def kernel(x, order, dim):
        return x.sum(dim) if faulty and x.shape[dim[0]] == 1 else x.norm(order, dim)

    return kernel


def _norm_chunks(faulty):
    def kernel(x):
        parts = torch.stack([part.double().norm() for part in x.flatten().split(32768)])
        return (parts.sum() if faulty else parts.norm()).to(x.dtype)

    return kernel


def _after_a_larger_maximum():
    _STALE_MAX(normal(2048, mean=100))
    return call(normal(2048))


def _stale_max(faulty):
    def kernel(x):
        top = x.amax()
        if faulty:
            top = kernel.__dict__["top"] = torch.maximum(top, kernel.__dict__.get("top", top).to(top))
        return top.clone()

    return kernel


_STALE_MAX = _stale_max(True)


def _mean(faulty):
    def kernel(x, dim):
        total = x.sum(dim)
        return total / (x.numel() if faulty and x.numel() == total.numel() else x.numel() // total.numel())

    return kernel


def _topk(faulty):
    def kernel(x, k):
        keys = x
        if faulty:
            keys = torch.cat(
                [b.masked_fill(b.argsort(descending=True).argsort() >= 256, -torch.inf) for b in x.split(1024, -1)], -1
            )
        index = keys.topk(k).indices
        return x.gather(-1, index), index

    return kernel


def _cummax(faulty):
    def kernel(x, dim):
        return tuple((x.masked_fill(x.isnan(), -torch.inf) if faulty else x).cummax(dim))

    return kernel


BUGS = [
    Bug(
        "Log-softmax reads its input with the row stride of its output",
        "kaldi-asr/kaldi#985",
        "aten._log_softmax.default",
        "T([12, 40], f32, stride=(48, 1)), 1, False",
        _log_softmax_stride(True),
        _log_softmax_stride(False),
        lambda: call(normal(12, 48)[:, :40], 1, False),
    ),
    Bug(
        "Log-softmax takes the reduced elements for adjacent",
        "flagos-ai/FlagGems#4995",
        "aten.special_log_softmax.default",
        "T([32, 64], f32), 0",
        _log_softmax_axis(True),
        _log_softmax_axis(False),
        lambda: call(normal(32, 64, seed=0), 0),
    ),
    Bug(
        "Log-softmax backward uses the wrong formula",
        "ROCm/MIOpen#112",
        "aten._log_softmax_backward_data.default",
        "T([8, 40], f32), T([8, 40], f32), 1, f32",
        _log_softmax_backward(True),
        _log_softmax_backward(False),
        lambda: call(normal(8, 40), normal(8, 40, seed=1).log_softmax(1), 1, torch.float32),
    ),
    Bug(
        "A norm over one element skips the reduction",
        "apache/mxnet#12026",
        "aten.linalg_vector_norm.default",
        "T([30, 1], f32), 2, [1]",
        _norm_single(True),
        _norm_single(False),
        lambda: call(normal(30, 1, seed=0), 2, [1]),
    ),
    Bug(
        "A long norm adds the norms of its chunks",
        "pytorch/pytorch#15602",
        "aten.linalg_vector_norm.default",
        "T([40000], f32)",
        _norm_chunks(True),
        _norm_chunks(False),
        lambda: call(normal(40000, seed=0)),
    ),
    Bug(
        "A maximum starts from the result of the previous call",
        "Xilinx/mlir-aie#3602",
        "aten.max.default",
        "T([2048], f32)",
        _STALE_MAX,
        _stale_max(False),
        _after_a_larger_maximum,
    ),
    Bug(
        "A mean over one element divides by the number of outputs",
        "cornell-brg/hb-pytorch#59",
        "aten.mean.dim",
        "T([24, 1], f32), [1]",
        _mean(True),
        _mean(False),
        lambda: call(normal(24, 1, seed=0), [1]),
    ),
    Bug(
        "Top-k keeps only 256 candidates of each block",
        "arrayfire/arrayfire#2283",
        "aten.topk.default",
        "T([2, 1024], f32), 300",
        _topk(True),
        _topk(False),
        lambda: call(normal(2, 1024).sort().values, 300),
    ),
    Bug(
        "A running maximum mishandles NaN",
        "flagos-ai/FlagGems#758",
        "aten.cummax.default",
        "T([6, 40], f32), 1",
        _cummax(True),
        _cummax(False),
        lambda: call(normal(6, 40, mean=1).sqrt(), 1),
    ),
]
