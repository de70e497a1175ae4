"""Fills a node's Triton cache on all its cores, before any of its workers times anything.

Each helper process calls the backend's kernels on blank tensors, with Triton told to compile and not to launch.
Whatever goes wrong there is ignored: the worker then compiles that kernel itself, and reports the error properly.
"""

import contextlib
import fcntl
import hashlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.platform import triton_compat
from orchestrator.records import Case, Environment

MAX_S = 200.0  # It happens while a worker starts, and has to end well inside the time allowed for that.
_CASES_PER_HELPER = 24  # A helper takes seconds to start, which a few cases would not repay.
_MIN_HELPERS, _MAX_HELPERS = 3, 16  # Each holds a CUDA context.
_CHUNK = 4


@dataclass(frozen=True)
class _Task:
    code: SourceBundle
    cases: Sequence[Case]
    helpers: int
    timeout_s: float  # For one case.


def once_for_this_node(code: SourceBundle, cases: Sequence[Case], environment: Environment, timeout_s: float) -> None:
    """The first worker to come does it, and the others wait.

    A list in the cache names the cases that were tried, which spares later sweeps of them and a resumed run.
    """
    identity = environment.backend_digest, environment.gpu_name, environment.versions
    tried = Path(os.environ["TRITON_CACHE_DIR"], f"ahead-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}")
    with contextlib.suppress(OSError), tried.open("a+", errors="replace") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        known = set(file.read().split())
        new = [case for case in cases if case.id not in known]
        helpers = min(len(os.sched_getaffinity(0)), len(new) // _CASES_PER_HELPER, _MAX_HELPERS)
        if helpers >= _MIN_HELPERS:
            # This comes first, so that a worker that dies of it is not followed by others.
            print(*(case.id for case in new), file=file, flush=True)
            _run(_Task(code, new, helpers, timeout_s))


def _run(task: _Task) -> None:
    with tempfile.TemporaryDirectory(prefix="orchestrator-compile-") as folder:
        Path(folder, "task").write_bytes(pickle.dumps(task))
        process = subprocess.Popen(
            [sys.executable, "-c", f"import sys, {__name__} as ahead; ahead.main(sys.argv[1])", folder],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(MAX_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(folder: str) -> None:
    """PyTorch and Triton are imported once, and the helpers are forked before CUDA is touched."""
    import triton  # noqa: F401

    import orchestrator.operators.aten  # noqa: F401

    task: _Task = pickle.loads(Path(folder, "task").read_bytes())
    os.nice(10)
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)
    helpers = [context.Process(target=_help, args=(task, Path(folder), taken)) for _ in range(task.helpers)]
    for helper in helpers:
        helper.start()
    for helper in helpers:
        helper.join()


def _help(task: _Task, folder: Path, taken: Any) -> None:
    import torch

    from orchestrator.engine.checking import settings
    from orchestrator.engine.inputs.prepare import prepare
    from orchestrator.engine.inputs.prepared_call import torch_value
    from orchestrator.notation import TensorSpec
    from orchestrator.operators.aten import find_operator
    from orchestrator.operators.migration import current_name
    from orchestrator.operators.operator import Kernel

    def blank(spec: TensorSpec) -> torch.Tensor:
        dtype = torch_value(spec.dtype)
        make = torch.empty if dtype.is_floating_point else torch.zeros  # An index of 0 is in range.
        return make(spec.offset + spec.span, dtype=dtype, device=device).as_strided(
            spec.shape, spec.strides, spec.offset
        )

    device = torch.device("cuda", 0)
    backend = task.code.load(Path(tempfile.mkdtemp(dir=folder)))
    triton_compat.compile_without_launching(lambda build: _claim(folder, build))
    kernels: dict[str, Kernel | None] = {}
    with settings.pinned():
        while chunk := _take(task.cases, taken):
            for case in chunk:
                signal.setitimer(signal.ITIMER_REAL, task.timeout_s)  # A kernel that hangs ends its helper.
                with contextlib.suppress(Exception):
                    if case.op not in kernels:
                        kernels[case.op] = None
                        kernels[case.op] = backend.kernel(find_operator(current_name(case.op)).overload)
                    if kernel := kernels[case.op]:
                        prepare(case, device).call.map(TensorSpec, blank).run(kernel)
            if torch.cuda.memory_reserved() > 2**30:  # The GPU is shared with the other helpers.
                torch.cuda.empty_cache()


def _take(cases: Sequence[Case], taken: Any) -> Sequence[Case]:
    with taken.get_lock():
        taken.value += _CHUNK
        return cases[taken.value - _CHUNK : taken.value]


def _claim(folder: Path, build: str) -> bool:
    """Whether this helper is the first to ask for a build, so that no two make the same one."""
    try:
        (folder / hashlib.sha256(build.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
