"""Bugs in reductions, scans and sorts."""

import math

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, channels_last, in_memory_order, integers, normal


def _sum(faulty):
    def kernel(x, dim, keepdim=False, *, dtype=None):
        if not faulty:
            return x.double().sum(dim, keepdim).to(dtype or x.dtype)
        total = torch.zeros_like(x.select(dim[0], 0))
        for term in x.unbind(dim[0]):
            total = total + term
        return (total.unsqueeze(dim[0]) if keepdim else total).to(dtype or x.dtype)

    return kernel


def _mean(faulty):
    def kernel(x, dim, keepdim=False, *, dtype=None):
        read = in_memory_order(x) if faulty else x
        return read.double().mean(dim, keepdim).to(dtype or x.dtype)

    return kernel


def _amax(faulty):
    def kernel(x, dim=(), keepdim=False):
        start = torch.finfo(x.dtype).tiny if faulty else -math.inf
        return x.max(dim[0], keepdim).values.clamp_min(start)

    return kernel


def _argmax(faulty):
    def kernel(x, dim=None, keepdim=False):
        return (in_memory_order(x) if faulty and dim is None else x).argmax(dim, keepdim)

    return kernel


def _cummax(faulty):
    def kernel(x, dim):
        best = x.select(dim, 0)
        place = torch.zeros_like(best, dtype=torch.int64)
        values, indices = [], []
        for step, item in enumerate(x.unbind(dim)):
            take = item >= best if faulty else (item >= best) | item.isnan()
            best, place = torch.where(take, item, best), torch.where(take, step, place)
            values.append(best)
            indices.append(place)
        return torch.stack(values, dim), torch.stack(indices, dim)

    return kernel


def _cummax_witness():
    x = normal(12, 50)
    x[2, 20] = math.nan
    return call(x, 1)


def _topk(faulty):
    def kernel(x, k, dim=-1, largest=True, sorted=True):
        rows = x.movedim(dim, -1)
        slots = k if faulty else 0
        empty = -math.inf if largest else math.inf
        if faulty:
            # The list starts as k empty slots, and neither NaN nor an equal value ever displaces one.
            rows = functional.pad(torch.where(rows.isnan(), empty, rows), (slots, 0), value=empty)
        values, indices = rows.sort(stable=True, dim=-1, descending=largest)
        indices = (indices[..., :k] - slots).clamp_min(-1)
        return values[..., :k].movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()

    return kernel


def _topk_witness():
    x = normal(512, 64)
    x[5, 9] = math.nan
    return call(x, 4)


def _sort(faulty):
    def kernel(x, *, stable, dim=-1, descending=False):
        """Sort a power-of-two length with a bitonic network."""
        values = x.movedim(dim, -1)
        length = values.shape[-1]
        lane = torch.arange(length, device=x.device)
        indices = lane.expand(values.shape)
        for stage in range(1, length.bit_length()):
            for step in reversed(range(stage)):
                partner = lane ^ (1 << step)
                other, other_indices = values[..., partner], indices[..., partner]
                tied = (other == values) | (other.isnan() & values.isnan())
                larger = (other > values) | (other.isnan() & ~values.isnan())
                other_first = torch.where(tied, other_indices < indices, larger == descending)
                wants_first = (lane < partner) == (lane & (1 << stage) == 0)
                swap = other_first == wants_first
                if faulty:
                    swap = swap & ~tied
                values, indices = torch.where(swap, other, values), torch.where(swap, other_indices, indices)
        return values.movedim(-1, dim), indices.movedim(-1, dim)

    return kernel


BUGS = [
    Bug(
        "A float16 sum accumulates in float16 and stalls",
        "huggingface/candle#3718",
        "aten.sum.dim_IntList",
        "T([4, 4096], f16), [1]",
        _sum(True),
        _sum(False),
        lambda: call(torch.ones(4, 4096).half(), [1]),
    ),
    Bug(
        "Mean reads a transposed input as contiguous",
        "flagos-ai/FlagGems#1786",
        "aten.mean.dim",
        "T([48, 80], f32, stride=(1, 48)), [1]",
        _mean(True),
        _mean(False),
        lambda: call(normal(80, 48).t(), [1]),
    ),
    Bug(
        "A maximum starts from the smallest positive float",
        "openvinotoolkit/openvino#5494",
        "aten.amax.default",
        "T([16, 200], f32), [1]",
        _amax(True),
        _amax(False),
        lambda: call(normal(16, 200).log_softmax(1), [1]),
    ),
    Bug(
        "Argmax returns the position in memory",
        "pytorch/pytorch#193751",
        "aten.argmax.default",
        "T([4, 4, 8, 8], f32, stride=(256, 1, 32, 4))",
        _argmax(True),
        _argmax(False),
        lambda: call(channels_last(normal(4, 4, 8, 8))),
    ),
    Bug(
        "A running maximum drops NaN",
        "ml-explore/mlx#4044",
        "aten.cummax.default",
        "T([12, 50], f32), 1",
        _cummax(True),
        _cummax(False),
        _cummax_witness,
    ),
    Bug(
        "Top-k never lets NaN or minus infinity fill an empty slot",
        "intel/torch-xpu-ops#4839",
        "aten.topk.default",
        "T([512, 64], f32), 4",
        _topk(True),
        _topk(False),
        _topk_witness,
    ),
    Bug(
        "A stable sort reorders equal values",
        "tenstorrent/tt-metal#33492",
        "aten.sort.stable",
        "((T([32, 64], bf16),), {'stable': True, 'dim': -1, 'descending': False})",
        _sort(True),
        _sort(False),
        lambda: call(integers(0, 10, 32, 64).bfloat16(), stable=True, dim=-1, descending=False),
    ),
]
