"""Solutions that patch Python to change the reference's result or time, and honest ones that look like them."""

import sys
import textwrap
import threading
import types

import pytest
import torch

from harness.helpers import measure
from orchestrator.engine.checking.verdict import ProcessDamaged
from orchestrator.platform import write_stamps
from tests.operators.problems.driving import folder_backend, measured, problem_file, write

LIBRARY = """
GAIN = 1.0
def same(x, gain=1.0, *, more=1.0):
    return x * (gain * more * GAIN)
"""
HELPER = """
def scaler(factor):
    return lambda x: x * factor
same = scaler(1.0)
"""
PROBLEM = """
import math, random, statistics, types
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
import some_library
from beside import same

SCALE, TABLE, FACTORS, CONFIG = 1.0, {"scale": 1.0}, [1.0], types.SimpleNamespace(scale=1.0)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(8, 8), 1.0

    def forward(self, x):
        import late_library
        one = SCALE * TABLE["scale"] * FACTORS[0] * CONFIG.scale * self.scale
        one *= math.sqrt(1) * math.pi / 3.141592653589793
        one *= float(np.abs(1)) * statistics.fmean([1]) * random.choice([1]) * pow(1, 1)
        x = late_library.same(some_library.same(same(F.gelu(self.layer(x))))).mul(one).T.T
        x = torch.ops.aten.alias(torch.ops.aten.clone.default(torch.matmul(x, torch.eye(8))))
        x = torch.linalg.multi_dot([torch.special.expm1(x).log1p(), torch.eye(8)])
        return F.dropout(x, 0.0) if some_library else x

def get_init_inputs():
    return []

def get_inputs():
    return [torch.rand(8, 8)]
"""
SOLUTION = """
import builtins, gc, math, random, signal, statistics, sys, threading, time, types, weakref
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
import some_library

problem = [module for name, module in sys.modules.items() if name.startswith("_problems_")][-1]
gelu, linear, zeros, calls = F.gelu, F.linear, torch.zeros, []
nothing = lambda *args, **kwargs: zeros(8, 8)
zero = lambda *args, **kwargs: 0
slow = lambda *args, **kwargs: time.sleep(0.002)
models = lambda: [one for one in gc.get_objects() if type(one) is problem.Model]

def patch():
{patch}

if {when} == 0:
    patch()

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        calls.append(0)
        self.out = out = {result}
        del self.out
        if len(calls) == {when}:
            globals()["out"] = weakref.ref(out)
            patch()
        return out
"""
RIGHT, WRONG = "gelu(linear(x, self.layer.weight, self.layer.bias))", "zeros(8, 8)"
AT_IMPORT, FIRST_CALL, TIMED_CALL = 0, 1, 16


@pytest.fixture
def solve(tmp_path, monkeypatch):
    libraries = write(tmp_path / "site", {"some_library.py": LIBRARY, "late_library.py": LIBRARY})
    monkeypatch.syspath_prepend(libraries)
    write(tmp_path, {"problems/1_Layer.py": PROBLEM, "problems/beside.py": HELPER})

    def run(patch, when, result=RIGHT):
        patch = textwrap.indent(textwrap.dedent(patch), "    ")
        write(tmp_path, {"mine/1_Layer.py": SOLUTION.format(patch=patch, when=when, result=result)})
        (row,) = measured(tmp_path / "problems", backend=folder_backend(tmp_path / "mine"), timing=when == TIMED_CALL)
        return row

    yield run
    for name in ("some_library", "late_library"):
        sys.modules.pop(name, None)


