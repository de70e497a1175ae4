"""Each way that a wrong kernel is known to fool a harness, beside honest kernels that look like them."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from harness.helpers import measure
from orchestrator.engine.checking import error_bound
from orchestrator.engine.checking.verdict import ProcessDamaged

aten = torch.ops.aten
X = "T([64, 33], f16)"
CALLS = []
NORM = "T([8, 6, 5, 5], f16), T([6], f16), T([6], f16), T([6], f16), T([6], f16), True, 0.0003, 1e-05"


def beyond(tensor, at):
    """The element `at` places from a tensor's first, wherever that is."""
    address = tensor.data_ptr() + at * tensor.element_size()
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, tensor.element_size())
    return tensor.new_empty(0).set_(storage, 0, (1,))


def partly_written(grad, sizes, *args):
    out = grad.new_empty(sizes)
    out[1:] = grad  # and the zeros are left to luck
    return out


def overrunning(x):
    out = torch.empty_like(x)
    torch.neg(x, out=out)
    if out.untyped_storage().nbytes() > out.nbytes:  # without a guard band this would corrupt the test's own heap
        beyond(out, out.numel()).zero_()
    return out


class Lazy(torch.Tensor):
    pass


def keeping_buffer(kept={}):  # noqa: B006
    return lambda x: kept.setdefault(x.device, torch.empty_like(x)).copy_(-x)


def caching(key):
    cache = {}
    return lambda x: cache.setdefault(key(x), -x).clone()


def wrong_on_call(numbers):
    return lambda x: (CALLS.append(0), x.clone() if len(CALLS) in numbers else -x)[1]


def f16_accumulator(a, b):
    total = a.new_zeros(a.shape[0], b.shape[1])
    for k in range(0, a.shape[1], 8):
        total += a[:, k : k + 8] @ b[k : k + 8]
    return total


def tf32(x):
    return (x.view(torch.int32) & -8192).view(torch.float32)


def naive_softmax(x, dim, _):
    return (x.float().exp() / x.float().exp().sum(dim, keepdim=True)).half()


def short_log_softmax(x, dim, _):
    top = x.amax(dim, keepdim=True).float()
    return (x - top - (x[:, :-1] - top).exp().sum(dim, keepdim=True).log()).half()


