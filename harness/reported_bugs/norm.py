"""Reported bugs in batch, layer, group and RMS normalisation."""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, channels_last, in_memory_order, normal

_LAYER_NORM = "aten.native_layer_norm.default"
_ROWS_PER_PROGRAM = 32
_TILE = 32


def _centred_variance(x, dims):
    return (x - x.mean(dims, keepdim=True)).square().mean(dims, keepdim=True)


def _exact_rstd(x, dims, eps):
    return (_centred_variance(x.double(), dims) + eps).rsqrt()


def _rstd_from_raw_moments(x, dims, eps):
    x = x.float()
    return (x.square().mean(dims, keepdim=True) - x.mean(dims, keepdim=True).square() + eps).rsqrt()


def _layer_norm(find_rstd):
    def kernel(x, normalized_shape, weight, bias, eps):
        dims = tuple(range(-len(normalized_shape), 0))
        mean, rstd = x.double().mean(dims, keepdim=True), find_rstd(x, dims, eps)
        y = (x.double() - mean) * rstd
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
        statistics = torch.float32 if x.is_cuda else x.dtype
        return y.to(x.dtype), mean.to(statistics), rstd.to(statistics)

    return kernel


def _layer_norm_call(x, eps):
    width = x.shape[-1]
    return call(x, [width], normal(width, dtype=x.dtype, seed=1), normal(width, dtype=x.dtype, seed=2), eps)


def _rstd_from_half_variance(x, dims, eps):
    return (_centred_variance(x.float(), dims) + eps).half().float().rsqrt()


def _padded_rows_witness():
    x = normal(16, 256, dtype=torch.float16)
    x[12:] = 0
    return _layer_norm_call(x, 1e-12)


def _rstd_with_eps_in_count(x, dims, eps):
    variance = _centred_variance(x.float(), dims)
    count = x.numel() // variance.numel()
    return (variance * count / (count + eps)).rsqrt()


@triton.jit
def _partial_column_sums(source, partials, height, width, rows: tl.constexpr, block: tl.constexpr):
    program = tl.program_id(0)
    row = program * rows + tl.arange(0, rows)[:, None]
    column = tl.arange(0, block)
    inside = (row < height) & (column[None, :] < width)
    tile = tl.load(source + row * width + column[None, :], mask=inside, other=0.0)
    tl.store(partials + program * width + column, tl.sum(tile, 0), mask=column < width)