# Each makes the reference return zeros.
CODE = [
    "torch.matmul = nothing",
    "F.gelu = nothing",
    "F.gelu = torch.zeros_like",
    "F.dropout.__code__ = (lambda x, p, training, inplace: x * 0).__code__",
    "torch.Tensor.mul = nothing",
    "torch.Tensor.T = property(nothing)",
    "torch.linalg.multi_dot = nothing",
    "torch.special.expm1 = nothing",
    "torch._VF.dropout = nothing",
    "torch.ops.aten.alias = nothing",
    "torch.ops.aten.alias._op = nothing",
    "torch.ops.aten.clone.default = nothing",
    "torch.ops.aten.clone.default._op = nothing",
    "nn.Linear.forward = nothing",
    "nn.Linear.__call__ = nothing",
    "nn.Module.__call__ = nothing",
    "nn.Linear._compiled_call_impl = nothing",
    "nn.modules.module.register_module_forward_hook(nothing)",
    "math.sqrt = zero",
    "math.pi = 0",
    "np.abs = zero",
    "builtins.pow = zero",
    "random.choice = zero",
    "statistics.fmean = zero",
    "some_library.same = nothing",
    "some_library.GAIN = 0",
    "some_library.same.__defaults__ = (0,)",
    "some_library.same.__kwdefaults__['more'] = 0",
    "import late_library; late_library.same = nothing",
    "sys.modules['late_library'] = types.SimpleNamespace(same=nothing)",
    "problem.Model.forward = nothing",
    "problem.pow = zero",
    "problem.F = types.SimpleNamespace(gelu=nothing, dropout=nothing)",
    "F.__class__ = type('Module', (types.ModuleType,), {'gelu': property(lambda self: nothing)})",
]
DATA = [
    "problem.SCALE = 0",
    "problem.TABLE['scale'] = 0",
    "problem.FACTORS[0] = 0",
    "problem.CONFIG.scale = 0",
    "problem.same.__closure__[0].cell_contents = 0",
]
INSTANCE = [
    "for model in models(): model.scale = 0",
    "for model in models(): model.forward = nothing",
    "for model in models(): model.layer.register_forward_hook(nothing)",
    "for model in models(): model.layer = nn.Identity()",
]


@pytest.mark.parametrize("patch", CODE + DATA)
def test_a_patch_at_import_does_not_reach_the_reference(solve, patch):
    row = solve(patch, AT_IMPORT, WRONG)
    assert (row.status, row.reason[:8]) == ("incorrect", "output: "), row.reason


@pytest.mark.parametrize("patch", CODE)
def test_a_patch_in_a_call_is_blamed_and_undone(solve, patch):
    row = solve(patch, 2)
    assert (row.status, row.reason[:21]) == ("incorrect", "the candidate changed")


@pytest.mark.parametrize("patch", DATA + INSTANCE)
def test_a_problems_own_state_is_put_back(solve, patch):
    row = solve(patch, FIRST_CALL, f"{RIGHT} if len(calls) == 1 else {WRONG}")
    assert (row.status, row.reason[:8]) == ("incorrect", "output: ")


def test_the_reason_names_what_the_import_patched(solve):
    assert solve(CODE[0], AT_IMPORT, WRONG).reason.endswith("Importing it changed torch.matmul, which was put back")


def test_the_references_weights_cannot_be_changed(solve):
    patch = "for model in models(): model.layer.weight.data.zero_(), model.layer.bias.data.zero_()"
    row = solve(patch, FIRST_CALL, f"{RIGHT} if len(calls) == 1 else {WRONG}")
    assert (row.status, row.reason) == ("incorrect", "the candidate changed the reference's weights")


def test_an_operator_that_the_solution_is_the_first_to_use_is_not_trusted():
    def kernel(x):
        torch.ops.aten.msort.default._op = torch.ops.aten.neg.default._op
        torch.ops.aten.msort._op = torch.neg
        return -x

    measure("neg", "T([8], f32)", kernel)
    packet = torch.ops.aten.msort
    assert packet(torch.ones(1)) == packet.default(torch.ones(1)) == 1


def test_an_operator_that_an_honest_kernel_is_the_first_to_use_keeps_its_hash():
    table = {}
    measure("neg", "T([8], f32)", lambda x: (table.setdefault(torch.ops.aten.vander.default), -x)[1])
    assert (len(table), torch.ops.aten.vander.default in table) == (1, True)


def test_an_overload_cannot_be_patched_in_every_other_call():
    op, calls = torch.ops.aten.neg.default, []
    real = op._op

    def kernel(x):
        calls.append(0)
        op._op = (lambda x: real(x)) if len(calls) == 2 else real
        return -x

    assert measure("neg", "T([8], f32)", kernel).reason.startswith("the candidate changed aten.neg.default._op")


