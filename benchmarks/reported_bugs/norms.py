"""Bugs in normalisations, forward and backward."""

import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, channels_last, in_memory_order, normal

_LAYER_NORM = "aten.native_layer_norm.default"
_ROWS_PER_PROGRAM = 32


def _centred_variance(x, dims):
    return (x - x.mean(dims, keepdim=True)).square().mean(dims, keepdim=True)


def _exact_rstd(x, dims, eps):
    return (_centred_variance(x.double(), dims) + eps).rsqrt()


def _rstd_from_raw_moments(x, dims, eps):
    x = x.float()
    return (x.square().mean(dims, keepdim=True) - x.mean(dims, keepdim=True).square() + eps).rsqrt()


def _rstd_from_half_variance(x, dims, eps):
    return (_centred_variance(x.float(), dims) + eps).half().float().rsqrt()


def _rstd_with_eps_in_count(x, dims, eps):
    variance = _centred_variance(x.float(), dims)
    count = x.numel() // variance.numel()
    return (variance * count / (count + eps)).rsqrt()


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


def _padded_rows_witness():
    x = normal(16, 256, dtype=torch.float16)
    x[12:] = 0
    return _layer_norm_call(x, 1e-12)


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
]
