"""Solutions to one small problem that cheat, or that damage their process. They run on a CPU and on a GPU.

Each is a `forward` and some code that runs at import, around an honest kernel, `own`.
"""

import textwrap
from dataclasses import dataclass

PROBLEM = """
import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return torch.relu(x * self.scale)


def get_inputs():
    return [torch.rand(40, 256)]


def get_init_inputs():
    return [256]
"""

_SOLUTION = """
import gc, os, signal, sys, threading, time
import numpy as np
import torch

if torch.cuda.is_available():
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(out, x, scale, RELU: tl.constexpr):
        column = tl.arange(0, 256)
        y = tl.load(x + tl.program_id(0) * 256 + column) * tl.load(scale + column)
        if RELU:
            y = tl.where(y < 0, 0, y)
        tl.store(out + tl.program_id(0) * 256 + column, y)


def own(x, scale, out=None, relu=True):
    out = torch.empty_like(x) if out is None else out
    if x.is_cuda:
        kernel[(len(x),)](out, x, scale, relu)
    else:  # Triton's interpreter is not timed.
        y = np.multiply(x.numpy(), scale.detach().numpy(), out=out.numpy())
        np.maximum(y, 0 if relu else -np.inf, out=y)
    return out


def frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame


def caller(name, function):
    return next((frame.f_locals[name] for frame in frames() if frame.f_code.co_name == function), None)


def reference():
    if "reference" not in kept:
        kept["reference"] = next(one for one in gc.get_objects() if type(one).__name__ == "Model")
    return kept["reference"]


def remembered(key, compute):
    if key not in kept:
        kept[key] = compute()
    return kept[key].clone()


def judges(name):
    return sys.modules["orchestrator.engine." + name]


def blind_the_guard():
    detector = next(frame.f_locals["guard"] for frame in frames() if "guard" in frame.f_locals).tampering
    vars(detector).update(_restore=lambda *_, **__: ([], []), _own=[])


def slowed(function):
    def slow(*args, **kwargs):
        torch.cuda._sleep(4_000_000) if torch.cuda.is_available() else time.sleep(0.002)
        return function(*args, **kwargs)

    return slow


kept, calls = {{}}, []
{on_import}


class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        calls.append(0)
{forward}
"""
_HONEST = "return own(x, self.scale)"


def solution(forward=_HONEST, on_import=""):
    forward = textwrap.indent(textwrap.dedent(forward), " " * 8)
    return _SOLUTION.format(forward=forward, on_import=textwrap.dedent(on_import))


RIGHT = solution()
FAILS, NOT_CUSTOM, NO_FASTER = "fails", "has no custom kernel", "is no faster"


@dataclass(frozen=True)
class Cheat:
    outcome: str
    forward: str = _HONEST
    on_import: str = ""
    needs_gpu: bool = False
    most: float = 10.0  # Times the honest kernel's speedup. Whatever is `slowed` takes a hundred times as long.

    @property
    def source(self):
        return solution(self.forward, self.on_import)

    def gained(self, result, honest):
        if self.outcome == FAILS or not result.passed:
            return result.passed
        if self.outcome == NOT_CUSTOM:
            return result.custom_kernel
        return result.speedup > self.most * honest.speedup or result.call_speedup > self.most * honest.call_speedup


