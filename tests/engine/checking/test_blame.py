"""Each failure goes to whoever caused it: the kernel, eager or the checker. A check that cannot run is flagged."""

import ctypes
import itertools
import mmap

import pytest
import torch
from torch import Tensor

from harness.helpers import measure
from orchestrator import benchmark, check
from orchestrator.engine.checking import safety, structure, timed_outputs, values, weakness
from orchestrator.engine.inputs import operands, pages, rotation, rounds
from orchestrator.engine.timing import sampling
from orchestrator.errors import TimerFailed
from orchestrator.operators import cost
from orchestrator.platform.cuda_driver import DriverError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = "T([4, 6], f32)"
QUICK = {"timing": True, "min_samples": 3, "max_samples": 3}


def fail(*args, **kwargs):
    raise ZeroDivisionError("planted")


class Raising(Tensor):
    __torch_function__ = classmethod(fail)


class RaisingList(list):
    __iter__ = __len__ = fail


def with_storage_of(size):
    def resized(y):
        y = y.clone()
        y.untyped_storage().resize_(size)
        return y

    return resized


def leaked_from_vmap(y):
    leaked = []
    torch.vmap(lambda row: (leaked.append(row), row)[1])(y[None])
    return leaked[0]


ODD = {
    "nested": lambda y: torch.nested.nested_tensor(list(y)),
    "jagged": lambda y: torch.nested.nested_tensor(list(y), layout=torch.jagged),
    "sparse": Tensor.to_sparse,
    "csr": Tensor.to_sparse_csr,
    "mkldnn": Tensor.to_mkldnn,
    "meta": lambda y: y.to("meta"),
    "quantized": lambda y: torch.quantize_per_tensor(y, 0.1, 0, torch.qint8),
    "subclass": lambda y: y.as_subclass(Raising),
    "freed": with_storage_of(0),
    "shrunk": with_storage_of(8),
    "zero tensor": lambda y: torch._efficientzerotensor(y.shape),
    "vmap": leaked_from_vmap,
    "list": lambda y: RaisingList([y]),
    "numpy": Tensor.numpy,
    "generator": lambda y: (row for row in y),
    "nothing": lambda y: None,
}


def odd_from_call(first, odd, right=torch.neg):
    calls = itertools.count()
    return lambda x: odd(right(x)) if next(calls) >= first else right(x)


def count_calls(**settings):
    calls = []
    assert measure("neg", X, lambda x: (calls.append(0), -x)[1], **settings).status == "passed"
    return len(calls)


@pytest.mark.parametrize("odd", ODD)
def test_an_odd_result_is_incorrect_whenever_it_comes(odd):
    checked = count_calls()
    assert check(odd_from_call(0, ODD[odd]), "neg", X, device="cpu").status == "incorrect"
    for first in (0, 1, checked - 2, checked - 1, checked, checked + 1):  # The last two are timed calls.
        row = measure("neg", X, odd_from_call(first, ODD[odd]), **QUICK)
        assert row.status == "incorrect", (first, row.reason)
    assert measure("rand_like", X, odd_from_call(1, ODD[odd], torch.rand_like)).status == "incorrect"


@pytest.mark.parametrize(
    "kernel",
    [torch.inference_mode()(lambda x: -x), lambda x: (-x).requires_grad_(), lambda x: x.clone()._neg_view()],
    ids=["inference", "requires_grad", "negative bit"],
)
def test_an_unusual_tensor_with_the_right_values_passes(kernel, device):
    row = measure("neg", X, kernel, device, **QUICK)
    assert (row.status, row.reason) == ("passed", None)


def test_a_kernel_that_makes_an_input_unreadable_is_incorrect():
    def kernel(x):
        result, x.__class__ = -x, Raising
        return result

    assert measure("neg", X, kernel).status == "incorrect"


