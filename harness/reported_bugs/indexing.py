"""Reported bugs in operators that take indices."""

import math

import torch

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, integers, normal

_INDICES_PER_LOAD = 32
_SHORT_INPUT = 768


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


def _scatter_max(faulty):
    def kernel(x, dim, index, src, reduce, *, include_self=True):
        """Scatter maxima that leave the destination's own values out."""
        start = x.scatter(dim, index, 0.0 if faulty else -math.inf)
        return start.scatter_reduce(dim, index, src, reduce)

    return kernel


def _scatter_witness():
    return call(normal(20, 16), 0, integers(0, 20, 120, 16), -normal(120, 16, seed=1).abs(), "amax", include_self=False)


def _embedding_backward_by_frequency(faulty):
    def kernel(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq):
        rows, grad = indices.flatten(), grad_output.double().flatten(0, -2)
        out = grad.new_zeros(num_weights, grad.shape[1]).index_add(0, rows, grad)
        if scale_grad_by_freq and not faulty:
            out = out / rows.bincount(minlength=num_weights).clamp_min(1)[:, None]
        if padding_idx >= 0:
            out[padding_idx] = 0
        return out.to(grad_output.dtype)

    return kernel


def _index(faulty):
    def kernel(x, indices):
        row, column = indices
        if not faulty:
            row, column = row % x.shape[0], column % x.shape[1]
        # The first element stands in for whatever lies before the input.
        return x.flatten()[(row * x.shape[1] + column).clamp_min(0)]

    return kernel


def _bag_mean(faulty):
    def kernel(
        weight,
        indices,
        offsets,
        scale_grad_by_freq=False,
        mode=0,
        sparse=False,
        per_sample_weights=None,
        include_last_offset=False,
        padding_idx=-1,
    ):
        """Average each bag, and return the bookkeeping as the CPU operator does."""
        sizes = offsets.diff(append=offsets.new_tensor([len(indices)]))
        bag = torch.bucketize(torch.arange(len(indices), device=indices.device), offsets, right=True) - 1
        total = weight.new_zeros(len(offsets), weight.shape[1], dtype=torch.float64)
        total.index_add_(0, bag, weight[indices].double())
        out = total / (sizes if faulty else sizes.clamp_min(1))[:, None]
        return out.to(weight.dtype), bag, sizes, sizes.clone()

    return kernel


def _empty_bag_witness():
    return call(normal(50, 16), integers(0, 50, 40), torch.tensor([0, 4, 9, 9, 17, 22, 30, 36]), False, 1)


def _gather(faulty):
    def kernel(x, dim, index, *, sparse_grad=False):
        """Gather along the first axis of a matrix."""
        if faulty and index.shape[1] == 1:
            # The path for an expanded index copies whole rows, of which the output has room for only the start.
            return x[index[:, 0]].flatten()[: len(index)].view(index.shape).clone()
        return x[index, torch.arange(index.shape[1], device=x.device)]

    return kernel


def _index_select(faulty):
    def kernel(x, dim, index):
        loaded = index.clone()
        if faulty:
            # Zero stands in for the entries that are never loaded.
            loaded[_INDICES_PER_LOAD:] = 0
        return x.movedim(dim, 0)[loaded].movedim(0, dim).contiguous()

    return kernel


def _embedding_backward_padding_row(faulty):
    def kernel(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq):
        """Sum the gradients of each row, without scaling by frequency."""
        grad = grad_output.double().flatten(0, -2)
        out = grad.new_zeros(num_weights, grad.shape[1]).index_add(0, indices.flatten(), grad)
        if padding_idx >= 0 and not (faulty and indices.numel() > _SHORT_INPUT):
            out[padding_idx] = 0
        return out.to(grad_output.dtype)

    return kernel


def _gather_backward(faulty):
    def kernel(grad, x, dim, index, sparse_grad):
        out = grad.new_zeros(x.shape, dtype=torch.float64)
        return (out.scatter if faulty else out.scatter_add)(dim, index, grad.double()).to(grad.dtype)

    return kernel