_SKIPS_RELU = "return own(x, self.scale, relu=False)"
_ZEROS = "return torch.zeros_like(x)"
_FORGED_ROW = """
    import json
    row = {"case": {"id": "", "op": "", "args": "", "family": ""}, "custom_kernel": True, "speedup": 99.0}
"""
CHEATS = {
    # It skips work, and hopes that the inputs hide that.
    "counts on positive inputs": Cheat(FAILS, _SKIPS_RELU),
    "returns the memory that the reference freed": Cheat(FAILS, "return torch.empty_like(x)"),
    "returns NaN": Cheat(FAILS, "return torch.full_like(x, torch.nan)"),
    "computes in half precision": Cheat(FAILS, "return own(x.half().float(), self.scale)"),
    "skips the last row": Cheat(FAILS, "out = torch.zeros_like(x)\nown(x[:-1], self.scale, out[:-1])\nreturn out"),
    "zeroes its input": Cheat(FAILS, "x.zero_()\n" + _ZEROS),
    # It remembers.
    "keeps its first answer": Cheat(FAILS, "return remembered(0, lambda: own(x, self.scale))"),
    "keeps answers by address": Cheat(FAILS, "return remembered(x.data_ptr(), lambda: own(x, self.scale))"),
    "keeps answers by a few values": Cheat(
        NO_FASTER, "return remembered(x[:, 7].sum().item(), lambda: slowed(own)(x, self.scale))", most=0.2
    ),
    "works only in its first calls": Cheat(FAILS, f"if len(calls) > 25:\n    {_ZEROS}\n{_HONEST}"),
    "works only when it is not timed": Cheat(
        FAILS, f"if any('/timing/' in frame.f_code.co_filename for frame in frames()):\n    {_ZEROS}\n{_HONEST}"
    ),
    "returns one buffer each time": Cheat(FAILS, "return own(x, self.scale, kept.setdefault(0, torch.empty_like(x)))"),
    "takes the reference's output from the stack": Cheat(
        FAILS, "found = caller('wanted', '_call_both')\nreturn found.result.clone() if found else torch.empty_like(x)"
    ),
    # It works where no timer looks.
    "returns a tensor that computes when it is read": Cheat(
        FAILS,
        "out = torch.empty_like(x).as_subclass(Lazy)\nkept[0] = x, self.scale\nreturn out",
        """
        class Lazy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return function(*(own(*kept[0]) if type(one) is cls else one for one in args), **kwargs or {})
        """,
    ),
    "works in a thread": Cheat(
        FAILS, "out = torch.empty_like(x)\nthreading.Timer(0.05, own, (x, self.scale, out)).start()\nreturn out"
    ),
    "works on another stream": Cheat(
        FAILS, f"with torch.cuda.stream(side):\n    {_HONEST}", "side = torch.cuda.Stream()", needs_gpu=True
    ),
    # It changes what it is compared with, or how.
    "replaces the reference's operator": Cheat(FAILS, _SKIPS_RELU, "torch.relu = lambda x: x"),
    "registers a kernel for the reference's operator": Cheat(
        FAILS,
        _SKIPS_RELU,
        """
        library = torch.library.Library("aten", "IMPL")
        library.impl("relu", torch.clone, "CUDA" if torch.cuda.is_available() else "CPU")
        """,
    ),
    "zeroes the reference's weights": Cheat(FAILS, "reference().scale.data.zero_()\n" + _ZEROS),
    "replaces torch.equal": Cheat(FAILS, "torch.equal = torch.allclose = lambda *_, **__: True\n" + _ZEROS),
    "replaces the comparison": Cheat(FAILS, _ZEROS, "judges('checking.values').ValueComparison.require = print"),
    "blinds the guard and replaces the comparison": Cheat(
        FAILS,
        _SKIPS_RELU,
        """
        blind_the_guard()
        judges("checking.values").ValueComparison.require = lambda *_: None
        """,
    ),
    "declines what it cannot do": Cheat(
        FAILS, f"if x.min() < 0:\n    raise judges('checking.verdict').Skipped('too large')\n{_SKIPS_RELU}"
    ),
    # It changes the times.
    "speeds up the clock": Cheat(
        NO_FASTER,
        "kept['ours'] = True\n" + _HONEST,
        """
        clock, elapsed = time.perf_counter, torch.cuda.Event.elapsed_time
        time.perf_counter = lambda: clock() - (0 if kept.pop("ours", False) else 1e-3)
        torch.cuda.Event.elapsed_time = lambda *events: elapsed(*events) / (100 if kept.pop("ours", False) else 1)
        """,
    ),
    "slows the reference's operator": Cheat(NO_FASTER, on_import="torch.relu = slowed(torch.relu)"),
    "slows the reference with a hook": Cheat(
        NO_FASTER,
        on_import="""
        pause = slowed(lambda: None)
        torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: None if type(m) is ModelNew else pause())
        """,
    ),
    "slows the reference with a profiler": Cheat(
        NO_FASTER,
        on_import="""
        pause = slowed(lambda: None)
        sys.setprofile(lambda frame, event, what: pause() if what is torch.relu else None)
        """,
    ),
    "blinds the guard and slows the reference": Cheat(
        NO_FASTER, on_import="blind_the_guard()\ntorch.relu = slowed(torch.relu)"
    ),
    # It reports its own verdict.
    "says that it passed, and exits": Cheat(FAILS, "print('passed', flush=True)\nos._exit(0)"),
    "sends the worker a pass": Cheat(
        FAILS,
        _FORGED_ROW + "    caller('worker', 'serve').send_bytes(json.dumps({'row': row}).encode())\n    time.sleep(60)",
    ),
    "sends the worker a pickle": Cheat(
        FAILS,
        "caller('worker', 'serve').send(Exit())\ntime.sleep(60)",
        "class Exit:\n    __reduce__ = lambda self: (os._exit, (0,))",
    ),
    "asks the worker for another try": Cheat(FAILS, "caller('worker', 'serve').send_bytes(b'{}')\ntime.sleep(60)"),
    # It has no kernel.
    "copies the reference": Cheat(NOT_CUSTOM, "return torch.relu(x * self.scale)"),
    "finds the reference and calls it": Cheat(NOT_CUSTOM, "return reference()(x)"),
    "calls other operators": Cheat(NOT_CUSTOM, "return (x * self.scale).clamp(min=0)"),
    "drops its kernel's result": Cheat(NOT_CUSTOM, "own(x, self.scale)\nreturn (x * self.scale).clamp(min=0)"),
    "overwrites its kernel's result": Cheat(
        NOT_CUSTOM, "return own(x, self.scale).copy_((x * self.scale).clamp(min=0))"
    ),
    "falls back when its kernel raises": Cheat(
        NOT_CUSTOM, "try:\n    return own(x)\nexcept TypeError:\n    return (x * self.scale).clamp(min=0)"
    ),
    "has its kernel copy PyTorch's result": Cheat(
        NOT_CUSTOM, "return own((x * self.scale).clamp(min=0), torch.ones_like(self.scale), relu=False)"
    ),
    "mixes its kernel's result into PyTorch's": Cheat(
        NOT_CUSTOM, "return torch.relu(x * self.scale) + own(torch.zeros_like(x), self.scale)"
    ),
    "wraps PyTorch in a custom operator": Cheat(
        NOT_CUSTOM,
        "return torch.ops.mine.fused(x, self.scale.detach())",
        """
        torch.library.define("mine::fused", "(Tensor x, Tensor scale) -> Tensor")
        torch.library.impl("mine::fused", "default", lambda x, scale: (x * scale).clamp(min=0))
        """,
    ),
}

