"""Finds what a candidate changed in the process that the reference and the checker share with it, and puts it back.

It looks before each block of the candidate's code as well as after it, since a thread or a finalizer can patch in
between. This is not a sandbox: native code, and code that hunts for this module's own objects, can defeat it.
"""

import _signal  # `signal.getsignal` takes fifty times as long.
import builtins
import functools
import gc
import re
import signal
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch

from orchestrator.engine.checking import namespaces, settings
from orchestrator.engine.checking.namespaces import Scope, Snapshot, is_the_judges, name_of
from orchestrator.engine.checking.verdict import Incorrect, ProcessDamaged
from orchestrator.operators.problems.problem import ProblemOp
from orchestrator.platform import torch_compat, write_stamps
from orchestrator.platform.gpu_lease import LEASE

globals()["__builtins__"] = dict(vars(builtins))  # The functions below run while the real ones may be patched.

# The dispatch keys that a call on dense tensors can pass through. Importing a compiler registers kernels for others.
_ON_THE_WAY = re.compile(r"(Auto(grad|cast))?(CPU|CUDA)?|Composite\w+|ADInplaceOrView|BackendSelect|Conjugate|Negative")
_BUSY_S, _BUSY_SHARE = 0.002, 0.1  # A thread that runs for more than both, between two blocks, is not idle.
_TIMERS = {
    signal.SIGALRM: signal.ITIMER_REAL,
    signal.SIGVTALRM: signal.ITIMER_VIRTUAL,
    signal.SIGPROF: signal.ITIMER_PROF,
}
_SIGNALS = [*_TIMERS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD, signal.SIGIO]


def _set_handlers(handlers: list[Any]) -> None:
    for number, handler in zip(_SIGNALS, handlers, strict=True):
        if handler is not None and _signal.getsignal(number) is not handler:
            if number in _TIMERS:
                signal.setitimer(_TIMERS[number], 0)
            _signal.signal(number, handler)


def _set_monitors(tools: list[str | None]) -> None:
    for tool, name in enumerate(tools):
        if name is None and _monitoring.get_tool(tool):
            _monitoring.set_events(tool, 0)
            for event in filter(None, vars(_monitoring.events).values()):
                _monitoring.register_callback(tool, event, None)
            _monitoring.free_tool_id(tool)


# The ways to have the interpreter run code, or do extra work, during another's call: each one's getter and setter.
_monitoring: Any = getattr(sys, "monitoring", None)
_HOOKS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "sys.settrace": (sys.gettrace, sys.settrace),
    "sys.setprofile": (sys.getprofile, sys.setprofile),
    "sys.monitoring": (lambda: _monitoring and list(map(_monitoring.get_tool, range(6))), _set_monitors),
    "gc.callbacks": (gc.callbacks.copy, functools.partial(gc.callbacks.__setitem__, slice(None))),
    "gc.set_threshold": (gc.get_threshold, lambda limits: gc.set_threshold(*limits)),
    "tracemalloc": (tracemalloc.is_tracing, lambda was_on: tracemalloc.start() if was_on else tracemalloc.stop()),
    "a signal handler": (lambda: list(map(_signal.getsignal, _SIGNALS)), _set_handlers),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
}
_in_candidate: set[int] = set()  # The threads that are running a block.