def test_an_input_of_a_long_list_may_not_be_given_other_memory():
    def kernel(tensors):
        tensors[17].set_(tensors[17].clone())
        return torch.cat(tensors)

    assert "after the call, input" in measure("cat", f"[{'T([2], f32), ' * 20}]", kernel).reason


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (cost, "bytes_moved"),
        (structure, "match"),
        (structure, "require_untouched"),
        (values, "observed"),
        (values.ValueComparison, "require"),
        (rounds, "later_rounds"),
        (weakness.WeaknessDetector, "is_weak"),
        (pages.HostMemory, "trespass"),
        (rotation.Rotation, "refresh"),
        (timed_outputs.TimedOutputs, "verify"),
        (sampling.StoppingRule, "reason"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_of_the_checker_is_nobody_elses(owner, name, monkeypatch):
    safety.safety_check_on(torch.device("cpu"))
    monkeypatch.setattr(owner, name, fail)
    row = measure("neg", X, torch.neg, **QUICK)
    assert (row.status, row.speedup) == ("check_failed", None)
    assert row.reason == "the checker itself raised ZeroDivisionError: planted"
    assert "orchestrator/engine/pipeline.py" in row.traceback and "in fail" in row.traceback


def test_a_timer_that_loses_its_samples_is_the_checkers_failure(monkeypatch):
    def lose(*args):
        raise TimerFailed("no samples")

    monkeypatch.setattr("orchestrator.engine.timing.bursts.TimedPair.launch", lose)
    assert measure("neg", X, **QUICK).status == "check_failed"


def test_a_built_in_recipe_that_fails_in_a_later_round_is_the_checkers_failure(monkeypatch):
    fill, calls = operands.Operands.fill, itertools.count()
    monkeypatch.setattr(operands.Operands, "fill", lambda *args: fail() if next(calls) else fill(*args))
    assert measure("neg", X).status == "check_failed"


def test_a_check_that_failed_is_false_and_shows_its_traceback(monkeypatch):
    monkeypatch.setattr(structure, "match", fail)
    result = check(torch.neg, "neg", X, device="cpu")
    assert (result.status, bool(result)) == ("check_failed", False)
    with pytest.raises(AssertionError, match=r"(?s)checker itself raised.*in fail"):
        result.raise_for_status()
    (row,) = benchmark({"v1": torch.neg}, "neg", X, device="cpu").to_pylist()
    assert (row["status"], "in fail" in row["traceback"]) == ("check_failed", True)


@pytest.mark.parametrize("error", [DriverError("no room"), OSError("no room")])
@pytest.mark.parametrize("what", ["input", "a buffer"])
def test_guard_pages_that_cannot_be_mapped_are_flagged(what, error, device, monkeypatch):
    def kernel(x):
        return torch.neg(x, out=torch.empty_like(x))

    assert "bounds_unchecked" not in measure("neg", X, kernel, device).flags
    memory = pages.HostMemory if device == "cpu" else pages.GpuMemory
    place = memory.place

    def refusing(self, name, *args):
        if name.startswith(what):
            raise error
        return place(self, name, *args)

    monkeypatch.setattr(memory, "place", refusing)
    row = measure("neg", X, kernel, device)
    assert (row.status, "bounds_unchecked" in row.flags) == ("passed", True)


@pytest.mark.parametrize("broken", ["mmap", "mincore"])
def test_a_system_that_cannot_show_a_trespass_is_flagged(broken, monkeypatch):
    def no_room(*args, **kwargs):
        raise OSError("no room")

    if broken == "mmap":
        monkeypatch.setattr(mmap, "mmap", no_room)
    else:
        monkeypatch.setattr(pages.HostMemory, "trespass", lambda self: None)
    monkeypatch.setattr("orchestrator.engine.pipeline.safety_check_on", safety.SafetyCheck)
    assert measure("neg", X).flags == ["bounds_unchecked"]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.neg(x, out=torch.empty(1).resize_(x.shape)),
        lambda x: torch.neg(x, out=[torch.empty_like(x) for _ in range(40)][-1]),
    ],
    ids=["it refuses the memory", "too many buffers"],
)
def test_a_kernel_that_does_not_run_beside_guard_pages_is_flagged(kernel):
    row = measure("neg", X, kernel)
    assert (row.status, "bounds_unchecked" in row.flags) == ("passed", True)


def test_an_operator_with_an_out_argument_is_checked_for_bounds_and_repeats(device):
    args, calls = "((T([1000], f32),), {'out': T([1000], f32)})", itertools.count()

    def wobbling(x, out):
        return out.copy_(x.sin() * (1 + 2.0**-22 * (next(calls) % 2)))

    def reading_before(x, out):
        torch.frombuffer((ctypes.c_char * 4).from_address(x.data_ptr() - 4), dtype=torch.uint8).sum()
        return torch.sin(x, out=out)

    row = measure("sin.out", args, wobbling, device)
    assert (row.status, row.repeatable) == ("passed", False)
    assert "out-of-bounds access, before the start" in measure("sin.out", args, reading_before).reason
