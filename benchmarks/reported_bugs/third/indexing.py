"""Bugs in gathers, scatters and embeddings."""

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, normal

_INDICES_PER_LOAD = 32
_SHORT_INPUT = 768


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


def _embedding_backward(faulty):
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


BUGS = [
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
        _embedding_backward(True),
        _embedding_backward(False),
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
]