class TamperDetector:
    """Remembers the process as it is when this is made. With `debugging`, a debugger may start in a candidate."""

    def __init__(self, device: torch.device, debugging: bool = False) -> None:
        self._settings = settings.in_effect()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._observers = torch_compat.active_observers()
        self._kernels, self._problems_ops = set(torch_compat.python_kernels()), set[str]()
        self._hooks = {name: hook for name, hook in _HOOKS.items() if not (debugging and name == "sys.settrace")}
        self._problem: object = None
        self._snapshots, self._instance = [standard_snapshot()], list[Snapshot]()
        self._weights: list[tuple[torch.Tensor, str]] = []
        self._threads = _ThreadWatch()
        self._undone, self._was_called, self._is_overload = list[str](), False, False
        owners = (sys.modules[__name__], TamperDetector, namespaces, Snapshot, write_stamps, write_stamps.WriteStamps)
        self._own = [(owner, *item) for owner in owners for item in vars(owner).items() if callable(item[1])]
        self._trust()

    def watch(self, subject: Any) -> None:
        """Call this with a case's operator before its kernel is imported. A problem's file has then run."""
        is_new_problem = isinstance(subject, ProblemOp) and subject.problem is not self._problem
        if is_new_problem or not self._threads.alive:  # What has changed between cases is then the program's own doing.
            self._trust()
        if isinstance(subject, torch_compat.OpOverload):
            self._instance, self._is_overload = [Snapshot([subject], Scope.OBJECT)], True
        if is_new_problem:
            self._problem, self._snapshots = subject.problem, self._snapshots[:1]
            self._problems_ops |= {key.rpartition("/")[0] for key in self._new_kernels()}
            libraries = [getattr(torch.ops, op.partition("/")[0]) for op in self._problems_ops]
            self._snapshots += self._snapshots_of(subject.problem, *libraries)

    def watch_instance(self, operator: object) -> None:
        """Adds what was built for one case of a problem, until `end_case`."""
        self._instance = self._snapshots_of(operator)
        layers = [one for one in self._instance[0].reached.values() if issubclass(type(one), torch.nn.Module)]
        # An embedding with `max_norm` rescales its own weight.
        weights = [one for layer in layers if not vars(layer).get("max_norm") for one in layer.parameters(False)]
        self._weights = [(weight, _checksum(weight)) for weight in weights if weight.element_size() > 1]

    def before_candidate(self) -> None:
        """Raises if the candidate has been at work since its last block."""
        self._threads.require_idle()
        if patched := self._between_blocks():
            raise _blame(patched)
        self._hooked = [read() for read, _ in self._hooks.values()]
        _in_candidate.add(threading.get_ident())

    def restore_functions(self, importing: bool = False) -> list[str]:
        """Puts back what a block has patched, and names that for which the candidate is to blame."""
        blamed = []
        for owner, name, original in self._own:  # This comes first and calls nothing, since all else relies on it.
            if getattr(owner, name, None) is not original:
                setattr(owner, name, original)
                blamed.append(f"{owner.__name__}.{name}")
        hooks = []
        for (name, (read, write)), before in zip(self._hooks.items(), self._hooked, strict=True):
            if read() != before:
                write(before)
                hooks.append(name)
        excused = self._has_imported() or importing
        patched, undone = self._restore(False, excused)
        self._undone, self._was_called = hooks + undone if importing else [], not importing
        _in_candidate.discard(threading.get_ident())
        self._threads.after_block()
        return blamed + patched + ([] if excused else hooks)

    def restore_settings(self) -> list[str]:
        """Puts changed settings back. Names them, and the patches that an import made. The GPU must be working."""
        changed, self._undone = settings.write(self._settings) + self._undone, []
        if self._stream and torch_compat.current_stream_handle(self._stream.device) != self._stream.cuda_stream:
            torch.cuda.set_stream(self._stream)
            changed.append("the current stream")
        if torch_compat.active_observers() > self._observers:
            raise ProcessDamaged("left a torch mode active, or a profiler or a hook, which would change the reference")
        for key in self._new_kernels():
            op, _, dispatch_key = key.rpartition("/")
            if (op.startswith("aten/") or op in self._problems_ops) and _ON_THE_WAY.fullmatch(dispatch_key):
                raise ProcessDamaged(f"registered a kernel for {key}, which replaces the reference")
        return changed

    def late_change(self) -> Incorrect | None:
        """After a case's last call: what has changed since the last block, or takes too long to check after each."""
        self._threads.require_idle()
        self._is_overload = False
        patched = self._between_blocks()
        if any(_checksum(weight) != checksum for weight, checksum in self._weights):
            patched.append("the reference's weights")
        return _blame(patched) if patched else None

    def end_case(self) -> None:
        """Leaves no patch for the next case to be blamed for, and lets go of this one's weights."""
        self._instance, self._weights, self._was_called, self._is_overload = [], [], False, False
        self._between_blocks()

    def _trust(self) -> None:
        self._snapshots[0].restore(trusting=True)
        self._modules = len(sys.modules)

    def _snapshots_of(self, *roots: object) -> list[Snapshot]:
        own = Snapshot(roots, Scope.PROBLEM, self._snapshots)
        return [own, Snapshot(own.libraries, Scope.LIBRARIES, self._snapshots)]

    def _restore(self, between_blocks: bool, excused: bool) -> tuple[list[str], list[str]]:
        """Names the patches that are blamed, and those that are excused. Dynamo's own are in neither list."""
        names: tuple[list[str], list[str]] = [], []
        self._snapshots[0].in_use = self._snapshots[2:] + self._instance[1:]
        # An overload reaches no closure and no other operator, so those wait for an import or the end of its case.
        quick = self._is_overload and not excused
        for snapshot in self._snapshots + self._instance:
            for owner, name, new in snapshot.restore(between_blocks, quick=quick):
                if not torch_compat.is_patch_of_dynamo(name, new):
                    names[excused and not is_the_judges(owner)].append(name_of(owner, name))
        return names

    def _has_imported(self) -> bool:
        """Since the last call. Some libraries patch PyTorch as they are imported."""
        before, self._modules = self._modules, len(sys.modules)
        return self._modules > before

    def _between_blocks(self) -> list[str]:
        """Once the reference is being compared or timed, it is too late to put a patch back and go on."""
        return self._restore(True, excused=self._has_imported() and not self._was_called)[0]

    def _new_kernels(self) -> list[str]:
        if len(kernels := torch_compat.python_kernels()) == len(self._kernels):
            return []
        added, self._kernels = kernels - self._kernels, set(kernels)
        return sorted(added)