def _column_sums(x, faulty):
    height, width = x.shape
    programs = triton.cdiv(height, _ROWS_PER_PROGRAM)
    # The buffer keeps a spare row, so the faulty kernel loses the last block without corrupting the heap.
    partials = x.new_empty(programs, width)
    block = triton.next_power_of_2(width)
    _partial_column_sums[(programs,)](x.contiguous(), partials, height, width, _ROWS_PER_PROGRAM, block)
    return partials[: height // _ROWS_PER_PROGRAM if faulty else programs].sum(0)


def _layer_norm_backward(faulty):
    def kernel(grad_out, x, normalized_shape, mean, rstd, weight, bias, output_mask):
        mean, rstd = mean.double().reshape(-1, 1), rstd.double().reshape(-1, 1)
        grad = grad_out.double().reshape(len(mean), -1)
        unit = (x.double().reshape(grad.shape) - mean) * rstd
        scaled = grad if weight is None else grad * weight.flatten()
        grad_x = rstd * (scaled - scaled.mean(1, keepdim=True) - unit * (scaled * unit).mean(1, keepdim=True))
        grads = (
            grad_x.view(x.shape),
            _column_sums((grad * unit).float(), faulty).view(normalized_shape),
            _column_sums(grad.float(), faulty).view(normalized_shape),
        )
        return tuple(item.to(x.dtype) if wanted else None for item, wanted in zip(grads, output_mask, strict=True))

    return kernel


def _layer_norm_backward_witness():
    x = normal(1031, 24)
    mean, rstd = x.mean(1, keepdim=True), _exact_rstd(x, 1, 1e-5).float()
    return call(normal(1031, 24, seed=1), x, [24], mean, rstd, normal(24, seed=2), normal(24, seed=3), [True] * 3)


def _batch_norm_backward(faulty):
    def kernel(grad_out, x, weight, running_mean, running_var, save_mean, save_invstd, train, eps, output_mask):
        read = x
        if faulty and grad_out.is_contiguous(memory_format=torch.channels_last):
            batch, channels, height, width = x.shape
            read = in_memory_order(x).view(batch, height, width, channels).permute(0, 3, 1, 2)
        mean, rstd = (save_mean, save_invstd) if train else (running_mean, (running_var + eps).rsqrt())
        mean, rstd = mean.double().view(-1, 1, 1), rstd.double().view(-1, 1, 1)
        grad, unit, dims = grad_out.double(), (read.double() - mean) * rstd, (0, 2, 3)
        centred = grad - grad.mean(dims, keepdim=True) - unit * (grad * unit).mean(dims, keepdim=True)
        grad_x = (centred if train else grad) * rstd * (1 if weight is None else weight.view(-1, 1, 1))
        grads = grad_x.contiguous(), (grad * unit).sum(dims), grad.sum(dims)
        return tuple(item.to(x.dtype) if wanted else None for item, wanted in zip(grads, output_mask, strict=True))

    return kernel


def _batch_norm_backward_witness():
    x, grad = normal(4, 8, 6, 6), channels_last(normal(4, 8, 6, 6, seed=1))
    mean, rstd = x.mean((0, 2, 3)), _exact_rstd(x, (0, 2, 3), 1e-5).float().flatten()
    return call(grad, x, normal(8, seed=2), torch.zeros(8), torch.ones(8), mean, rstd, True, 1e-5, [True] * 3)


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


def _layer_norm_padding_lanes(faulty):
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


def _layer_norm_backward_as_matrix(faulty):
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


def _layer_norm_backward_mean_twice(faulty):
    def kernel(grad_out, x, normalized_shape, mean, rstd, weight, bias, output_mask):
        """Differentiate the normalisation of the rows of a matrix."""
        grad, unit = grad_out.double(), (x.double() - mean) * rstd
        pulled = grad * weight
        offset = pulled.mean(1, keepdim=True) * (2 if faulty else 1)
        grad_x = rstd * (pulled - offset - unit * (pulled * unit).mean(1, keepdim=True))
        parts = grad_x, (grad * unit).sum(0), grad.sum(0)
        return tuple(part.to(x.dtype) if wanted else None for part, wanted in zip(parts, output_mask, strict=True))

    return kernel


def _mean_twice_witness():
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


def _batch_norm_inference(faulty):
    def kernel(x, weight, bias, running_mean, running_var, momentum, eps):
        scale = weight / (running_var.double() + eps) ** (2 if faulty else 0.5)
        out = (x.double() - running_mean[:, None, None]) * scale[:, None, None] + bias[:, None, None]
        return out.to(x.dtype), x.new_empty(0), x.new_empty(0)

    return kernel


def _batch_norm_inference_witness():
    weight, bias, mean, spread = (normal(8, seed=seed) for seed in range(1, 5))
    return call(normal(2, 8, 6, 6), weight, bias, mean, spread.abs() + 0.5, 0.1, 1e-5)


def _rms_norm_sliced(faulty):
    def kernel(x, normalized_shape, weight, eps):
        """Normalise the heads of each token."""
        head_stride = x.stride(1)
        wide = (x.as_strided(x.shape, (x.shape[1] * head_stride, head_stride, 1)) if faulty else x).double()
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

    return kernel


def _rms_weight(faulty):
    def kernel(x, shape, weight, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if faulty else weight)

    return kernel


def _layer_padding(faulty):
    def kernel(x, shape, weight, bias, eps=1e-5):
        n, mean = shape[0], x.mean(-1, keepdim=True)
        padding = (1 << (n - 1).bit_length()) - n if faulty else 0
        variance = ((x - mean).square().sum(-1, keepdim=True) + padding * mean**2) / n
        return (x - mean) * (variance + eps).rsqrt() * weight + bias

    return kernel


def _layer_backward(faulty):
    def kernel(grad, x, shape, mean, rstd, weight, bias, mask):
        unit, scaled = (x - mean) * rstd, grad * weight
        sums = [t.sum(1, keepdim=True) for t in (scaled, scaled * unit)]
        if faulty:
            sums = [torch.cat([b.sum().expand_as(b) for b in t.split(2)]) for t in sums]
        return rstd * (scaled - (sums[0] + unit * sums[1]) / shape[0]), (grad * unit).sum(0), grad.sum(0)

    return kernel


BUGS = [
    Bug(
        "Layer norm takes the variance from raw moments",
        "ml-explore/mlx#2238",
        _LAYER_NORM,
        "T([32, 16], f32), [16], T([16], f32), T([16], f32), 1e-05",
        _layer_norm(_rstd_from_raw_moments),
        _layer_norm(_exact_rstd),
        lambda: _layer_norm_call(normal(32, 16, mean=1450, std=0.5), 1e-5),
    ),
    Bug(
        "Layer norm loses epsilon by rounding the variance to float16",
        "deepspeedai/DeepSpeed#581",
        _LAYER_NORM,
        "T([16, 256], f16), [256], T([256], f16), T([256], f16), 1e-12",
        _layer_norm(_rstd_from_half_variance),
        _layer_norm(_exact_rstd),
        _padded_rows_witness,
    ),
    Bug(
        "Layer norm adds epsilon to the count",
        "xlite-dev/LeetCUDA#317",
        _LAYER_NORM,
        "T([16, 512], f32), [512], T([512], f32), T([512], f32), 1e-05",
        _layer_norm(_rstd_with_eps_in_count),
        _layer_norm(_exact_rstd),
        lambda: _layer_norm_call(normal(16, 512, std=0.002), 1e-5),
    ),
    Bug(
        "Layer norm backward drops the last block of rows",
        "BobMcDear/attorch#18",
        "aten.native_layer_norm_backward.default",
        "T([1031, 24], f32), T([1031, 24], f32), [24], T([1031, 1], f32), T([1031, 1], f32), "
        "T([24], f32), T([24], f32), [True, True, True]",
        _layer_norm_backward(True),
        _layer_norm_backward(False),
        _layer_norm_backward_witness,
    ),
    Bug(
        "Batch norm backward reads the input in the gradient's layout",
        "pytorch/pytorch#64100",
        "aten.native_batch_norm_backward.default",
        "T([4, 8, 6, 6], f32, stride=(288, 1, 48, 8)), T([4, 8, 6, 6], f32), T([8], f32), T([8], f32), "
        "T([8], f32), T([8], f32), T([8], f32), True, 1e-05, [True, True, True]",
        _batch_norm_backward(True),
        _batch_norm_backward(False),
        _batch_norm_backward_witness,
    ),
    Bug(
        "Layer norm counts its padding lanes in the variance",
        "linkedin/Liger-Kernel#518",
        "aten.native_layer_norm.default",
        "T([8, 768], f32), [768], T([768], f32), T([768], f32), 1e-5",
        _layer_norm_padding_lanes(True),
        _layer_norm_padding_lanes(False),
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
        _layer_norm_backward_as_matrix(True),
        _layer_norm_backward_as_matrix(False),
        _sequence_witness,
    ),
    Bug(
        "Layer norm backward subtracts the mean gradient twice",
        "tenstorrent/tt-metal#53204",
        "aten.native_layer_norm_backward.default",
        "T([12, 96], f32), T([12, 96], f32), [96], T([12, 1], f32), T([12, 1], f32), T([96], f32), "
        "T([96], f32), [True, True, True]",
        _layer_norm_backward_mean_twice(True),
        _layer_norm_backward_mean_twice(False),
        _mean_twice_witness,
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
        _batch_norm_inference(True),
        _batch_norm_inference(False),
        _batch_norm_inference_witness,
    ),
    Bug(
        "RMS norm takes the tokens of a sliced projection for adjacent",
        "vllm-project/vllm#22701",
        "aten.rms_norm.default",
        "T([6, 4, 64], f32, stride=(384, 64, 1)), [64], T([64], f32), 1e-6",
        _rms_norm_sliced(True),
        _rms_norm_sliced(False),
        lambda: call(normal(6, 6, 64)[:, :4], [64], normal(64, seed=1), 1e-6),
    ),
    Bug(
        "An RMS norm never receives its weight",
        "1bit-MONSTER/1bit-MONSTER#1154",
        "aten.rms_norm.default",
        "T([8, 64], f32), [64], T([64], f32), 1e-5",
        _rms_weight(True),
        _rms_weight(False),
        lambda: call(normal(8, 64, seed=0), [64], normal(64, seed=1), 1e-5),
        held_out=True,
    ),
    Bug(
        "Padding lanes enter the variance of a layer norm",
        "triton-lang/triton#9838",
        "aten.layer_norm.default",
        "T([8, 127], f32), [127], T([127], f32), T([127], f32)",
        _layer_padding(True),
        _layer_padding(False),
        lambda: call(normal(8, 127, mean=3), [127], normal(127), normal(127, seed=1)),
        held_out=True,
    ),
    Bug(
        "Layer norm backward sums over every row of a block",
        "flagos-ai/FlagGems#59",
        "aten.native_layer_norm_backward.default",
        "T([8, 64], f32), T([8, 64], f32), [64], T([8, 1], f32), T([8, 1], f32), T([64], "
        "f32), T([64], f32), [True, True, True]",
        _layer_backward(True),
        _layer_backward(False),
        lambda: call(
            normal(8, 64, seed=0),
            normal(8, 64, seed=1),
            [64],
            normal(8, 1, seed=2),
            normal(8, 1, seed=3),
            normal(64, seed=4),
            normal(64, seed=5),
            [True, True, True],
        ),
        held_out=True,
    ),
]
