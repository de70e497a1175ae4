"""A call for each way in which a kernel reads an index, with the values that are valid there and some that are not.

As a script, it makes each call on a GPU with an invalid index, in a process of its own, and prints the errors as JSON.
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton.runtime.cache

from orchestrator.backends.triton.kernels.fused import PROBLEM_KERNELS
from orchestrator.backends.triton.lib.common import KERNELS
from orchestrator.operators.problems import llm

aten = torch.ops.aten
FAR = 2**32 + 1  # It is 1 once narrowed to 32 bits.


@dataclass(frozen=True)
class IndexCall:
    op: object
    arguments: Callable  # Of the one index that varies.
    valid: tuple[int, ...]
    invalid: tuple[int, ...]
    eager_asserts: bool = True  # On CUDA. Otherwise it may go out of bounds.

    @property
    def kernel(self):
        return KERNELS[str(self.op)] if self.op else PROBLEM_KERNELS["cross_entropy"]

    @property
    def eager(self):
        return self.op or llm.cross_entropy


def values(*shape, dtype=torch.float16):
    """Small whole numbers, whose sums are exact."""
    return (torch.arange(torch.Size(shape).numel()) % 3 - 1).view(shape).to(dtype)


def ending_in(index, count=3, dtype=torch.int64):
    return torch.tensor([1] * (count - 1) + [index], dtype=dtype)


def plain(op, size, arguments, also_valid=(), eager_asserts=True):
    invalid = tuple(index for index in (size, -1, FAR) if index not in also_valid)
    return IndexCall(op, arguments, (0, size - 1, *also_valid), invalid, eager_asserts)


def wrapping(op, size, arguments):
    return IndexCall(op, arguments, (-size, -1, size - 1), (size, -size - 1, FAR))


def adding(rows, count, dtype=torch.float16):
    def arguments(index):
        return values(rows, 2, dtype=dtype), 0, ending_in(index, count), values(count, 2, dtype=dtype)

    return plain(aten.index_add_.default, rows, arguments)


def table_gradient(rows, count, padding):
    def arguments(index):
        return values(count, 2), ending_in(index, count), rows, padding, False

    return plain(aten.embedding_dense_backward.default, rows, arguments, [padding], eager_asserts=False)


def bags(mode):
    def arguments(index):
        return values(5, 2), ending_in(index, 200), torch.tensor([0, 2]), False, mode

    return plain(aten._embedding_bag.default, 5, arguments)


def bag_gradient(rows, index=1, bag=1, maximum=1, mode=0):
    books = ending_in(bag), torch.tensor([1, 2]), ending_in(maximum, 4).view(2, 2)
    return values(2, 2, dtype=torch.float32), ending_in(index), *books, rows, False, mode, None


def weights_gradient(index=1, bag=1):
    return values(2, 2), values(5, 2), ending_in(index), torch.tensor([0, 0]), ending_in(bag), 0


def loss(index, count, reduction):
    return values(count, 5, dtype=torch.float32), ending_in(index, count), None, reduction, -100


BAG_BACKWARD = aten._embedding_bag_dense_backward.default
WEIGHTS_BACKWARD = aten._embedding_bag_per_sample_weights_backward.default
CALLS = {
    "embedding": plain(aten.embedding.default, 5, lambda i: (values(5, 8), ending_in(i))),
    "index_select": IndexCall(
        aten.index_select.default, lambda i: (values(2, 5), 1, ending_in(i, dtype=torch.int32)), (0, 4), (-1, 5)
    ),
    "gather": plain(aten.gather.default, 5, lambda i: (values(5), 0, ending_in(i))),
    "index": wrapping(aten.index.Tensor, 5, lambda i: (values(2, 5), [ending_in(0), ending_in(i)])),
    "scatter": plain(aten.scatter.src, 5, lambda i: (values(5), 0, ending_in(i, 2), values(2))),
    "scatter_add": plain(aten.scatter_add.default, 5, lambda i: (values(5), 0, ending_in(i), values(3))),
    "index_add to a crowded table": adding(3, 7000),
    "index_add to a few rows": adding(50, 3),
    "index_add in f32": adding(5, 3, torch.float32),
    "index_put": wrapping(aten.index_put_.default, 5, lambda i: (values(5), [ending_in(i, 2)], values(2))),
    "index_put of a few sums": wrapping(
        aten.index_put.default, 5, lambda i: (values(5), [ending_in(i)], values(3), True)
    ),
    "embedding backward, few rows": table_gradient(3, 200, -1),
    "embedding backward, slots": table_gradient(40, 3, 2),
    "bag sum": bags(0),
    "bag max": bags(2),
    "bag offsets": IndexCall(
        aten._embedding_bag.default,
        lambda i: (values(5, 2), ending_in(0, 4), torch.tensor([0, 2, i])),
        (2, 4),
        (1, -1, 5, FAR),
    ),
    "bag backward": IndexCall(BAG_BACKWARD, lambda i: bag_gradient(40, i), (0, 39), (40, -2, FAR), eager_asserts=False),
    "bag backward's bags": plain(BAG_BACKWARD, 2, lambda i: bag_gradient(40, bag=i), eager_asserts=False),
    "bag backward's bags, few rows": plain(BAG_BACKWARD, 2, lambda i: bag_gradient(3, bag=i), eager_asserts=False),
    "bag backward's maxima": IndexCall(
        BAG_BACKWARD, lambda i: bag_gradient(5, maximum=i, mode=2), (0, 4), (5, FAR), eager_asserts=False
    ),
    "weights backward": IndexCall(WEIGHTS_BACKWARD, weights_gradient, (0, 4), (5, -2, FAR), eager_asserts=False),
    "weights backward's bags": plain(WEIGHTS_BACKWARD, 2, lambda i: weights_gradient(bag=i), eager_asserts=False),
    "nll_loss": plain(aten.nll_loss_forward.default, 5, lambda i: loss(i, 3, 0), [-100]),
    "nll_loss in two launches": plain(aten.nll_loss_forward.default, 5, lambda i: loss(i, 600, 1), [-100]),
    "nll_loss backward": plain(
        aten.nll_loss_backward.default, 5, lambda i: (torch.ones(()), *loss(i, 3, 1), torch.ones(())), [-100]
    ),
    "cross_entropy": plain(None, 5, lambda i: loss(i, 3, 0)[:2], [-100]),
}


def error_of(side, name):
    """A valid call comes first, so that the error can only be the index's."""
    call = CALLS[name]
    function = getattr(call, side)
    torch.set_default_device("cuda")
    function(*call.arguments(call.valid[0]))
    torch.cuda.synchronize()
    try:
        function(*call.arguments(call.invalid[0]))
        torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return "no error"


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "w")
    os.dup2(sys.stderr.fileno(), 1)  # The driver prints the asserts' messages.
    triton.runtime.cache.triton_key()  # A hash of all of Triton, which each process would else work out.
    jobs = [("kernel", name) for name in CALLS] + [("eager", name) for name in CALLS if CALLS[name].eager_asserts]
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count(), 12), maxtasksperchild=1) as fresh_processes:
        errors = {"kernel": {}, "eager": {}}
        for (side, name), error in zip(jobs, fresh_processes.starmap(error_of, jobs, chunksize=1), strict=True):
            errors[side][name] = error
    print(json.dumps(errors), file=results, flush=True)
