"""Bugs in reductions and scans."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _sum(faulty):
    def kernel(x, *, dtype=None):
        read = x.as_strided(x.shape, (*x.stride()[:-1], 1)) if faulty else x
        return read.double().sum().to(dtype or x.dtype)

    return kernel


@triton.jit
def _row_maximum(x, out, width, lanes: tl.constexpr, start: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, lanes)
    loaded = tl.load(x + row * width + column, mask=column < width, other=-float("inf"))
    has_nan = tl.sum((loaded != loaded).to(tl.int32)) > 0
    tl.store(out + row, tl.where(has_nan, float("nan"), tl.maximum(tl.max(loaded), start)))


def _amax(faulty):
    def kernel(x, dim, keepdim=False):
        (axis,) = dim
        rows = x.movedim(axis, -1).contiguous()
        out, width = x.new_empty(rows.shape[:-1]), rows.shape[-1]
        start = torch.finfo(torch.float32).tiny if faulty else -math.inf
        _row_maximum[(out.numel(),)](rows, out, width, triton.next_power_of_2(width), start)
        return out.unsqueeze(axis) if keepdim else out

    return kernel


def _std(faulty):
    def kernel(x, dim=None, *, correction=None, keepdim=False):
        wide = x.float() if faulty else x.double()
        mean = wide.mean(dim, keepdim=True)
        if faulty:
            variance = (wide * wide).mean(dim, keepdim=True) - mean * mean
        else:
            variance = (wide - mean).square().mean(dim, keepdim=True)
        count = x.numel() // mean.numel()
        out = (variance * count / (count - (1 if correction is None else correction))).sqrt().to(x.dtype)
        return out if keepdim else out.squeeze(dim)

    return kernel


def _logsumexp(faulty):
    def kernel(x, dim, keepdim=False):
        wide = x.double()
        peak = wide.amax(dim, keepdim=True)
        peak = peak.masked_fill(peak.isneginf() if faulty else peak.isinf(), 0)
        out = ((wide - peak).exp().sum(dim, keepdim=True).log() + peak).to(x.dtype)
        return out if keepdim else out.squeeze(dim)

    return kernel


def _infinite_witness():
    x = normal(12, 70)
    x[2, 9] = math.inf
    return call(x, [1])


def _argmax(faulty):
    def kernel(x, dim, keepdim=False):
        out = x.max(dim, keepdim).indices
        if faulty and x.shape[dim] == 1:
            return torch.arange(out.numel(), device=x.device).view(out.shape)
        return out

    return kernel


def _logcumsumexp(faulty):
    def kernel(x, dim):
        """Scan by doubling steps."""
        scanned, step = x.double().movedim(dim, -1), 1
        while step < x.shape[dim]:
            high = torch.maximum(scanned[..., step:], scanned[..., :-step])
            low = torch.minimum(scanned[..., step:], scanned[..., :-step])
            joined = high + (low - high).exp().log1p()
            if not faulty:
                joined = torch.where(high.isinf(), high, joined)
            scanned, step = torch.cat([scanned[..., :step], joined], -1), 2 * step
        return scanned.movedim(-1, dim).to(x.dtype)

    return kernel


def _masked_run_witness():
    x = normal(6, 40)
    x[1, 10:13] = -math.inf
    return call(x, 1)


def _strided_cumsum(faulty):
    def kernel(x, dim, *, dtype=None):
        read = x.as_strided(x.shape, (x.shape[1], 1)) if faulty else x
        return read.double().cumsum(dim).to(dtype or x.dtype)

    return kernel


def _long_cumsum(faulty):
    def kernel(x, dim, *, dtype=None):
        running = np.cumsum(x.cpu().numpy(), dim, dtype=np.float32 if faulty else np.float64)
        return torch.from_numpy(running).to(x.device, dtype or x.dtype)

    return kernel


BUGS = [
    Bug(
        "A sum takes the elements of a row for adjacent",
        "ggml-org/llama.cpp#25568",
        "aten.sum.default",
        "T([33, 20], f32, stride=(1, 33))",
        _sum(True),
        _sum(False),
        lambda: call(normal(20, 33).T),
    ),
    Bug(
        "A maximum starts from the smallest positive float",
        "halide/Halide#298",
        "aten.amax.default",
        "T([10, 100], f32), [1]",
        _amax(True),
        _amax(False),
        lambda: call(-normal(10, 100).abs(), [1]),
    ),
    Bug(
        "A one-pass standard deviation cancels around a large mean",
        "gnuradio/volk#290",
        "aten.std.correction",
        "((T([8, 256], f32), [1]), {'correction': 0})",
        _std(True),
        _std(False),
        lambda: call(normal(8, 256, mean=1.0, std=1e-5), [1], correction=0),
    ),
    Bug(
        "Logsumexp gives NaN for a row that holds plus infinity",
        "ml-explore/mlx#576",
        "aten.logsumexp.default",
        "T([12, 70], f32), [1]",
        _logsumexp(True),
        _logsumexp(False),
        _infinite_witness,
    ),
    Bug(
        "Argmax over an axis of length one returns the output position",
        "apache/mxnet#20842",
        "aten.argmax.default",
        "T([1, 48], f32), 0",
        _argmax(True),
        _argmax(False),
        lambda: call(normal(1, 48), 0),
    ),
    Bug(
        "A running logsumexp breaks on adjacent minus infinities",
        "pytorch/pytorch#52213",
        "aten.logcumsumexp.default",
        "T([6, 40], f32), 1",
        _logcumsumexp(True),
        _logcumsumexp(False),
        _masked_run_witness,
    ),
    Bug(
        "A scan of some columns takes their count for the row stride",
        "tile-ai/tilelang#2620",
        "aten.cumsum.default",
        "T([16, 40], f32, stride=(64, 1)), 1",
        _strided_cumsum(True),
        _strided_cumsum(False),
        lambda: call(normal(16, 64)[:, :40], 1),
    ),
    Bug(
        "A long running sum drifts in sequential float32",
        "tenstorrent/tt-metal#55542",
        "aten.cumsum.default",
        "T([1, 72192], f32), 1",
        _long_cumsum(True),
        _long_cumsum(False),
        lambda: call(torch.full((1, 72192), 0.01), 1),
    ),
]
