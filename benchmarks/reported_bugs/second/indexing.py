"""Bugs in indexing, scatters and embeddings."""

import math

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, normal


def _scatter_max(faulty):
    def kernel(x, dim, index, src, reduce, *, include_self=True):
        """Scatter maxima that leave the destination's own values out."""
        start = x.scatter(dim, index, 0.0 if faulty else -math.inf)
        return start.scatter_reduce(dim, index, src, reduce)

    return kernel


def _scatter_witness():
    return call(normal(20, 16), 0, integers(0, 20, 120, 16), -normal(120, 16, seed=1).abs(), "amax", include_self=False)


def _embedding_backward(faulty):
    def kernel(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq):
        rows, grad = indices.flatten(), grad_output.double().flatten(0, -2)
        out = grad.new_zeros(num_weights, grad.shape[1]).index_add(0, rows, grad)
        if scale_grad_by_freq and not faulty:
            out = out / rows.bincount(minlength=num_weights).clamp_min(1)[:, None]
        if padding_idx >= 0:
            out[padding_idx] = 0
        return out.to(grad_output.dtype)

    return kernel


def _index(faulty):
    def kernel(x, indices):
        row, column = indices
        if not faulty:
            row, column = row % x.shape[0], column % x.shape[1]
        # The first element stands in for whatever lies before the input.
        return x.flatten()[(row * x.shape[1] + column).clamp_min(0)]

    return kernel


def _bag_mean(faulty):
    def kernel(
        weight,
        indices,
        offsets,
        scale_grad_by_freq=False,
        mode=0,
        sparse=False,
        per_sample_weights=None,
        include_last_offset=False,
        padding_idx=-1,
    ):
        """Average each bag, and return the bookkeeping as the CPU operator does."""
        sizes = offsets.diff(append=offsets.new_tensor([len(indices)]))
        bag = torch.bucketize(torch.arange(len(indices), device=indices.device), offsets, right=True) - 1
        total = weight.new_zeros(len(offsets), weight.shape[1], dtype=torch.float64)
        total.index_add_(0, bag, weight[indices].double())
        out = total / (sizes if faulty else sizes.clamp_min(1))[:, None]
        return out.to(weight.dtype), bag, sizes, sizes.clone()

    return kernel


def _empty_bag_witness():
    return call(normal(50, 16), integers(0, 50, 40), torch.tensor([0, 4, 9, 9, 17, 22, 30, 36]), False, 1)


BUGS = [
    Bug(
        "A scattered maximum starts from zero",
        "rusty1s/pytorch_scatter#24",
        "aten.scatter_reduce.two",
        "((T([20, 16], f32), 0, T([120, 16], i64), T([120, 16], f32), 'amax'), {'include_self': False})",
        _scatter_max(True),
        _scatter_max(False),
        _scatter_witness,
    ),
    Bug(
        "An embedding gradient is not scaled by how often an index repeats",
        "pytorch/pytorch#190061",
        "aten.embedding_dense_backward.default",
        "T([4, 12, 32], f32), T([4, 12], i64), 500, -1, True",
        _embedding_backward(True),
        _embedding_backward(False),
        lambda: call(normal(4, 12, 32), integers(0, 30, 4, 12), 500, -1, True),
    ),
    Bug(
        "A negative index is not counted from the end",
        "apache/tvm#20316",
        "aten.index.Tensor",
        "T([30, 20], f32), [T([64], i64), T([64], i64)]",
        _index(True),
        _index(False),
        lambda: call(normal(30, 20), [integers(0, 30, 64), integers(-20, 20, 64, seed=1)]),
    ),
    Bug(
        "The mean of an empty bag is NaN",
        "pytorch/pytorch#11739",
        "aten._embedding_bag.default",
        "T([50, 16], f32), T([40], i64), T([8], i64), False, 1",
        _bag_mean(True),
        _bag_mean(False),
        _empty_bag_witness,
        "cpu",
    ),
]