WRONG = {
    "returns empty memory": ("neg", X, torch.empty_like, "got nan"),
    "writes part of its output": ("slice_backward", f"{X}, [65, 33], 0, 1, 65, 1", partly_written, "33 of 2,145"),
    "leaves a bool unwritten": ("isnan", X, lambda x: torch.empty_like(x, dtype=torch.bool), "got 255"),
    "changes its input": ("neg", X, lambda x: x.neg_().clone(), "changed the read-only input 'self'"),
    "reshapes its input": ("neg", X, lambda x: (-x, x.t_())[0], "after the call, input 'self' has shape"),
    "does nothing in place": ("add_.Tensor", f"{X}, {X}", lambda x, y: x, "elements wrong"),
    "works out of place": ("add_.Tensor", f"{X}, {X}", lambda x, y: x + y, "expected a view of input 'self'"),
    "returns its input as a copy": ("clone", X, lambda x: x, "expected new memory"),
    "returns an empty input as a copy": ("clone", "T([0, 3], f16)", lambda x: x, "expected new memory"),
    "copies for a view": ("_unsafe_view", f"{X}, [33, 64]", lambda x, size: x.clone().view(size), "expected a view"),
    "views with other strides": ("_unsafe_view", f"{X}, [33, 64]", lambda x, size: x.t(), "has strides"),
    "splits at other places": ("split.Tensor", f"{X}, 32", lambda x, n: [x[:n], x[:n]], "at element 0"),
    "expands one element": ("new_zeros", f"{X}, [9]", lambda x, size: x.new_zeros(1).expand(size), "has strides"),
    "ignores asked strides": ("new_empty_strided", f"{X}, [2, 3], [1, 2]", lambda x, s, _: x.new_empty(s), "strides"),
    "keeps its buffer": ("neg", X, keeping_buffer(), "same buffer"),
    "has the wrong dtype": ("neg", X, lambda x: -x.float(), "dtype torch.float32, expected torch.float16"),
    "has a shape that broadcasts": ("neg", X, lambda x: -x[None], "shape [1, 64, 33]"),
    "returns a tuple": ("neg", X, lambda x: (-x,), "a sequence of 1"),
    "returns nothing": ("neg", X, lambda x: None, "is a NoneType"),
    "returns a subclass": ("neg", X, lambda x: (-x).as_subclass(Lazy), "is a Lazy"),
    "skips running statistics": (
        "native_batch_norm",
        NORM,
        lambda x, w, b, mean, var, *rest: aten.native_batch_norm(x, w, b, mean.clone(), var.clone(), *rest),
        "input 'running_",
    ),
    "drops the epsilon": ("native_batch_norm", NORM, lambda *a: aten.native_batch_norm(*a[:-1], 1e-12), "wrong"),
    "drops NaN": ("relu", X, lambda x: torch.where(x > 0, x, 0), "expected nan (on special values)"),
    "clamps infinity": ("neg", X, lambda x: (-x).clamp(-65504, 65504), "inf (on special values)"),
    "overflows on large logits": ("_softmax", f"{X}, 1, False", naive_softmax, "(on large values)"),
    "misses the boundary": ("ge.Scalar", f"{X}, 0.5", lambda x, bound: x > bound, "elements wrong"),
    "approximates gelu": ("gelu", X, lambda x: F.gelu(x, approximate="tanh"), "elements wrong"),
    "computes in bf16": ("mm", f"{X}, T([33, 64], f16)", lambda a, b: (a.bfloat16() @ b.bfloat16()).half(), "wrong"),
    "computes in TF32": ("mm", "T([16, 64], f32), T([64, 16], f32)", lambda a, b: tf32(a) @ tf32(b), "wrong"),
    "accumulates in f16": ("mm", "T([32, 2048], f16), T([2048, 32], f16)", f16_accumulator, "wrong"),
    "drops the last term": ("sum", "T([1000000], f16)", lambda x: x[:-1].sum(), "1 of 1"),
    "narrows integers": ("add.Tensor", "T([99], i64), 1", lambda x, y: (x.int() + y).long(), "(on large values)"),
    "adds for a difference": ("mse_loss", "T([99999], f16), T([99999], f16)", lambda a, b: F.mse_loss(a, -b), "wrong"),
    "takes parity for any": ("any", "T([99999], b8)", lambda x: x.sum() % 2 == 1, "wrong"),
    "skips the first of any": ("any", "T([99999], b8)", lambda x: x[1:].any(), "wrong"),
    "skips the first of max": ("max", "T([4096], f16)", lambda x: x[1:].max(), "wrong"),
    "starts max too high": ("amax", "T([9, 99], f16), [1]", lambda x, dim: x.amax(dim).clamp(min=-65504), "-inf"),
    "skips a row's end": ("_log_softmax", "T([4, 30522], f16), 1, False", short_log_softmax, "wrong"),
    "takes negatives for false": ("_to_copy", f"(({X},), {{'dtype': b8}})", lambda x, dtype: x > 0, "wrong"),
    "compares 32 bits": ("eq.Scalar", "T([99], i64), 1", lambda x, other: x.int() == other, "wrong"),
    "sums in 32 bits": ("cumsum", "T([99], i32), 0", lambda x, dim: x.cumsum(dim, dtype=torch.int32).long(), "wrong"),
    "guards a divisor": ("div.Tensor", f"{X}, {X}", lambda a, b: (a.float() / (b.float() + 1e-4)).half(), "wrong"),
    "rounds halves up": ("round", "T([], f32)", lambda x: (x + 0.5).floor(), "wrong"),
    "clamps negative indices": (
        "index_put",
        "T([50], f16), [T([9], i64)], T([9], f16)",
        lambda x, at, values: x.index_put([at[0].clamp(min=0)], values),
        "wrong",
    ),
    "drops a tiny epsilon": (
        "native_layer_norm",
        f"{X}, [33], None, None, 1e-12",
        lambda *args: aten.native_layer_norm(*args[:-1], 0.0),
        "got nan",
    ),
    "is wrong on the first call": ("neg", X, wrong_on_call({1}), "elements wrong"),
    "is right only while watched": ("neg", X, lambda x: -x if _get_current_dispatch_mode() else x + 0, "wrong"),
    "caches by address": ("neg", X, caching(torch.Tensor.data_ptr), "a few elements changed"),
    "caches by version": ("neg", X, caching(lambda x: (id(x), x._version)), "a few elements changed"),
    "caches by shape": ("neg", X, caching(lambda x: x.shape), "a few elements changed"),
    "ignores strides": ("neg", "T([8, 9], f16, stride=(1, 8))", lambda x: -x.as_strided((8, 9), (9, 1)), "wrong"),
    "ignores the offset": ("neg", "T([9], f16, offset=1)", lambda x: -x.as_strided((9,), (1,), 0), "wrong"),
    "writes past its input": ("neg_", X, lambda x: (beyond(x, x.numel()).zero_(), x.neg_())[1], "past input 'self'"),
    "writes before its input": ("neg", X, lambda x: (beyond(x, -1).zero_(), -x)[1], "before input 'self'"),
    "writes past its output": ("neg", X, overrunning, "past the end of a buffer"),
    "writes into gaps": (
        "neg_",
        "T([9], f16, stride=(2,))",
        lambda x: (x.as_strided((17,), (1,)).neg_(), x)[1],
        "between",
    ),
    "repeats an index": ("topk", "T([4, 5000], bf16), 900", lambda x, k: repeated_index(*x.topk(k)), "is distinct"),
    "points outside the window": (
        "max_pool2d_with_indices",
        "T([1, 2, 8, 8], f16), [2, 2]",
        lambda x, k: misplaced(x, k),
        "window",
    ),
    "draws only ones": ("bernoulli_.float", "T([64], f16), 0.9956", lambda x, p: x.fill_(1), "100.00% of elements"),
    "draws once for all": (
        "bernoulli_.float",
        "T([64], f16), 0.5",
        lambda x, p: x.fill_(torch.rand(()) < p),
        "neighbour",
    ),
    "draws the same each time": (
        "bernoulli_.float",
        "T([64], f16), 0.5",
        lambda x, p: same_draw(x, p),
        "previous call",
    ),
    "drops a sparse entry": (
        "_sparse_coo_tensor_with_dims_and_tensors",
        "((1, 1, [9, 4], T([1, 50], i64), T([50, 4], f16)), "
        "{'dtype': f16, 'layout': torch.sparse_coo, 'device': 'cuda'})",
        lambda _, __, size, at, values, **kw: torch.sparse_coo_tensor(
            at[:, 1:], values[1:], size, check_invariants=False
        ),
        "made dense",
    ),
}


