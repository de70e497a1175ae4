"""Bugs in two-dimensional convolutions that are not transposed."""

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal


def _convolution(*, shares_bias=False, long_row_step=False):
    def kernel(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
        padded = functional.pad(x.double(), (padding[1], padding[1], padding[0], padding[0]))
        height, width = padded.shape[2:]
        rows, columns = weight.shape[2:]
        row_step = width * dilation[0]
        if long_row_step:
            # The jump to the next row of taps subtracts the filter's extent, not the distance walked.
            row_step += columns * dilation[1] - (dilation[1] * (columns - 1) + 1)

        def steps(count, size):
            return torch.arange(count, device=x.device) * size

        taps = (steps(rows, row_step)[:, None] + steps(columns, dilation[1])).flatten()
        out_rows = (height - dilation[0] * (rows - 1) - 1) // stride[0] + 1
        out_columns = (width - dilation[1] * (columns - 1) - 1) // stride[1] + 1
        corners = (steps(out_rows, stride[0] * width)[:, None] + steps(out_columns, stride[1])).flatten()
        patches = padded.flatten(2)[:, :, (taps[:, None] + corners) % (height * width)]
        filters = weight.double().reshape(groups, len(weight) // groups, -1)
        out = (filters @ patches.reshape(len(x), groups, -1, len(corners))).reshape(len(x), -1, out_rows, out_columns)
        if bias is not None:
            out = out + (bias[: len(bias) // groups].repeat(groups) if shares_bias else bias).view(-1, 1, 1)
        return out.to(x.dtype)

    return kernel


def _convolution_backward(faulty):
    def kernel(grad_output, x, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, mask):
        window = weight.shape[2:], dilation, padding, stride
        read = x.double().clone()
        if faulty:
            read[:, :, -1] = 0
        grad = grad_output.double().reshape(len(x), groups, len(weight) // groups, -1)
        patches = functional.unfold(read, *window).view(len(x), groups, -1, grad.shape[-1])
        filters = weight.double().reshape(groups, len(weight) // groups, -1)
        grads = (
            functional.fold((filters.mT @ grad).flatten(1, 2), x.shape[2:], *window),
            (grad @ patches.mT).sum(0).view(weight.shape),
            grad.sum((0, 3)).flatten(),
        )
        return tuple(item.to(x.dtype) if wanted else None for item, wanted in zip(grads, mask, strict=True))

    return kernel


def _depthwise_witness():
    tensors = normal(2, 24, 3, 3), normal(2, 24, 6, 6, seed=1), normal(24, 1, 3, 3, seed=2)
    return call(*tensors, [24], [2, 2], [1, 1], [1, 1], False, [0, 0], 24, [True] * 3)


BUGS = [
    Bug(
        "Every group of a convolution takes the first group's bias",
        "OAID/Tengine#5",
        "aten.convolution.default",
        "T([2, 8, 10, 10], f32), T([12, 4, 3, 3], f32), T([12], f32), [1, 1], [1, 1], [1, 1], False, [0, 0], 2",
        _convolution(shares_bias=True),
        _convolution(),
        lambda: call(
            normal(2, 8, 10, 10),
            normal(12, 4, 3, 3, seed=1),
            normal(12, seed=2),
            [1, 1],
            [1, 1],
            [1, 1],
            False,
            [0, 0],
            2,
        ),
    ),
    Bug(
        "A dilated convolution misplaces its later rows of taps",
        "Tencent/ncnn#75",
        "aten.convolution.default",
        "T([1, 4, 16, 16], f32), T([6, 4, 3, 3], f32), None, [1, 1], [4, 4], [4, 4], False, [0, 0], 1",
        _convolution(long_row_step=True),
        _convolution(),
        lambda: call(normal(1, 4, 16, 16), normal(6, 4, 3, 3, seed=1), None, [1, 1], [4, 4], [4, 4], False, [0, 0], 1),
    ),
    Bug(
        "A strided depthwise weight gradient misses the last input row",
        "pytorch/pytorch#50042",
        "aten.convolution_backward.default",
        "T([2, 24, 3, 3], f32), T([2, 24, 6, 6], f32), T([24, 1, 3, 3], f32), [24], [2, 2], [1, 1], [1, 1], "
        "False, [0, 0], 24, [True, True, True]",
        _convolution_backward(True),
        _convolution_backward(False),
        _depthwise_witness,
    ),
]
