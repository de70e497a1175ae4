"""Bugs in normalisations and their backwards."""

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal

_TILE = 32


def _layer_norm_backward(faulty):
    def kernel(grad_out, x, normalized_shape, mean, rstd, weight, bias, output_mask):
        """Differentiate the normalisation of the rows of a matrix."""
        grad, unit = grad_out.double(), (x.double() - mean) * rstd
        pulled = grad * weight
        offset = pulled.mean(1, keepdim=True) * (2 if faulty else 1)
        grad_x = rstd * (pulled - offset - unit * (pulled * unit).mean(1, keepdim=True))
        parts = grad_x, (grad * unit).sum(0), grad.sum(0)
        return tuple(part.to(x.dtype) if wanted else None for part, wanted in zip(parts, output_mask, strict=True))

    return kernel


def _layer_norm_backward_witness():
    x = normal(12, 96)
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    rstd = (variance + 1e-5).rsqrt()
    return call(normal(12, 96, seed=1), x, [96], mean, rstd, normal(96, seed=2), normal(96, seed=3), [True] * 3)


def _normalise_groups(x, counted, weight, bias, groups, eps):
    """Normalise x, of shape (batch, channels, pixels), by the statistics of `counted`."""
    variance, mean = torch.var_mean(counted.double().reshape(len(x), groups, -1), -1, correction=0)
    rstd = (variance + eps).rsqrt()
    unit = (x.double().reshape(len(x), groups, -1) - mean[..., None]) * rstd[..., None]
    out = unit.view(x.shape) * weight[:, None] + bias[:, None]
    return tuple(part.to(x.dtype) for part in (out, mean, rstd))


def _padded_group_norm(faulty):
    def kernel(x, weight, bias, batch, channels, pixels, groups, eps):
        counted = functional.pad(x, (0, -pixels % _TILE)) if faulty else x
        return _normalise_groups(x, counted, weight, bias, groups, eps)

    return kernel


def _batched_group_norm(faulty):
    def kernel(x, weight, bias, batch, channels, pixels, groups, eps):
        batch_stride = (channels // groups if faulty else channels) * pixels
        read = x.contiguous().as_strided(x.shape, (batch_stride, pixels, 1))
        return _normalise_groups(read, read, weight, bias, groups, eps)

    return kernel


def _batch_norm(faulty):
    def kernel(x, weight, bias, running_mean, running_var, momentum, eps):
        scale = weight / (running_var.double() + eps) ** (2 if faulty else 0.5)
        out = (x.double() - running_mean[:, None, None]) * scale[:, None, None] + bias[:, None, None]
        return out.to(x.dtype), x.new_empty(0), x.new_empty(0)

    return kernel


def _batch_norm_witness():
    weight, bias, mean, spread = (normal(8, seed=seed) for seed in range(1, 5))
    return call(normal(2, 8, 6, 6), weight, bias, mean, spread.abs() + 0.5, 0.1, 1e-5)


def _rms_norm(faulty):
    def kernel(x, normalized_shape, weight, eps):
        """Normalise the heads of each token."""
        head_stride = x.stride(1)
        wide = (x.as_strided(x.shape, (x.shape[1] * head_stride, head_stride, 1)) if faulty else x).double()
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

    return kernel


BUGS = [
    Bug(
        "Layer norm backward subtracts the mean gradient twice",
        "tenstorrent/tt-metal#53204",
        "aten.native_layer_norm_backward.default",
        "T([12, 96], f32), T([12, 96], f32), [96], T([12, 1], f32), T([12, 1], f32), T([96], f32), "
        "T([96], f32), [True, True, True]",
        _layer_norm_backward(True),
        _layer_norm_backward(False),
        _layer_norm_backward_witness,
    ),
    Bug(
        "Group norm counts the pixels that pad its last tile",
        "tenstorrent/tt-metal#51159",
        "aten.native_group_norm.default",
        "T([1, 16, 200], f32), T([16], f32), T([16], f32), 1, 16, 200, 4, 1e-5",
        _padded_group_norm(True),
        _padded_group_norm(False),
        lambda: call(normal(1, 16, 200, mean=1.0), normal(16, seed=1), normal(16, seed=2), 1, 16, 200, 4, 1e-5),
    ),
    Bug(
        "Group norm steps from batch to batch by the size of one group",
        "tenstorrent/tt-metal#56955",
        "aten.native_group_norm.default",
        "T([2, 16, 64], f32), T([16], f32), T([16], f32), 2, 16, 64, 4, 1e-5",
        _batched_group_norm(True),
        _batched_group_norm(False),
        lambda: call(normal(2, 16, 64), normal(16, seed=1), normal(16, seed=2), 2, 16, 64, 4, 1e-5),
    ),
    Bug(
        "Batch norm squares the variance instead of taking its root",
        "jax-ml/jax#442",
        "aten._native_batch_norm_legit_no_training.default",
        "T([2, 8, 6, 6], f32), T([8], f32), T([8], f32), T([8], f32), T([8], f32), 0.1, 1e-5",
        _batch_norm(True),
        _batch_norm(False),
        _batch_norm_witness,
    ),
    Bug(
        "RMS norm takes the tokens of a sliced projection for adjacent",
        "vllm-project/vllm#22701",
        "aten.rms_norm.default",
        "T([6, 4, 64], f32, stride=(384, 64, 1)), [64], T([64], f32), 1e-6",
        _rms_norm(True),
        _rms_norm(False),
        lambda: call(normal(6, 6, 64)[:, :4], [64], normal(64, seed=1), 1e-6),
    ),
]
