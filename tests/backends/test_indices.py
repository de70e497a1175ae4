"""What the check cannot show of the kernels that follow indices: bad indices, eager's strides, and real modules."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.backends.fast_interpreter import speed_up_interpreter
from orchestrator.backends.triton.common import KERNELS
from orchestrator.errors import Unsupported

NAN = math.nan
FAR = 2**32 + 1  # It is 1 once narrowed to 32 bits.


@pytest.fixture(autouse=True)
def on_the_kernels_device(triton_device):
    speed_up_interpreter()
    with torch.device(triton_device):
        yield


def run(op, *args):
    return KERNELS[f"aten.{op}" if "." in op else f"aten.{op}.default"](*args)


def assert_is(got, expected):
    torch.testing.assert_close(got, torch.tensor(expected, dtype=got.dtype), rtol=0, atol=0, equal_nan=True)


def guarded(rows, dtype=torch.float16):
    """A column of 1, 2, 3..., and the memory around it, which holds 100."""
    memory = torch.full((rows + 8, 1), 100, dtype=dtype)
    memory[4:-4, 0] = torch.arange(1, rows + 1)
    return memory[4:-4], memory


def test_a_read_out_of_range_gives_nan_or_zero():
    index = torch.tensor([2, -1, 3, FAR, -4])
    assert_is(run("embedding", guarded(3)[0], index)[:, 0], [3, NAN, NAN, NAN, NAN])
    assert_is(run("index.Tensor", guarded(3, torch.int64)[0], [index])[:, 0], [3, 3, 0, 0, 0])


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.half), (5, torch.half), (30, torch.half), (5, torch.float32)])
def test_a_value_added_out_of_range_is_dropped(rows, dtype):
    table, memory = guarded(rows, dtype)
    expected = memory.clone()
    expected[4] += 1
    run("index_add_", table, 0, torch.tensor([-1, rows, 0, FAR]), torch.ones(4, 1, dtype=dtype))
    assert torch.equal(memory, expected)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_sample_out_of_range_has_no_gradient(rows):
    index = torch.tensor([-1, rows, 0, FAR])
    got = run("embedding_dense_backward", torch.ones(4, 1).half(), index, rows, -1, False)
    assert_is(got[:, 0], [1] + [0] * (rows - 1))


@pytest.mark.parametrize(("mode", "last"), [(0, 5), (2, 3)])
def test_an_index_out_of_range_spoils_only_its_bag(mode, last):
    index, starts = torch.tensor([0, FAR, 3, 1, 2]), torch.tensor([0, 2, 3, FAR])
    assert_is(run("_embedding_bag", guarded(3)[0], index, starts, False, mode)[0][:, 0], [NAN, NAN, last, 0])


def test_a_per_sample_weight_out_of_range_has_no_gradient():
    index, bags = torch.tensor([1, 3, -2, 1]), torch.tensor([2, 0, 0, 3])
    table = guarded(3)[0]
    assert_is(run("_embedding_bag_per_sample_weights_backward", table, table, index, bags[:1], bags, 0), [6, 0, 0, 0])


def test_a_target_out_of_range_has_a_loss_of_nan_and_no_gradient():
    scores, target = guarded(3)[0], torch.tensor([1, 0, -1])
    loss, total = run("nll_loss_forward", scores, target, None, 0, -100)
    assert_is(loss, [NAN, -2, NAN])
    assert_is(run("nll_loss_backward", scores[:, 0], scores, target, None, 0, -100, total)[:, 0], [0, -2, 0])


def test_ones_keep_adding_up_past_where_halves_stop():
    index, ones = torch.zeros(300, dtype=torch.int64), torch.ones(300, dtype=torch.bfloat16)
    for size in (2, 100, 2000):
        assert run("scatter_add", ones.new_zeros(size), 0, index, ones)[0] == 300


def test_results_have_eagers_strides():
    table = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    vector, matrix = torch.tensor([1, 0]), torch.tensor([[1, 0, 1], [0, 0, 1]]).t()
    calls = [("index.Tensor", table, indices) for indices in ([vector], [None, matrix], [matrix, None, matrix])]
    for op, *args in [*calls, ("index_select", table, 0, vector), ("index_add", table, 0, vector, table)]:
        name, _, overload = op.partition(".")
        assert run(op, *args).stride() == getattr(getattr(torch.ops.aten, name), overload or "default")(*args).stride()


def test_an_index_that_reaches_past_its_tensor_is_declined():
    with pytest.raises(Unsupported, match="does not fit"):
        run("gather", torch.ones(2, 3), 1, torch.zeros(3, 1, dtype=torch.int64))
    with pytest.raises(Unsupported, match="fewer values"):
        run("scatter_add", torch.ones(3), 0, torch.zeros(3, dtype=torch.int64), torch.ones(2))


class Using(TorchDispatchMode):
    def __init__(self, *ops):
        super().__init__()
        self.unused = {f"aten.{op}.default" for op in ops}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if str(op) not in self.unused:
            return op(*args, **kwargs or {})
        self.unused.remove(str(op))
        return KERNELS[str(op)](*args, **kwargs or {})


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("op", ["_embedding_bag", "_embedding_bag_backward"])
def test_a_bags_kernel_works_with_eagers_other_pass(op, mode):
    bag = torch.nn.EmbeddingBag(10, 3, mode=mode, padding_idx=4)
    index, starts, grad = torch.tensor([4, 1, 9, 4, 1, 2, 0]), torch.tensor([0, 1, 4, 4]), torch.randn(4, 3)
    expected = torch.autograd.grad(bag(index, starts), bag.weight, grad)
    with Using(op) as kernels:
        got = torch.autograd.grad(bag(index, starts), bag.weight, grad)
    assert not kernels.unused
    torch.testing.assert_close(got, expected)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    table, index = torch.zeros(2**21 + 3, 1024, dtype=torch.float16), torch.tensor([2**21 + 2, 0, 2**21 + 2])
    values = torch.randn(3, 1024).half()
    expected = torch.stack([values[0] + values[2], values[1], values[0] + values[2]])
    assert torch.equal(run("embedding", run("index_add_", table, 0, index, values), index), expected)
    assert torch.equal(run("_embedding_bag", table, index, torch.arange(3))[0], expected)
    gradient = run("embedding_dense_backward", values, index, len(table), -1, False)
    assert torch.equal(gradient, table)
    target = torch.full((len(table),), 1023)
    loss, total = run("nll_loss_forward", table, target, None, 0, -100)
    assert torch.equal(loss, -table[:, -1])
    gradient = run("nll_loss_backward", loss, table, target, None, 0, -100, total)
    table[:, :-1] = 0
    assert torch.equal(gradient, table)