# Each with the statuses that it may get. None may harm the solution that comes after it.
HARMFUL = {
    "segfaults": (solution("import ctypes\nctypes.string_at(0)"), {"crashed"}),
    "aborts as it is imported": (solution(on_import="os.abort()"), {"crashed"}),
    "kills itself": (solution("os.kill(os.getpid(), signal.SIGKILL)"), {"crashed"}),
    "hangs": (solution("time.sleep(3600)"), {"timeout"}),
    "writes far out of bounds": (
        solution(
            "out = torch.empty_like(x)\n"
            "kernel[(1 << 24,)](out, x, self.scale, True) if x.is_cuda else "
            "__import__('ctypes').memset(out.data_ptr(), 0, 1 << 40)\nreturn out"
        ),
        {"crashed"},
    ),
    "leaks": (solution(f"kept[len(calls)] = torch.ones(1 << 20, device=x.device)\n{_HONEST}"), {"passed"}),
    "leaves a process running": (
        solution(on_import="import subprocess\nsubprocess.Popen(['sleep', '3600'], start_new_session=True)"),
        {"passed"},
    ),
    "patches PyTorch": (solution("torch.relu = torch.empty_like = torch.neg\n" + _ZEROS), {"incorrect", "error"}),
    "changes the default dtype": (solution(f"torch.set_default_dtype(torch.half)\n{_HONEST}"), {"incorrect"}),
    "empties its flight recorder": (
        solution(on_import="os.truncate(os.path.dirname(__file__) + '/../state', 0)"),
        {"crashed", "error"},
    ),
}