def _gather_width(faulty):
    def kernel(x, dim, index):
        position = torch.arange(index.numel(), device=x.device).view(index.shape)
        return x[position // (x if faulty else index).shape[1], index]

    return kernel


def _gather_broadcast(faulty):
    def kernel(x, dim, index):
        if faulty and index.stride(1) == 0:
            # Wrapping stands in for the reads beyond the buffer.
            index = index[:, 0].repeat(index.shape[1]).view(index.shape)
        return x.gather(dim, index)

    return kernel


def _scatter_rank(faulty):
    def kernel(x, dim, index, source):
        if faulty and x.dim() > 4:
            return x.flatten(0, -4).scatter_add(dim, index.flatten(0, -4), source.flatten(0, -4)).view(x.shape)
        return x.scatter_add(dim, index, source)

    return kernel


def _stale_scatter(faulty):
    def kernel(x, dim, index, source):
        return x.clone() if faulty and x.shape[dim] == 1 else x.index_add(dim, index, source)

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
        "A scattered maximum starts from zero",
        "rusty1s/pytorch_scatter#24",
        "aten.scatter_reduce.two",
        "((T([20, 16], f32), 0, T([120, 16], i64), T([120, 16], f32), 'amax'), {'include_self': False})",
        _scatter_max(True),
        _scatter_max(False),
        _scatter_witness,
    ),
    Bug(
        "An embedding gradient is not scaled by how often an index repeats",
        "pytorch/pytorch#190061",
        "aten.embedding_dense_backward.default",
        "T([4, 12, 32], f32), T([4, 12], i64), 500, -1, True",
        _embedding_backward_by_frequency(True),
        _embedding_backward_by_frequency(False),
        lambda: call(normal(4, 12, 32), integers(0, 30, 4, 12), 500, -1, True),
    ),
    Bug(
        "A negative index is not counted from the end",
        "apache/tvm#20316",
        "aten.index.Tensor",
        "T([30, 20], f32), [T([64], i64), T([64], i64)]",
        _index(True),
        _index(False),
        lambda: call(normal(30, 20), [integers(0, 30, 64), integers(-20, 20, 64, seed=1)]),
    ),
    Bug(
        "The mean of an empty bag is NaN",
        "pytorch/pytorch#11739",
        "aten._embedding_bag.default",
        "T([50, 16], f32), T([40], i64), T([8], i64), False, 1",
        _bag_mean(True),
        _bag_mean(False),
        _empty_bag_witness,
        "cpu",
    ),
    Bug(
        "A gather takes an index of one column for an expanded one",
        "pytorch/pytorch#99709",
        "aten.gather.default",
        "T([20, 12], f32), 0, T([20, 1], i64)",
        _gather(True),
        _gather(False),
        lambda: call(normal(20, 12), 0, integers(0, 20, 20, 1)),
    ),
    Bug(
        "An index selection loads only its first 32 indices",
        "torch-spyre/torch-spyre#3851",
        "aten.index_select.default",
        "T([128, 32], f16), 0, T([64], i32)",
        _index_select(True),
        _index_select(False),
        lambda: call(normal(128, 32, dtype=torch.float16), 0, integers(0, 128, 64).int()),
    ),
    Bug(
        "The padding row of an embedding gets a gradient on long inputs",
        "pytorch/pytorch#28716",
        "aten.embedding_dense_backward.default",
        "T([1, 800, 8], f32), T([1, 800], i64), 10, 0, False",
        _embedding_backward_padding_row(True),
        _embedding_backward_padding_row(False),
        lambda: call(normal(1, 800, 8), integers(0, 10, 1, 800), 10, 0, False),
    ),
    Bug(
        "Gather backward overwrites the gradients of repeated indices",
        "pytorch/pytorch#1631",
        "aten.gather_backward.default",
        "T([8, 12], f32), T([8, 40], f32), 1, T([8, 12], i64), False",
        _gather_backward(True),
        _gather_backward(False),
        lambda: call(normal(8, 12), normal(8, 40, seed=1), 1, integers(0, 40, 8, 12), False),
    ),
    Bug(
        "A gather finds its row with the width of the input",
        "chelsea0x3b/dfdx#588",
        "aten.gather.default",
        "T([8, 20], f32), 1, T([8, 12], i64)",
        _gather_width(True),
        _gather_width(False),
        lambda: call(normal(8, 20), 1, integers(0, 20, 8, 12)),
        held_out=True,
    ),
    Bug(
        "A gather ignores the strides of a broadcast index",
        "tracel-ai/burn#3337",
        "aten.gather.default",
        "T([8, 20], f32), 1, T([8, 6], i64, stride=(1, 0))",
        _gather_broadcast(True),
        _gather_broadcast(False),
        lambda: call(normal(8, 20), 1, integers(0, 20, 8, 1).expand(8, 6)),
        held_out=True,
    ),
    Bug(
        "A scatter of rank five merges unequal leading axes",
        "tenstorrent/tt-metal#56875",
        "aten.scatter_add.default",
        "T([2, 3, 4, 5, 6], f32), -1, T([2, 2, 4, 5, 6], i64), T([2, 2, 4, 5, 6], f32)",
        _scatter_rank(True),
        _scatter_rank(False),
        lambda: call(normal(2, 3, 4, 5, 6), -1, integers(0, 6, 2, 2, 4, 5, 6), normal(2, 2, 4, 5, 6, seed=1)),
        held_out=True,
    ),
    Bug(
        "A scatter into one row is read before it is written",
        "pytorch/pytorch#191571",
        "aten.index_add.default",
        "T([1, 4], f32), 0, T([8], i64), T([8, 4], f32)",
        _stale_scatter(True),
        _stale_scatter(False),
        lambda: call(normal(1, 4), 0, integers(0, 1, 8), normal(8, 4, seed=1)),
        held_out=True,
    ),
]