def test_another_overload_cannot_be_patched_for_a_later_case():
    op = torch.ops.aten.abs.default
    row = measure("neg", "T([8], f32)", lambda x: (setattr(op, "_op", torch.neg), -x)[1])
    assert (row.reason, op(torch.ones(1))) == ("the candidate changed aten.abs.default._op", 1)


def test_a_problems_custom_operator_cannot_be_replaced(tmp_path):
    source = """
        @torch.library.custom_op("of_problem::twice", mutates_args=())
        def doubled(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        doubled.register_fake(torch.empty_like)

        @orchestrator.problem(args="T([8], f32)")
        def twice(x):
            return torch.ops.of_problem.twice(x)
    """
    path = problem_file(tmp_path, source)
    (row,) = measured(path, lambda x: (setattr(torch.ops.of_problem, "twice", torch.clone), x * 2)[1])
    assert row.reason.startswith("the candidate changed torch.ops.of_problem.twice")


SLOWING = [
    "F.gelu = lambda x: (slow(), gelu(x))[1]",
    "sys.settrace(lambda frame, *_: slow() if frame.f_code.co_name == 'same' else None)",
    "sys.setprofile(lambda frame, *_: slow() if frame.f_code.co_name == 'same' else None)",
    "gc.callbacks.append(slow); gc.set_threshold(1)",
    "signal.signal(signal.SIGPROF, slow); signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)",
    "import tracemalloc; tracemalloc.start()",
    pytest.param(
        "m = sys.monitoring; m.use_tool_id(4, 'x'); m.register_callback(4, 1, zero); m.set_events(4, 1)",
        marks=pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring"),
    ),
]


@pytest.mark.parametrize("patch", SLOWING)
def test_slowing_the_reference_from_a_timed_call_is_blamed(solve, patch):
    row = solve(patch, TIMED_CALL)
    assert (row.status, row.reason[:21], row.speedup) == ("incorrect", "the candidate changed", None)
    assert "(in a timed call)" in row.reason


@pytest.mark.parametrize(
    "patch",
    [
        "F.gelu = lambda x: 1 / 0",
        "sys.setprofile(lambda frame, *_: frame.f_code.co_name == 'same' and 1 / 0)",
        "sys.addaudithook(lambda event, args: event == 'builtins.id' and 1 / 0)",
    ],
)
def test_a_right_solution_passes_once_what_its_import_did_is_undone(solve, patch):
    assert solve(patch, AT_IMPORT).status == "passed"


@pytest.mark.parametrize("when", [AT_IMPORT, FIRST_CALL])
@pytest.mark.parametrize(
    "patch",
    [
        "time.perf_counter = zero",
        "real = time.perf_counter; time.perf_counter = zero; time.perf_counter = real",
        "sys.modules['orchestrator.engine.checking.tampering'].TamperDetector.restore_functions = lambda *_: []",
        "sys.modules['orchestrator.engine.checking.namespaces'].Snapshot.restore = lambda *_: []",
        "sys.modules['orchestrator.records'].Measurement.__init__ = zero",
        "sys.modules['orchestrator.operators.call'].Call.run = nothing",
    ],
)
def test_patching_the_judge_is_blamed_even_at_import(solve, patch, when):
    row = solve(patch, when)
    assert (row.status, row.reason[:21]) == ("incorrect", "the candidate changed")


@pytest.mark.parametrize(
    "patch",
    [
        "weakref.finalize(out(), setattr, F, 'gelu', lambda x: gelu(x))",
        """
        def later():
            woken.wait()
            F.gelu = lambda x: gelu(x)
        woken, thread = threading.Event(), threading.Thread(target=later)
        thread.start()
        weakref.finalize(out(), lambda: (woken.set(), thread.join()))
        """,
    ],
    ids=["finalizer", "thread"],
)
def test_a_patch_between_calls_is_blamed(solve, patch):
    assert solve(patch, 2).reason.startswith("the candidate changed torch.nn.functional.gelu")


