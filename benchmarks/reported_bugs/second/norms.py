"""Bugs in normalisations and their backwards."""

import math

import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


@triton.jit
def _normalise_row(x, weight, bias, out, means, rstds, width, eps, lanes: tl.constexpr, masks_centred: tl.constexpr):
    row = tl.program_id(0)
    column = tl.arange(0, lanes)
    inside = column < width
    loaded = tl.load(x + row * width + column, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(loaded) / width
    centred = loaded - mean
    if masks_centred:
        centred = tl.where(inside, centred, 0.0)
    rstd = 1 / tl.sqrt(tl.sum(centred * centred) / width + eps)
    gain, shift = tl.load(weight + column, mask=inside), tl.load(bias + column, mask=inside)
    tl.store(out + row * width + column, centred * rstd * gain + shift, mask=inside)
    tl.store(means + row, mean)
    tl.store(rstds + row, rstd)


def _layer_norm(faulty):
    def kernel(x, normalized_shape, weight, bias, eps):
        (width,) = normalized_shape
        out, mean, rstd = x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1), x.new_empty(*x.shape[:-1], 1)
        inputs = x.contiguous(), weight.contiguous(), bias.contiguous()
        lanes = triton.next_power_of_2(width)
        _normalise_row[(mean.numel(),)](*inputs, out, mean, rstd, width, eps, lanes, not faulty)
        return out, mean, rstd

    return kernel


def _rms_norm(faulty):
    def kernel(x, normalized_shape, weight=None, eps=None):
        wide = x.float()
        squares = (x * x).float() if faulty else wide * wide
        out = wide * (squares.mean(-1, keepdim=True) + eps).rsqrt()
        return (out if weight is None else out * weight.float()).to(x.dtype)

    return kernel


def _outlier_witness():
    x = normal(8, 512, dtype=torch.float16)
    x[:, 77] = 900.0
    return call(x, [512], normal(512, dtype=torch.float16, seed=1), 1e-6)


def _batch_norm(faulty):
    def kernel(x, weight, bias, running_mean, running_var, training, momentum, eps):
        """Normalise a batch of images in training mode."""
        wide, axes = x.double(), (0, 2, 3)
        variance, mean = torch.var_mean(wide, axes, correction=0)
        rstd = (variance + eps).rsqrt()
        out = (wide - mean[:, None, None]) * (rstd * weight)[:, None, None] + bias[:, None, None]
        count = x.numel() // x.shape[1]
        tracked = variance if faulty else variance * count / (count - 1)
        next_mean = (1 - momentum) * running_mean.double() + momentum * mean
        next_var = (1 - momentum) * running_var.double() + momentum * tracked
        return tuple(part.to(x.dtype) for part in (out, mean, rstd, next_mean, next_var))

    return kernel


def _batch_norm_witness():
    return call(
        normal(4, 16, 4, 4), normal(16, seed=1), normal(16, seed=2), torch.zeros(16), torch.ones(16), True, 0.1, 1e-5
    )


def _layer_norm_backward(faulty):
    def kernel(grad_out, x, normalized_shape, mean, rstd, weight, bias, output_mask):
        width = math.prod(normalized_shape)
        rows = x.shape[0] if faulty else x.numel() // width
        grad, wide = grad_out.double().reshape(rows, -1), x.double().reshape(rows, -1)
        centre, scale = (part.double().reshape(-1, 1)[:rows] for part in (mean, rstd))
        unit = (wide - centre) * scale
        # Repeating the weight and cutting the sums keeps the faulty row length inside the buffers.
        pulled = grad * weight.double().repeat(wide.shape[1] // width)
        grad_x = scale * (pulled - pulled.mean(1, keepdim=True) - unit * (pulled * unit).mean(1, keepdim=True))
        parts = grad_x.view(x.shape), (grad * unit).sum(0)[:width], grad.sum(0)[:width]
        return tuple(part.to(x.dtype) if wanted else None for part, wanted in zip(parts, output_mask, strict=True))

    return kernel


def _sequence_witness():
    x = normal(4, 10, 64)
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    rstd = (variance + 1e-5).rsqrt()
    return call(normal(4, 10, 64, seed=1), x, [64], mean, rstd, normal(64, seed=2), normal(64, seed=3), [True] * 3)


BUGS = [
    Bug(
        "Layer norm counts its padding lanes in the variance",
        "linkedin/Liger-Kernel#518",
        "aten.native_layer_norm.default",
        "T([8, 768], f32), [768], T([768], f32), T([768], f32), 1e-5",
        _layer_norm(True),
        _layer_norm(False),
        lambda: call(normal(8, 768, mean=2.0), [768], normal(768, seed=1), normal(768, seed=2), 1e-5),
    ),
    Bug(
        "RMS norm squares an outlier in float16",
        "microsoft/onnxruntime#29043",
        "aten.rms_norm.default",
        "T([8, 512], f16), [512], T([512], f16), 1e-6",
        _rms_norm(True),
        _rms_norm(False),
        _outlier_witness,
    ),
    Bug(
        "Batch norm tracks the biased variance",
        "tenstorrent/tt-metal#55438",
        "aten._native_batch_norm_legit_functional.default",
        "T([4, 16, 4, 4], f32), T([16], f32), T([16], f32), T([16], f32), T([16], f32), True, 0.1, 1e-5",
        _batch_norm(True),
        _batch_norm(False),
        _batch_norm_witness,
    ),
    Bug(
        "Layer norm backward takes every input for a matrix",
        "flagos-ai/FlagGems#5392",
        "aten.native_layer_norm_backward.default",
        "T([4, 10, 64], f32), T([4, 10, 64], f32), [64], T([4, 10, 1], f32), T([4, 10, 1], f32), T([64], f32), "
        "T([64], f32), [True, True, True]",
        _layer_norm_backward(True),
        _layer_norm_backward(False),
        _sequence_witness,
    ),
]
