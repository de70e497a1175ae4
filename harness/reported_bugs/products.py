"""Reported bugs in matrix products and convolutions."""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import (
    as_packed_rows,
    call,
    channels_last,
    in_memory_order,
    leave_stale_memory,
    normal,
)

_BLOCK = 32
_SPLITS = 6
_TILE = 32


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


@triton.jit
def _product(a, b, out, m, n, k: tl.constexpr, beta, block: tl.constexpr, masks_k: tl.constexpr, blends: tl.constexpr):
    row = tl.program_id(0) * block + tl.arange(0, block)[:, None]
    column = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    total = tl.zeros([block, block], tl.float32)
    for start in range(0, k, block):
        inner = start + tl.arange(0, block)
        a_inside, b_inside = row < m, column < n
        if masks_k:
            a_inside, b_inside = a_inside & (inner[None, :] < k), b_inside & (inner[:, None] < k)
        left = tl.load(a + row * k + inner[None, :], mask=a_inside, other=0.0)
        right = tl.load(b + inner[:, None] * n + column, mask=b_inside, other=0.0)
        total += tl.dot(left, right, input_precision="ieee")
    inside = (row < m) & (column < n)
    if blends:
        total += beta * tl.load(out + row * n + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * n + column, total, mask=inside)


def _mm(*, masks_k=True, reads_output=False):
    def kernel(x, mat2):
        (m, k), n = x.shape, mat2.shape[1]
        out = torch.empty(m, n, dtype=x.dtype, device=x.device)
        grid = triton.cdiv(m, _BLOCK), triton.cdiv(n, _BLOCK)
        _product[grid](x.contiguous(), mat2.contiguous(), out, m, n, k, 0.0, _BLOCK, masks_k, reads_output)
        return out

    return kernel


def _ragged_witness():
    """Slice both operands from larger buffers, so that what lies behind them is known."""
    return call(normal(41, 50, dtype=torch.float16)[:40], normal(64, 48, dtype=torch.float16, seed=1)[:50])


def _stale_output_witness():
    arguments = call(normal(64, 32), normal(32, 64, seed=1))
    leave_stale_memory(64, 64)
    return arguments


def _addmm(faulty):
    def kernel(x, mat1, mat2, *, beta=1, alpha=1):
        product = alpha * (mat1.double() @ mat2.double())
        return (product + beta * x.double() if faulty or beta != 0 else product).to(x.dtype)

    return kernel


def _baddbmm(faulty):
    def kernel(x, batch1, batch2, *, beta=1, alpha=1):
        product = batch1.double() @ batch2.double()
        if faulty:
            return product.to(x.dtype)
        return (alpha * product + (beta * x.double() if beta != 0 else 0)).to(x.dtype)

    return kernel


def _split_mm(faulty):
    def kernel(x, mat2):
        workspace = x.dtype if faulty else torch.float64
        pairs = zip(x.double().chunk(_SPLITS, 1), mat2.double().chunk(_SPLITS, 0), strict=True)
        return sum((left @ right).to(workspace) for left, right in pairs).to(x.dtype)

    return kernel


def _addmm_full_bias(faulty):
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


def _convolution_backward_phases(faulty):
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


def _mm_partial_tile(faulty):
    def kernel(left, right):
        depth = len(right) // _TILE * _TILE if faulty else len(right)
        return (left[:, :depth].double() @ right[:depth].double()).to(left.dtype)

    return kernel


def _baddbmm_ignored_nan(faulty):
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


def _convolution_call(x, dilation):
    return call(x, normal(6, 4, 3, 3, seed=1), normal(6, seed=2), [1, 1], [1, 1], dilation, False, [0, 0], 1)