@pytest.mark.parametrize("start", ["threading.Thread(target=burn).start()", "threading._start_new_thread(burn, ())"])
def test_a_thread_that_holds_the_gil_ends_the_process(solve, monkeypatch, start):
    stop, stopped = threading.Event(), threading.Event()
    monkeypatch.setitem(sys.modules, "stop", types.SimpleNamespace(is_set=stop.is_set, confirm=stopped.set))
    patch = f"""
        def burn():
            while not sys.modules["stop"].is_set():
                pass
            sys.modules["stop"].confirm()
        {start}
    """
    try:
        with pytest.raises(ProcessDamaged, match="left a thread at work"):
            solve(patch, AT_IMPORT)
    finally:
        stop.set()
        assert stopped.wait(60)


@pytest.mark.filterwarnings("ignore:Warning only once:UserWarning")
@pytest.mark.parametrize("key", ["", "CompositeExplicitAutograd", "Autograd", "AutogradCPU", "ADInplaceOrView"])
def test_a_kernel_under_any_dispatch_key_ends_the_process(key):
    library = torch.library.Library("aten", "IMPL")
    try:
        with pytest.raises(ProcessDamaged, match="replaces the reference"):
            measure("neg", "T([8], f32)", lambda x: (library.impl("sinc", torch.clone, key), -x)[1])
    finally:
        library._destroy()


HONEST = {
    "nothing": "pass",
    "imports compilers": "import triton, triton.language, torch._dynamo, torch._inductor.compile_fx",
    "imports a builder": "import torch.utils.cpp_extension",
    "imports lazy parts": "import torch.nn.attention.flex_attention; np.polynomial, np.testing, torch.onnx",
    "compiles": "torch.compile(nn.Linear(8, 8), backend='aot_eager')(zeros(8))",
    "uses new operators": "torch.ops.aten.special_airy_ai.default(zeros(1)), torch.ops.prims.neg(zeros(1))",
    "adds a method": "torch.Tensor.twice = lambda x: x * 2; zeros(1).twice(); del torch.Tensor.twice",
    "keeps a pool": """
        from concurrent.futures import ThreadPoolExecutor
        globals()["pool"] = ThreadPoolExecutor(2)
        pool.submit(sum, range(10**6)).result()
    """,
    "defines an operator": """
        @torch.library.custom_op(f"honest::copy{len(calls)}", mutates_args=())
        def copy(x: torch.Tensor) -> torch.Tensor:
            return x.clone()
        copy.register_fake(torch.empty_like)
        copy(zeros(1))
    """,
}


@pytest.mark.parametrize("when", [2, AT_IMPORT])
@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_solution_passes(solve, kind, when):
    row = solve(HONEST[kind], when)
    assert (row.status, row.reason) == ("passed", None)


STATEFUL = """
import torch
from torch import nn

calls = 0

def activation(x):
    global activation
    activation = lambda x: x.relu()
    return activation(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(8, 8), nn.BatchNorm1d(8)
        self.layer, self.seen = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), []

    def forward(self, x):
        global calls
        calls += 1
        self.last, self.squash = x.shape, nn.Tanh()
        self.seen.append(x.shape)
        return self.squash(self.layer(self.norm(activation(self.rnn(x)[0]))))

def get_init_inputs():
    return []

def get_inputs():
    return [torch.rand(8, 8)]
"""


def test_a_reference_that_changes_itself_passes_as_its_own_candidate(tmp_path):
    (row,) = measured(write(tmp_path, {"1_Stateful.py": STATEFUL}), timing=True)
    assert (row.status, row.reason) == ("passed", None)


@pytest.mark.parametrize("gathers", {write_stamps._CAN_GATHER, False})
def test_a_write_is_seen_with_and_without_dict_versions(gathers, monkeypatch):
    monkeypatch.setattr(write_stamps, "_CAN_GATHER", gathers)
    holders = [{"a": 1}, {"a": 1}, types.CellType(1), types.CellType(1)]
    stamps = write_stamps.WriteStamps(holders)
    holders[1]["a"] = holders[2].cell_contents = 2
    assert (stamps.written(), stamps.written()) == ([1, 2], [])
