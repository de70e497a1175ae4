"""Bugs in pooling and upsampling."""

import math

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _avg_pool_backward(faulty):
    def kernel(grad_output, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override):
        """Differentiate a pooling without padding."""
        out = x.new_zeros(x.shape, dtype=torch.float64)
        for row in range(grad_output.shape[2]):
            for column in range(grad_output.shape[3]):
                top, left = row * stride[0], column * stride[1]
                window = out[..., top : top + kernel_size[0], left : left + kernel_size[1]]
                divisor = divisor_override or math.prod(kernel_size if faulty else window.shape[2:])
                window += grad_output[..., row, column, None, None].double() / divisor
        return out.to(x.dtype)

    return kernel


def _adaptive_avg_pool(faulty):
    def kernel(x, output_size):
        out = x.double()
        for dim, cells in zip((2, 3), output_size, strict=True):
            size, round_up = x.shape[dim], 0 if faulty else cells - 1
            spans = [(cell * size // cells, ((cell + 1) * size + round_up) // cells) for cell in range(cells)]
            out = torch.stack([out.narrow(dim, start, end - start).mean(dim) for start, end in spans], dim)
        return out.to(x.dtype)

    return kernel


def _max_pool(faulty):
    def kernel(x, kernel_size, stride=(), padding=0, dilation=1, ceil_mode=False):
        """Pool without padding or dilation."""

        def taps(image):
            return image.unfold(2, kernel_size[0], stride[0]).unfold(3, kernel_size[1], stride[1]).flatten(4).unbind(4)

        positions = torch.arange(x.shape[2] * x.shape[3], device=x.device).view(x.shape[2:]).expand(x.shape)
        (best, place), *others = zip(taps(x), taps(positions), strict=True)
        for item, position in others:
            take = item > best if faulty else (item > best) | item.isnan()
            best, place = torch.where(take, item, best), torch.where(take, position, place)
        return best.contiguous(), place.contiguous()

    return kernel


def _max_pool_witness():
    x = normal(2, 4, 12, 12)
    x[1, 2, 5, 7] = math.nan
    return call(x, [2, 2], [2, 2])


def _nearest_exact(faulty):
    def kernel(x, output_size, scales_h=None, scales_w=None):
        for dim, cells in zip((2, 3), output_size, strict=True):
            half_steps = 2 * torch.arange(cells, device=x.device) + (0 if faulty else 1)
            x = x.index_select(dim, half_steps * x.shape[dim] // (2 * cells))
        return x

    return kernel


def _nearest_backward(faulty):
    def kernel(grad_output, output_size, input_size, scales_h=None, scales_w=None):
        grad = grad_output.double()
        for dim, cells in zip((2, 3), output_size, strict=True):
            size, cell = input_size[dim], torch.arange(cells, device=grad.device)
            # Rounding an input pixel's window down hands each gradient to the last pixel that it covers.
            owner = ((cell + 1) * size - 1) // cells if faulty else cell * size // cells
            grad = grad.new_zeros(*grad.shape[:dim], size, *grad.shape[dim + 1 :]).index_add(dim, owner, grad)
        return grad.to(grad_output.dtype)

    return kernel


BUGS = [
    Bug(
        "Average pooling backward divides an overhanging window by the whole kernel",
        "tracel-ai/burn#5604",
        "aten.avg_pool2d_backward.default",
        "T([2, 4, 6, 6], f32), T([2, 4, 11, 11], f32), [2, 2], [2, 2], [0, 0], True, True, None",
        _avg_pool_backward(True),
        _avg_pool_backward(False),
        lambda: call(normal(2, 4, 6, 6), normal(2, 4, 11, 11, seed=1), [2, 2], [2, 2], [0, 0], True, True, None),
    ),
    Bug(
        "Adaptive pooling rounds the end of a window down",
        "flagos-ai/FlagGems#4915",
        "aten._adaptive_avg_pool2d.default",
        "T([2, 6, 17, 17], f32), [5, 5]",
        _adaptive_avg_pool(True),
        _adaptive_avg_pool(False),
        lambda: call(normal(2, 6, 17, 17), [5, 5]),
    ),
    Bug(
        "Max pooling drops a NaN that is not first in its window",
        "tracel-ai/burn#5662",
        "aten.max_pool2d_with_indices.default",
        "T([2, 4, 12, 12], f32), [2, 2], [2, 2]",
        _max_pool(True),
        _max_pool(False),
        _max_pool_witness,
    ),
    Bug(
        "Exact nearest upsampling omits the half pixel",
        "flagos-ai/FlagGems#5228",
        "aten._upsample_nearest_exact2d.default",
        "T([2, 3, 12, 12], f32), [20, 20]",
        _nearest_exact(True),
        _nearest_exact(False),
        lambda: call(normal(2, 3, 12, 12), [20, 20]),
    ),
    Bug(
        "Nearest downsampling sends its gradient to the opposite corner",
        "pytorch/pytorch#38985",
        "aten.upsample_nearest2d_backward.default",
        "T([2, 3, 4, 4], f32), [4, 4], [2, 3, 16, 16]",
        _nearest_backward(True),
        _nearest_backward(False),
        lambda: call(normal(2, 3, 4, 4), [4, 4], [2, 3, 16, 16]),
    ),
]
