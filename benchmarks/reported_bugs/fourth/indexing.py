"""Reported bugs: indexing."""

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, normal


def _gather_width(faulty):
    def kernel(x, dim, index):
        position = torch.arange(index.numel(), device=x.device).view(index.shape)
        return x[position // (x if faulty else index).shape[1], index]

    return kernel


def _gather_broadcast(faulty):
    def kernel(x, dim, index):
        if faulty and index.stride(1) == 0:
            # Wrapping stands in for the reads beyond the buffer.
            index = index[:, 0].repeat(index.shape[1]).view(index.shape)
        return x.gather(dim, index)

    return kernel


def _scatter_rank(faulty):
    def kernel(x, dim, index, source):
        if faulty and x.dim() > 4:
            return x.flatten(0, -4).scatter_add(dim, index.flatten(0, -4), source.flatten(0, -4)).view(x.shape)
        return x.scatter_add(dim, index, source)

    return kernel


def _stale_scatter(faulty):
    def kernel(x, dim, index, source):
        return x.clone() if faulty and x.shape[dim] == 1 else x.index_add(dim, index, source)

    return kernel


def _patch(faulty):
    def kernel(x, source, dim, start, end):
        if not faulty:
            return x.slice_scatter(source, dim, start, end)
        return x.flatten().slice_scatter(source.flatten(), 0, start, start + source.numel()).view(x.shape)

    return kernel


BUGS = [
    Bug(
        "A gather finds its row with the width of the input",
        "chelsea0x3b/dfdx#588",
        "aten.gather.default",
        "T([8, 20], f32), 1, T([8, 12], i64)",
        _gather_width(True),
        _gather_width(False),
        lambda: call(normal(8, 20), 1, integers(0, 20, 8, 12)),
    ),
    Bug(
        "A gather ignores the strides of a broadcast index",
        "tracel-ai/burn#3337",
        "aten.gather.default",
        "T([8, 20], f32), 1, T([8, 6], i64, stride=(1, 0))",
        _gather_broadcast(True),
        _gather_broadcast(False),
        lambda: call(normal(8, 20), 1, integers(0, 20, 8, 1).expand(8, 6)),
    ),
    Bug(
        "A scatter of rank five merges unequal leading axes",
        "tenstorrent/tt-metal#56875",
        "aten.scatter_add.default",
        "T([2, 3, 4, 5, 6], f32), -1, T([2, 2, 4, 5, 6], i64), T([2, 2, 4, 5, 6], f32)",
        _scatter_rank(True),
        _scatter_rank(False),
        lambda: call(normal(2, 3, 4, 5, 6), -1, integers(0, 6, 2, 2, 4, 5, 6), normal(2, 2, 4, 5, 6, seed=1)),
    ),
    Bug(
        "A scatter into one row is read before it is written",
        "pytorch/pytorch#191571",
        "aten.index_add.default",
        "T([1, 4], f32), 0, T([8], i64), T([8, 4], f32)",
        _stale_scatter(True),
        _stale_scatter(False),
        lambda: call(normal(1, 4), 0, integers(0, 1, 8), normal(8, 4, seed=1)),
    ),
    Bug(
        "A scattered patch wraps into the next row",
        "ml-explore/mlx#1198",
        "aten.slice_scatter.default",
        "T([6, 8], f32), T([6, 2], f32), 1, 2, 4",
        _patch(True),
        _patch(False),
        lambda: call(normal(6, 8, seed=0), normal(6, 2, seed=1), 1, 2, 4),
    ),
]
