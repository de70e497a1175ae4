"""Bugs in matrix products and convolutions."""

import torch
from torch.nn import functional

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.second.layout import as_packed_rows
from benchmarks.reported_bugs.values import call, normal

_SPLITS = 6


def _split_mm(faulty):
    def kernel(x, mat2):
        workspace = x.dtype if faulty else torch.float64
        pairs = zip(x.double().chunk(_SPLITS, 1), mat2.double().chunk(_SPLITS, 0), strict=True)
        return sum((left @ right).to(workspace) for left, right in pairs).to(x.dtype)

    return kernel


def _addmm(faulty):
    def kernel(x, mat1, mat2, *, beta=1, alpha=1):
        product = alpha * (mat1.double() @ mat2.double())
        bias = x[0] if faulty and x.dim() == 2 else x
        return (product + beta * bias.double() if beta else product).to(x.dtype)

    return kernel


def _linear(faulty):
    def kernel(x, weight, bias=None):
        out = x.double() @ (as_packed_rows(weight) if faulty else weight).double().t()
        return (out if bias is None else out + bias.double()).to(x.dtype)

    return kernel


def _convolution_backward(faulty):
    def kernel(
        grad_output, x, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, output_mask
    ):
        """Return the input gradient alone, which one product for each phase of the stride fills."""
        full = torch.nn.grad.conv2d_input(
            x.shape, weight.double(), grad_output.double(), stride, padding, dilation, groups
        )
        out = x.new_zeros(x.shape)
        phases = [(row, column) for row in range(stride[0]) for column in range(stride[1])]
        for row, column in phases[:1] if faulty else phases:
            cells = ..., slice(row, None, stride[0]), slice(column, None, stride[1])
            out[cells] = full[cells]
        return out, None, None

    return kernel


def _strided_witness():
    tensors = normal(2, 12, 7, 7), normal(2, 8, 14, 14, seed=1), normal(12, 8, 3, 3, seed=2)
    return call(*tensors, None, [2, 2], [1, 1], [1, 1], False, [0, 0], 1, [True, False, False])


def _transposed_convolution(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
        full = functional.conv_transpose2d(
            x.double(), weight.double(), bias.double(), stride, 0, output_padding, groups, dilation
        )
        height, width = full.shape[2] - 2 * padding[0], full.shape[3] - 2 * padding[1]
        # The faulty kernel unpacks (top, bottom, left, right) as (top, left, bottom, right).
        top, left = padding[0], padding[0 if faulty else 1]
        return full[..., top : top + height, left : left + width].to(x.dtype).contiguous()

    return kernel


def _oblong_witness():
    tensors = normal(2, 6, 9, 9), normal(6, 4, 3, 5, seed=1), normal(4, seed=2)
    return call(*tensors, [1, 1], [1, 2], [1, 1], True, [0, 0], 1)


BUGS = [
    Bug(
        "A split product adds its partial sums in bfloat16",
        "modular/modular#7165",
        "aten.mm.default",
        "T([16, 1536], bf16), T([1536, 48], bf16)",
        _split_mm(True),
        _split_mm(False),
        lambda: call(normal(16, 1536, dtype=torch.bfloat16), normal(1536, 48, dtype=torch.bfloat16, seed=1)),
    ),
    Bug(
        "Addmm takes only the first row of a full bias",
        "flagos-ai/FlagGems#553",
        "aten.addmm.default",
        "T([24, 40], f32), T([24, 64], f32), T([64, 40], f32)",
        _addmm(True),
        _addmm(False),
        lambda: call(normal(24, 40), normal(24, 64, seed=1), normal(64, 40, seed=2)),
    ),
    Bug(
        "A linear layer reads a sliced weight as contiguous",
        "pytorch/pytorch#161641",
        "aten.linear.default",
        "T([10, 32], f32), T([24, 32], f32, stride=(64, 1))",
        _linear(True),
        _linear(False),
        lambda: call(normal(10, 32), normal(48, 32, seed=1)[::2]),
    ),
    Bug(
        "A strided input gradient fills only the first phase",
        "ROCm/rocm-libraries#7732",
        "aten.convolution_backward.default",
        "T([2, 12, 7, 7], f32), T([2, 8, 14, 14], f32), T([12, 8, 3, 3], f32), None, [2, 2], [1, 1], [1, 1], "
        "False, [0, 0], 1, [True, False, False]",
        _convolution_backward(True),
        _convolution_backward(False),
        _strided_witness,
    ),
    Bug(
        "A transposed convolution mixes up the order of its paddings",
        "robertknight/rten#1399",
        "aten.convolution.default",
        "T([2, 6, 9, 9], f32), T([6, 4, 3, 5], f32), T([4], f32), [1, 1], [1, 2], [1, 1], True, [0, 0], 1",
        _transposed_convolution(True),
        _transposed_convolution(False),
        _oblong_witness,
    ),
]