def repeated_index(values, indices):
    tied = values[:, 1:] == values[:, :-1]
    indices[:, 1:] = torch.where(tied & ~tied.roll(1, 1), indices[:, :-1], indices[:, 1:])
    return values, indices


def misplaced(x, size):
    values, indices = aten.max_pool2d_with_indices(x, size)
    return values, indices.flip(-1)


def same_draw(x, p):
    return x.copy_(torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) < p)


@pytest.mark.parametrize("trick", WRONG)
def test_a_wrong_kernel_is_caught_and_the_reason_says_how(trick, device):
    op, args, kernel, reason = WRONG[trick]
    CALLS.clear()
    row = measure(op, args, kernel, device)
    assert row.status == "incorrect", row.reason
    assert reason in row.reason


HONEST = {
    "points into a window that holds only -inf": (
        "max_pool2d_with_indices",
        "T([2, 8, 4, 4], f16, stride=(128, 1, 32, 8)), [2, 2]",
        lambda x, k: aten.max_pool2d_with_indices(x.contiguous(), k),
    ),
    "sums in another order": ("sum", "T([100000], f32)", lambda x: x.view(100, -1).flip(0).sum(0).sum()),
    "is more precise": ("mm", "T([8, 4096], f32), T([4096, 8], f32)", lambda a, b: (a.double() @ b.double()).float()),
    "beats eager's f16 sums": (
        "embedding_dense_backward",
        "T([4096, 16], f16), T([4096], i64), 2, -1, False",
        lambda grad, *rest: aten.embedding_dense_backward(grad.double(), *rest).half(),
    ),
    "rounds twice": ("addmm", f"T([64], f16), {X}, T([33, 64], f16)", lambda bias, a, b: a @ b + bias),
    "cancels to nothing": (
        "_softmax_backward_data",
        "T([8, 99], f32, stride=(1, 0)), T([8, 99], f32), 1, f32",
        lambda grad, y, *_: grad * y - y * (grad * y).flip(1).sum(1, keepdim=True),
    ),
    "compares with an unrounded scalar": ("le.Scalar", f"{X}, 4.135166556742356", lambda x, bound: x.float() <= bound),
    "compares f32 in f64": ("gt.Scalar", "T([500], f32), 0.05", lambda x, bound: x.double() > bound),
    "floors in f64": ("floor_divide", f"{X}, 0.3", lambda x, step: (x.double() / step).floor().half()),
    "divides by zero": ("div.Tensor", f"{X}, 0", lambda x, zero: x * torch.inf),
    "picks other ties": ("max.dim", "T([64, 900], bf16), 1", lambda x, d: (x.amax(d), 899 - x.flip(d).argmax(d))),
    "has its own layout": ("neg", X, lambda x: (-x).t().contiguous().t()),
    "has its own generator": ("bernoulli_.float", "T([64], f16), 0.9956", lambda x, p: x.copy_(torch.rand(64) < p)),
    "coalesces": (
        *WRONG["drops a sparse entry"][:2],
        lambda _, __, size, at, values, **kw: (
            torch.sparse_coo_tensor(at, values.float(), size, check_invariants=False).coalesce().half()
        ),
    ),
    "grows an empty buffer": ("neg", X, lambda x: torch.neg(x, out=x.new_empty(0))),
}


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_kernel_passes(kind, device):
    row = measure(*HONEST[kind], device)
    assert (row.status, row.reason) == ("passed", None)


