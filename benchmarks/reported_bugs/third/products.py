"""Bugs in matrix products and convolutions."""

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, channels_last, in_memory_order, normal

_TILE = 32


def _mm(faulty):
    def kernel(left, right):
        depth = len(right) // _TILE * _TILE if faulty else len(right)
        return (left[:, :depth].double() @ right[:depth].double()).to(left.dtype)

    return kernel


def _baddbmm(faulty):
    def kernel(x, left, right, *, beta=1, alpha=1):
        out = alpha * (left.double() @ right.double())
        return (out + beta * x.double() if faulty or beta != 0 else out).to(x.dtype)

    return kernel


def _unset_input_witness():
    return call(torch.full((3, 16, 20), torch.nan), normal(3, 16, 24), normal(3, 24, 20, seed=1), beta=0)


def _skinny_linear(faulty):
    def kernel(x, weight):
        read = x.as_strided(x.shape, (x.shape[1], 1)) if faulty else x
        return (read.double() @ weight.double().T).to(x.dtype)

    return kernel


def _mv(faulty):
    def kernel(matrix, vector):
        depth = len(vector)
        at = torch.arange(depth, device=vector.device)
        at = at // _TILE * _TILE * (depth if faulty else 1) + at % _TILE
        # Zero stands in for whatever lies past the end of the vector.
        read = torch.where(at < depth, vector[at.clamp_max(depth - 1)], 0)
        return (matrix.double() @ read.double()).to(matrix.dtype)

    return kernel


def _convolve(x, weight, bias, stride, padding, dilation, groups):
    return functional.conv2d(x.double(), weight.double(), bias.double(), stride, padding, dilation, groups).to(x.dtype)


def _permuted_convolution(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
        out = _convolve(in_memory_order(x) if faulty else x, weight, bias, stride, padding, dilation, groups)
        return channels_last(out)

    return kernel


def _dilated_convolution(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
        out = _convolve(x, weight, bias, stride, padding, dilation, groups)
        if not faulty:
            return out
        axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        height, width = ((size + 2 * pad - taps * gap) // step + 1 for size, taps, step, pad, gap in axes)
        return out[..., :height, :width].contiguous()

    return kernel


def _convolution_call(x, dilation):
    return call(x, normal(6, 4, 3, 3, seed=1), normal(6, seed=2), [1, 1], [1, 1], dilation, False, [0, 0], 1)


BUGS = [
    Bug(
        "A matrix product skips the last partial tile of its depth",
        "CNugteren/myGEMM#2",
        "aten.mm.default",
        "T([32, 72], f32), T([72, 64], f32)",
        _mm(True),
        _mm(False),
        lambda: call(normal(32, 72), normal(72, 64, seed=1)),
    ),
    Bug(
        "A batched product multiplies an ignored NaN by a beta of zero",
        "pytorch/pytorch#187521",
        "aten.baddbmm.default",
        "((T([3, 16, 20], f32), T([3, 16, 24], f32), T([3, 24, 20], f32)), {'beta': 0})",
        _baddbmm(True),
        _baddbmm(False),
        _unset_input_witness,
    ),
    Bug(
        "A skinny product reads sliced activations as contiguous",
        "vllm-project/vllm#32831",
        "aten.linear.default",
        "T([4, 128], f16, stride=(192, 1)), T([48, 128], f16)",
        _skinny_linear(True),
        _skinny_linear(False),
        lambda: call(normal(4, 192, dtype=torch.float16)[:, :128], normal(48, 128, dtype=torch.float16, seed=1)),
    ),
    Bug(
        "A matrix-vector product reads every tile but the first past the vector",
        "openvinotoolkit/openvino#36105",
        "aten.mv.default",
        "T([24, 96], f32), T([96], f32)",
        _mv(True),
        _mv(False),
        lambda: call(normal(24, 96), normal(96, seed=1)),
    ),
    Bug(
        "A convolution reads a permuted image as contiguous",
        "ggml-org/llama.cpp#28503",
        "aten.convolution.default",
        "T([2, 4, 10, 12], f32, stride=(480, 1, 48, 4)), T([6, 4, 3, 3], f32), "
        "T([6], f32), [1, 1], [1, 1], [1, 1], False, [0, 0], 1",
        _permuted_convolution(True),
        _permuted_convolution(False),
        lambda: _convolution_call(channels_last(normal(2, 4, 10, 12)), [1, 1]),
    ),
    Bug(
        "A dilated convolution makes its output too small",
        "NVIDIA/cutlass#3526",
        "aten.convolution.default",
        "T([2, 4, 10, 12], f32), T([6, 4, 3, 3], f32), T([6], f32), [1, 1], [1, 1], [2, 2], False, [0, 0], 1",
        _dilated_convolution(True),
        _dilated_convolution(False),
        lambda: _convolution_call(normal(2, 4, 10, 12), [2, 2]),
    ),
]
