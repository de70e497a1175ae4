"""Bugs in indexing, scattering, padding and concatenation."""

import torch
import triton
import triton.language as tl

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, channels_last, in_memory_order, integers, normal


def _embedding_backward(faulty):
    def kernel(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq):
        rows = indices.flatten()
        grad = grad_output.double().reshape(len(rows), -1)
        if scale_grad_by_freq:
            grad = grad / rows.bincount(minlength=num_weights)[rows, None]
        table = grad.new_zeros(num_weights, grad.shape[1]).index_add_(0, rows, grad)
        if not faulty and padding_idx >= 0:
            table[padding_idx] = 0
        return table.to(grad_output.dtype)

    return kernel


def _embedding_witness():
    tokens = integers(1, 1000, 4, 32)
    tokens[:, 24:] = 0
    return call(normal(4, 32, 16), tokens, 1000, 0, False)


def _scatter_add(faulty):
    def kernel(x, dim, index, src):
        if faulty:
            # Row-major offsets run past an expanded index. They wrap here, so that no write goes astray.
            stored = index[tuple(slice(None) if stride else slice(1) for stride in index.stride())].flatten()
            index = stored[torch.arange(index.numel(), device=x.device) % len(stored)].view(index.shape)
        return x.double().scatter_add(dim, index, src.double()).to(x.dtype)

    return kernel


def _index_add(faulty):
    def kernel(x, dim, index, source, *, alpha=1):
        before = x.double().movedim(dim, 0)
        after = before.clone()
        for place, row in zip(index.tolist(), source.double().unbind(dim), strict=True):
            after[place] = (before if faulty else after)[place] + alpha * row
        return after.movedim(0, dim).to(x.dtype)

    return kernel


def _pad(faulty):
    def kernel(x, pad, value=0):
        if faulty:
            half = torch.tensor([value, value], dtype=torch.bfloat16)
            value = half.view(torch.float32).item()
        left, right, top, bottom = pad
        height, width = x.shape[-2:]
        out = x.new_full((*x.shape[:-2], top + height + bottom, left + width + right), value)
        out[..., top : top + height, left : left + width] = x
        return out

    return kernel


@triton.jit
def _shift_right(source, target, size, left, value, block: tl.constexpr, faulty: tl.constexpr):
    place = tl.program_id(0) * block + tl.arange(0, block)
    inside = place < size + left
    readable = inside
    if not faulty:
        readable = inside & (place >= left)
    loaded = tl.load(source + place - left, mask=readable, other=0.0)
    tl.store(target + place, tl.where(place < left, value, loaded), mask=inside)


def _pad_vector_left(faulty):
    def kernel(x, pad, value=0):
        out = x.new_empty(len(x) + pad[0])
        _shift_right[(triton.cdiv(len(out), 128),)](x.contiguous(), out, len(x), pad[0], float(value), 128, faulty)
        return out

    return kernel


def _cat(faulty):
    def kernel(tensors, dim=0):
        if not faulty:
            return torch.cat(tensors, dim)
        blocks = torch.cat([in_memory_order(item) for item in tensors], dim)
        batch, channels, height, width = blocks.shape
        return blocks.view(batch, height, width, channels).permute(0, 3, 1, 2)

    return kernel


BUGS = [
    Bug(
        "Embedding backward ignores the padding index",
        "pytorch/pytorch#27731",
        "aten.embedding_dense_backward.default",
        "T([4, 32, 16], f32), T([4, 32], i64), 1000, 0, False",
        _embedding_backward(True),
        _embedding_backward(False),
        _embedding_witness,
    ),
    Bug(
        "Scatter-add reads an expanded index as contiguous",
        "flagos-ai/Torch-FL#349",
        "aten.scatter_add.default",
        "T([40, 12], f32), 0, T([340, 12], i64, stride=(1, 0)), T([340, 12], f32)",
        _scatter_add(True),
        _scatter_add(False),
        lambda: call(normal(40, 12), 0, integers(0, 40, 340, 1).expand(340, 12), normal(340, 12, seed=1)),
    ),
    Bug(
        "Repeated indices overwrite each other instead of adding",
        "PaddlePaddle/Paddle#18038",
        "aten.index_add.default",
        "T([200, 16], f32), 0, T([24], i64), T([24, 16], f32)",
        _index_add(True),
        _index_add(False),
        lambda: call(normal(200, 16), 0, integers(0, 10, 24), normal(24, 16, seed=1)),
    ),
    Bug(
        "A float32 pad value is packed as two bfloat16 halves",
        "tenstorrent/tt-metal#54223",
        "aten.constant_pad_nd.default",
        "T([1, 1, 32, 64], f32), [0, 32, 0, 32], 7.0",
        _pad(True),
        _pad(False),
        lambda: call(normal(1, 1, 32, 64), [0, 32, 0, 32], 7.0),
    ),
    Bug(
        "A select hides a read before the start of the input",
        "vllm-project/vllm-ascend#16275",
        "aten.constant_pad_nd.default",
        "T([300], f32), [1, 0], 0.0",
        _pad_vector_left(True),
        _pad_vector_left(False),
        None,
    ),
    Bug(
        "Concatenation copies channels-last inputs as row-major blocks",
        "pytorch/executorch#21865",
        "aten.cat.default",
        "[T([2, 3, 4, 5], f32, stride=(60, 1, 15, 3)), T([2, 6, 4, 5], f32, stride=(120, 1, 30, 6))], 1",
        _cat(True),
        _cat(False),
        lambda: call([channels_last(normal(2, 3, 4, 5)), channels_last(normal(2, 6, 4, 5, seed=1))], 1),
    ),
]