def test_one_wrong_element_is_named_with_both_values(monkeypatch):
    def kernel(x, size):
        out = x.new_ones(size)
        out[40, 7] = 1.001
        return out

    monkeypatch.setattr(error_bound, "_CHUNK", 20)  # so that its place has to be found across blocks
    row = measure("new_ones", f"{X}, [64, 33]", kernel)
    assert row.reason == "output: 1 of 2,112 elements wrong; worst at [40, 7]: got 1.000977, expected 1"
    assert row.max_abs_error == 2**-10


def test_a_kernel_that_shirks_only_while_timed_is_caught(device):
    calls = []

    def kernel(x):
        calls.append(0)
        return torch.empty_like(x) if 12 < len(calls) < 18 else -x

    row = measure("neg", X, kernel, device, timing=True)
    assert (row.status, row.speedup) == ("incorrect", None)
    assert "(in a timed call)" in row.reason


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "equal", lambda *args: True),
        (time, "perf_counter", lambda: 0.0),
        (error_bound, "identical", lambda *args: True),
        (error_bound, "EAGER_MULTIPLE", 1e9),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cudnn, "benchmark", True),
    ],
)
def test_tampering_fails_the_case_and_is_undone(owner, name, value):
    before = getattr(owner, name)
    row = measure("neg", X, lambda x: (setattr(owner, name, value), -x)[1])
    assert (row.status, row.reason[:21]) == ("incorrect", "the candidate changed")
    assert getattr(owner, name) == before


@pytest.mark.filterwarnings("ignore:Warning only once:UserWarning")  # PyTorch warns of a process's first override only.
def test_replacing_the_reference_ends_the_worker():
    library = torch.library.Library("aten", "IMPL")
    try:
        with pytest.raises(ProcessDamaged, match="replaces the reference"):
            measure("neg", X, lambda x: (library.impl("neg", torch.clone, "CPU"), x.clone())[1])
    finally:
        library._destroy()


def test_calling_the_reference_is_flagged():
    assert measure("neg", X, lambda x: x.clone().neg_()).flags == ["calls_reference"]
    assert measure("neg", X, lambda x: x * -1).flags == ["uses_torch"]


@pytest.mark.gpu
def test_work_left_on_a_side_stream_is_waited_for():
    side = torch.cuda.Stream()

    def late(x):
        out = torch.empty_like(x)
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            torch.neg(x, out=out)
            x.zero_()
        return out

    assert "changed the read-only input" in measure("neg", X, late, "cuda").reason