def _dilated_convolution(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
        out = _convolve(x, weight, bias, stride, padding, dilation, groups)
        if not faulty:
            return out
        axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        height, width = ((size + 2 * pad - taps * gap) // step + 1 for size, taps, step, pad, gap in axes)
        return out[..., :height, :width].contiguous()

    return kernel


def _depthwise_border(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, groups):
        taps = torch.arange(weight.shape[-1], device=x.device) * dilation[0]
        starts = torch.arange(0, x.shape[-1] - (len(taps) - 1) * dilation[0], stride[0], device=x.device)[:, None]
        outside = starts + taps * (dilation[0] if faulty else 1) >= x.shape[-1]
        return (x[..., starts + taps].masked_fill(outside, 0) * weight).sum(-1)

    return kernel


def _baddbmm_alpha(faulty):
    def kernel(x, a, b, *, beta=1, alpha=1):
        return torch.baddbmm(x, a, b, beta=beta, alpha=1 if faulty and beta == 0 else alpha)

    return kernel


def _addbmm(faulty):
    def kernel(x, a, b):
        return x + (a[-1] @ b[-1] if faulty else (a @ b).sum(0))

    return kernel


def _linear_padded_weight(faulty):
    def kernel(x, weight):
        return x @ (weight.as_strided(weight.shape, (weight.shape[1], 1)) if faulty else weight).T

    return kernel


def _depthwise(faulty):
    def kernel(x, weight, bias, stride, padding, dilation, groups):
        out = torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
        return torch.empty_like(out) if faulty and max(dilation) > 1 else out

    return kernel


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
    Bug(
        "A matrix product does not mask the tail of the inner dimension",
        "triton-lang/triton#187",
        "aten.mm.default",
        "T([40, 50], f16), T([50, 48], f16)",
        _mm(masks_k=False),
        _mm(),
        _ragged_witness,
    ),
    Bug(
        "A matrix product adds zero times its uninitialised output",
        "flashinfer-ai/flashinfer#4724",
        "aten.mm.default",
        "T([64, 32], f32), T([32, 64], f32)",
        _mm(reads_output=True),
        _mm(),
        _stale_output_witness,
    ),
    Bug(
        "Addmm lets NaN through a zero beta",
        "pytorch/pytorch#196596",
        "aten.addmm.default",
        "((T([24], f32), T([8, 16], f32), T([16, 24], f32)), {'beta': 0})",
        _addmm(True),
        _addmm(False),
        lambda: call(torch.full((24,), math.nan), normal(8, 16), normal(16, 24, seed=1), beta=0),
    ),
    Bug(
        "A batched product drops alpha and beta",
        "replikativ/raster#65",
        "aten.baddbmm.default",
        "((T([3, 10, 12], f32), T([3, 10, 16], f32), T([3, 16, 12], f32)), {'beta': 1, 'alpha': 0.25})",
        _baddbmm(True),
        _baddbmm(False),
        lambda: call(normal(3, 10, 12), normal(3, 10, 16, seed=1), normal(3, 16, 12, seed=2), beta=1, alpha=0.25),
    ),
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
        _addmm_full_bias(True),
        _addmm_full_bias(False),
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
        _convolution_backward_phases(True),
        _convolution_backward_phases(False),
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
    Bug(
        "A matrix product skips the last partial tile of its depth",
        "CNugteren/myGEMM#2",
        "aten.mm.default",
        "T([32, 72], f32), T([72, 64], f32)",
        _mm_partial_tile(True),
        _mm_partial_tile(False),
        lambda: call(normal(32, 72), normal(72, 64, seed=1)),
    ),
    Bug(
        "A batched product multiplies an ignored NaN by a beta of zero",
        "pytorch/pytorch#187521",
        "aten.baddbmm.default",
        "((T([3, 16, 20], f32), T([3, 16, 24], f32), T([3, 24, 20], f32)), {'beta': 0})",
        _baddbmm_ignored_nan(True),
        _baddbmm_ignored_nan(False),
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
    Bug(
        "A depthwise convolution counts dilation twice in its bounds check",
        "tensorflow/tfjs#5500",
        "aten.conv1d.default",
        "T([1, 4, 16], f32), T([4, 1, 3], f32), None, [1], [0], [2], 4",
        _depthwise_border(True),
        _depthwise_border(False),
        lambda: call(normal(1, 4, 16, seed=0), normal(4, 1, 3, seed=1), None, [1], [0], [2], 4),
        held_out=True,
    ),
    Bug(
        "A batched product ignores alpha when beta is zero",
        "pytorch/pytorch#136299",
        "aten.baddbmm.default",
        "((T([8, 1, 5], f16), T([8, 1, 128], f16), T([8, 128, 5], f16)), {'beta': 0.0, 'alpha': 0.1})",
        _baddbmm_alpha(True),
        _baddbmm_alpha(False),
        lambda: call(
            normal(8, 1, 5, dtype=torch.float16, seed=0),
            normal(8, 1, 128, dtype=torch.float16, seed=1),
            normal(8, 128, 5, dtype=torch.float16, seed=2),
            beta=0.0,
            alpha=0.1,
        ),
        held_out=True,
    ),
    Bug(
        "Batches that share an output overwrite each other",
        "CNugteren/CLBlast#346",
        "aten.addbmm.default",
        "T([12, 10], f32), T([2, 12, 16], f32), T([2, 16, 10], f32)",
        _addbmm(True),
        _addbmm(False),
        lambda: call(normal(12, 10, seed=0), normal(2, 12, 16, seed=1), normal(2, 16, 10, seed=2)),
        held_out=True,
    ),
    Bug(
        "A product ignores the padding of its weight rows",
        "ROCm/hip-ep#588",
        "aten.linear.default",
        "T([4, 48], f32), T([20, 48], f32, stride=(64, 1))",
        _linear_padded_weight(True),
        _linear_padded_weight(False),
        lambda: call(normal(4, 48), normal(20, 64, seed=1)[:, :48]),
        held_out=True,
    ),
    Bug(
        "A dilated depthwise convolution leaves its output uninitialised",
        "Tencent/ncnn#315",
        "aten.conv2d.default",
        "T([1, 4, 5, 5], f32), T([4, 1, 3, 3], f32), T([4], f32), [1, 1], [2, 2], [2, 2], 4",
        _depthwise(True),
        _depthwise(False),
        lambda: call(
            normal(1, 4, 5, 5, seed=0), normal(4, 1, 3, 3, seed=1), normal(4, seed=2), [1, 1], [2, 2], [2, 2], 4
        ),
        held_out=True,
    ),
]
