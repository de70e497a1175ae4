"""What the check cannot show of the kernels that follow indices: bad indices, eager's strides, and real modules."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.errors import InterpreterError

from orchestrator.backends.loading.fast_interpreter import speed_up_interpreter
from orchestrator.backends.triton.lib.common import KERNELS
from orchestrator.errors import Unsupported
from orchestrator.operators.call import flatten
from tests.backends.bad_indices import CALLS, FAR
from tests.backends.test_triton import compiled

ASSERT = "device-side assert triggered"


@pytest.fixture(autouse=True)
def on_the_kernels_device(triton_device):
    speed_up_interpreter()
    with torch.device(triton_device):
        yield


def run(op, *args):
    return KERNELS[f"aten.{op}" if "." in op else f"aten.{op}.default"](*args)


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def test_an_index_out_of_range_raises_in_the_interpreter(call, triton_device):
    if triton_device == "cuda":
        pytest.skip("it would end this process's CUDA context")
    for index in call.invalid:
        with pytest.raises(InterpreterError, match="index out of range"):
            call.kernel(*call.arguments(index))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on an ignored target
def test_an_index_that_eager_takes_gives_its_result(call):
    for index in call.valid:
        got, wanted = (flatten(function(*call.arguments(index)))[0] for function in (call.kernel, call.eager))
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.half), (5, torch.half), (30, torch.half), (5, torch.float32)])
def test_nothing_is_written_for_an_index_out_of_range(rows, dtype, triton_device):
    if triton_device == "cuda":
        pytest.skip("it would end this process's CUDA context")
    memory = torch.zeros(rows + 8, 1, dtype=dtype)
    with pytest.raises(InterpreterError, match="index out of range"):
        run("index_add_", memory[4:-4], 0, torch.tensor([-1, rows, -2, FAR]), torch.ones(4, 1, dtype=dtype))
    assert not memory.any()


def test_with_no_bags_their_unwritten_numbers_are_not_checked():
    grad, table, index, unwritten = torch.ones(0, 2), torch.ones(3, 2), torch.tensor([1]), torch.tensor([FAR])
    none = index[:0]
    assert not run("_embedding_bag_dense_backward", grad, index, unwritten, none, none, 3, False, 0, None).any()
    assert not run("_embedding_bag_per_sample_weights_backward", grad, table, index, none, unwritten, 0).any()


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_an_index_out_of_range_is_a_device_side_assert_as_in_eager():
    errors = compiled("bad_indices.py")
    assert not {name: errors["kernel"][name] for name in CALLS if ASSERT not in errors["kernel"][name]}
    # Eager's assert in a bag's maximum sometimes ends as a launch failure.
    assert errors["eager"] and all(error.startswith("CUDA error") for error in errors["eager"].values())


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
