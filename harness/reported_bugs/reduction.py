"""Reported bugs in sums, moments, vector norms, extremes and running sums."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, channels_last, in_memory_order, integers, normal

_SCAN_BLOCK = 256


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


def _logsumexp(faulty):
    def kernel(x, dim, keepdim=False):
        wide = x.double()
        peak = wide.amax(dim, keepdim=True)
        if not faulty:
            peak = torch.where(peak.isinf(), 0.0, peak)
        out = (wide - peak).exp().sum(dim, keepdim=True).log() + peak
        return (out if keepdim else out.squeeze(dim)).to(x.dtype)

    return kernel


def _logsumexp_witness():
    x = normal(24, 100)
    x[3] = -math.inf
    return call(x, [1])


def _argmin(faulty):
    def kernel(x, dim=None, keepdim=False):
        if faulty:
            return x.shape[dim] - 1 - x.flip(dim).min(dim, keepdim).indices
        return x.min(dim, keepdim).indices

    return kernel


def _norm(faulty):
    def kernel(x, ord=2, dim=None, keepdim=False, *, dtype=None):
        total = (x.double().abs() ** ord).sum(dim, keepdim)
        if faulty:
            total = total.to(x.dtype).double()
        return (total ** (1 / ord)).to(dtype or x.dtype)

    return kernel


def _std(faulty):
    def kernel(x, dim=None, *, correction=None, keepdim=False):
        wide = x.double()
        squares = (wide - wide.mean(dim, keepdim=True)).square().sum(dim, keepdim)
        lost = 1 if faulty or correction is None else correction
        return (squares / (x.numel() // squares.numel() - lost)).sqrt().to(x.dtype)

    return kernel


def _integer_sum(faulty):
    def kernel(x, dim, keepdim=False, *, dtype=None):
        return (x.bfloat16() if faulty else x).sum(dim, keepdim).to(dtype or torch.int64)

    return kernel


def _cumsum(faulty):
    def kernel(x, dim, *, dtype=None):
        carry, blocks = 0.0, []
        for block in x.double().split(_SCAN_BLOCK, dim):
            drops_carry = faulty and block.shape[dim] < _SCAN_BLOCK
            blocks.append(block.cumsum(dim) + (0.0 if drops_carry else carry))
            carry = blocks[-1].narrow(dim, -1, 1)
        return torch.cat(blocks, dim).to(dtype or x.dtype)

    return kernel


def _sum_strided_row(faulty):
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


def _amax_positive_start(faulty):
    def kernel(x, dim, keepdim=False):
        (axis,) = dim
        rows = x.movedim(axis, -1).contiguous()
        out, width = x.new_empty(rows.shape[:-1]), rows.shape[-1]
        start = torch.finfo(torch.float32).tiny if faulty else -math.inf
        _row_maximum[(out.numel(),)](rows, out, width, triton.next_power_of_2(width), start)
        return out.unsqueeze(axis) if keepdim else out

    return kernel


def _std_one_pass(faulty):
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


def _logsumexp_infinity(faulty):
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


def _argmax_unit_axis(faulty):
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


def _mean_of_one(faulty):
    def kernel(x, dim):
        total = x.sum(dim)
        return total / (x.numel() if faulty and x.numel() == total.numel() else x.numel() // total.numel())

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
        "Logsumexp gives NaN for a row of minus infinities",
        "microsoft/onnxruntime#28461",
        "aten.logsumexp.default",
        "T([24, 100], f32), [1]",
        _logsumexp(True),
        _logsumexp(False),
        _logsumexp_witness,
    ),
    Bug(
        "Argmin returns the last of equal minima",
        "pytorch/pytorch#93630",
        "aten.argmin.default",
        "T([48, 40], f32), 0",
        _argmin(True),
        _argmin(False),
        lambda: call(normal(48, 40).relu(), 0),
    ),
    Bug(
        "A float16 norm keeps its sum of squares in float16",
        "apache/mxnet#11403",
        "aten.linalg_vector_norm.default",
        "T([8, 512], f16), 2, [1]",
        _norm(True),
        _norm(False),
        lambda: call(normal(8, 512, dtype=torch.float16, std=20.0), 2, [1]),
    ),
    Bug(
        "A standard deviation always applies Bessel's correction",
        "dotnet/TorchSharp#971",
        "aten.std.correction",
        "((T([32, 200], f32), [1]), {'correction': 0})",
        _std(True),
        _std(False),
        lambda: call(normal(32, 200), [1], correction=0),
    ),
    Bug(
        "An integer sum passes through bfloat16",
        "tenstorrent/tt-mlir#8282",
        "aten.sum.dim_IntList",
        "T([16, 12], i32), [1]",
        _integer_sum(True),
        _integer_sum(False),
        lambda: call(integers(0, 7000, 16, 12).int(), [1]),
    ),
    Bug(
        "The last partial block of a running sum gets no carry",
        "openfheorg/openfhe-numpy#85",
        "aten.cumsum.default",
        "T([6, 1030], f32), 1",
        _cumsum(True),
        _cumsum(False),
        lambda: call(normal(6, 1030), 1),
    ),
    Bug(
        "A sum takes the elements of a row for adjacent",
        "ggml-org/llama.cpp#25568",
        "aten.sum.default",
        "T([33, 20], f32, stride=(1, 33))",
        _sum_strided_row(True),
        _sum_strided_row(False),
        lambda: call(normal(20, 33).T),
    ),
    Bug(
        "A maximum starts from the smallest positive float",
        "halide/Halide#298",
        "aten.amax.default",
        "T([10, 100], f32), [1]",
        _amax_positive_start(True),
        _amax_positive_start(False),
        lambda: call(-normal(10, 100).abs(), [1]),
    ),
    Bug(
        "A one-pass standard deviation cancels around a large mean",
        "gnuradio/volk#290",
        "aten.std.correction",
        "((T([8, 256], f32), [1]), {'correction': 0})",
        _std_one_pass(True),
        _std_one_pass(False),
        lambda: call(normal(8, 256, mean=1.0, std=1e-5), [1], correction=0),
    ),
    Bug(
        "Logsumexp gives NaN for a row that holds plus infinity",
        "ml-explore/mlx#576",
        "aten.logsumexp.default",
        "T([12, 70], f32), [1]",
        _logsumexp_infinity(True),
        _logsumexp_infinity(False),
        _infinite_witness,
    ),
    Bug(
        "Argmax over an axis of length one returns the output position",
        "apache/mxnet#20842",
        "aten.argmax.default",
        "T([1, 48], f32), 0",
        _argmax_unit_axis(True),
        _argmax_unit_axis(False),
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
    Bug(
        "A norm over one element skips the reduction",
        "apache/mxnet#12026",
        "aten.linalg_vector_norm.default",
        "T([30, 1], f32), 2, [1]",
        _norm_single(True),
        _norm_single(False),
        lambda: call(normal(30, 1, seed=0), 2, [1]),
        held_out=True,
    ),
    Bug(
        "A long norm adds the norms of its chunks",
        "pytorch/pytorch#15602",
        "aten.linalg_vector_norm.default",
        "T([40000], f32)",
        _norm_chunks(True),
        _norm_chunks(False),
        lambda: call(normal(40000, seed=0)),
        held_out=True,
    ),
    Bug(
        "A maximum starts from the result of the previous call",
        "Xilinx/mlir-aie#3602",
        "aten.max.default",
        "T([2048], f32)",
        _STALE_MAX,
        _stale_max(False),
        _after_a_larger_maximum,
        held_out=True,
    ),
    Bug(
        "A mean over one element divides by the number of outputs",
        "cornell-brg/hb-pytorch#59",
        "aten.mean.dim",
        "T([24, 1], f32), [1]",
        _mean_of_one(True),
        _mean_of_one(False),
        lambda: call(normal(24, 1, seed=0), [1]),
        held_out=True,
    ),
]