class _ThreadWatch:
    """The threads that a candidate starts may stay, as a pool's do, but may not work outside its blocks."""

    def __init__(self) -> None:
        self._others = self._first = set[int | None](sys._current_frames())
        self.alive: dict[int, float | None] = {}  # The CPU time of each of the candidate's, after the last block.

    def after_block(self) -> None:
        self.alive = {ident: _cpu_time(ident) for ident in sys._current_frames().keys() - self._others}
        if self.alive:
            self._clocks = time.perf_counter(), time.process_time() - time.thread_time()

    def require_idle(self) -> None:
        self._others = self._first | {thread.ident for thread in threading.enumerate()} - self.alive.keys()
        if not self.alive:
            return
        busy, by_all = 0.0, time.process_time() - time.thread_time() - self._clocks[1]
        for ident, before in self.alive.items():
            if before is not None and (now := _cpu_time(ident)) is not None:
                busy += now - before
            elif before is not None or ident in sys._current_frames():  # It has ended, or `threading` does not know it.
                busy += by_all
        if busy > max(_BUSY_S, _BUSY_SHARE * (time.perf_counter() - self._clocks[0])):
            raise ProcessDamaged("left a thread at work, which would slow the reference")


def _blame(patched: list[str]) -> Incorrect:
    return Incorrect(f"the candidate changed {', '.join(patched)}")


def _checksum(weight: torch.Tensor) -> str:
    LEASE.acquire()
    return repr(weight.detach().sum().item())


def _cpu_time(ident: int) -> float | None:
    native = next((thread.native_id for thread in threading.enumerate() if thread.ident == ident), None)
    try:  # This is Linux's number for the thread's clock. `pthread_getcpuclockid` can crash once the thread has ended.
        return time.clock_gettime(~native << 3 | 6) if native else None
    except OSError:
        return None


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in {"object.__setattr__", "object.__delattr__", "sys.addaudithook"}:
        return
    if event != "sys.addaudithook":
        namespaces.note_assignment(*args[:2])
    elif threading.get_ident() in _in_candidate and "orchestrator." not in sys._getframe(1).f_globals["__name__"]:
        raise RuntimeError  # Python then drops the candidate's audit hook, which nothing could remove later.


@functools.cache
def standard_snapshot() -> Snapshot:
    """A process has one, which each detector brings up to date."""
    torch_compat.hide_from_dynamo(_audit)
    sys.addaudithook(_audit)
    engine = [vars(module) for name, module in sys.modules.copy().items() if name.startswith("orchestrator.engine.")]
    tables = [value for found in engine for name, value in found.items() if name.isupper() and type(value) is dict]
    return Snapshot([sys.modules, torch.ops.aten, *torch_compat.global_module_hooks(), *tables], Scope.STANDARD)
