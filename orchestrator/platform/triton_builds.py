"""Compiles an interpreted launch for a GPU that is not there, since the interpreter takes much that would not build.

Each build has a process of its own, which imports Triton and not PyTorch. One that succeeds leaves a mark in Triton's
cache, so that no process has to be started for it again.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import describe
from orchestrator.platform import triton_compat
from orchestrator.platform.builds import BUILDS
from orchestrator.platform.environment import TARGET_VARIABLE
from orchestrator.platform.gpu_models import SHARED_MEMORY_KIB
from orchestrator.platform.triton_transfer import Specialisation
from orchestrator.redaction import shorten

_DEFAULT, _NEWER = 80, 90
_MARK, _BUILT = "builds", b"null"
_PROGRAM = "import sys; sys.path[:] = {!r}; from orchestrator.platform.triton_builds import main; main({})"


@dataclass(frozen=True)
class BuildFailure:
    message: str
    needs_newer_gpu: bool = False
    # The function that was refused and then its callers, each from its `def` to the line at fault.
    sources: Sequence[list[str]] = ()


def why_unbuildable(launch: Specialisation) -> str | None:
    """None if it builds, and also if that cannot be found out here."""
    try:
        packed, places = launch.packed()
    except Exception:  # It uses an object that cannot be made anew without the user's module.
        return None
    named = re.fullmatch(r"sm_?(\d+)a?", os.environ.get(TARGET_VARIABLE, ""))
    architecture = int(named[1]) if named else _DEFAULT
    failure = _build(packed, architecture)
    if failure and failure.needs_newer_gpu and not named:  # Nobody said that the kernel is meant for the older one.
        failure = _build(packed, architecture := _NEWER)
    if not failure:
        return None
    refused = [
        f"{file}:{first + len(lines) - 1}"
        for lines in failure.sources
        for source, (file, first) in places.items()
        if source.splitlines()[: len(lines)] == lines
    ]
    where = refused[0] if refused else "{}:{}".format(*next(iter(places.values())))
    name = triton_compat.kernel_name(launch.kernel)
    return f"{name} does not compile for sm_{architecture}: {failure.message} at {where}"


@functools.lru_cache(maxsize=1024)
def _build(packed: bytes, architecture: int) -> BuildFailure | None:
    settings = sorted(item for item in os.environ.items() if item[0].startswith("TRITON_"))
    key = hashlib.sha256(repr((packed, architecture, sys.modules["triton"].__version__, settings)).encode()).hexdigest()
    with contextlib.suppress(OSError):  # No process can be started, or the cache cannot be used.
        entry = triton_compat.cache_entry(key)
        if entry.get_file(_MARK):
            return None
        done = _run_compiler(packed, architecture)
        if done.stdout == _BUILT:
            entry.put("", _MARK)
        elif (failure := _failure_in(done)) and _can_compile(architecture):
            return failure
    return None


@functools.cache
def _can_compile(architecture: int) -> bool:
    """Whether a kernel that does nothing builds. If not, the machine is at fault."""
    return _run_compiler(b"", architecture, TRITON_ALWAYS_COMPILE="1").stdout == _BUILT


def _run_compiler(packed: bytes, architecture: int, **settings: str) -> subprocess.CompletedProcess[bytes]:
    environment = os.environ | settings | {"TRITON_INTERPRET": "0", TARGET_VARIABLE: f"sm{architecture}"}
    command = [sys.executable, "-c", _PROGRAM.format(list(map(str, sys.path)), architecture)]
    with BUILDS.building():
        return subprocess.run(command, input=packed, capture_output=True, env=environment)


def _failure_in(done: subprocess.CompletedProcess[bytes]) -> BuildFailure | None:
    """None where the process could not tell, or was stopped from outside."""
    if -done.returncode in (signal.SIGABRT, signal.SIGSEGV):
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return BuildFailure(f"the compiler crashed ({shorten(said, head=400)})")
    return BuildFailure(**json.loads(done.stdout)) if done.stdout else None


def _nothing() -> None:
    pass


def _failure_of(launch: Specialisation, architecture: int) -> BuildFailure | None:
    try:
        shared = triton_compat.build_for(architecture, launch.kernel, launch.args, launch.options)
    except (OSError, MemoryError):  # The machine's trouble.
        raise
    except Exception as error:
        chain: list[BaseException] = [error]
        while chain[-1].__cause__:  # Each caller wraps the error of the function that it called.
            chain.append(chain[-1].__cause__)
        message = " ".join((triton_compat.compiler_message(chain[-1]) or describe(chain[-1])).split())
        sources = [lines for lines in map(triton_compat.refused_source, chain) if lines]
        needs_newer_gpu = any(sign in message for sign in triton_compat.NEEDS_NEWER_GPU)
        return BuildFailure(shorten(re.sub(r" at 0x\w+", "", message), head=400), needs_newer_gpu, sources[::-1])
    if shared > (limit := 1024 * SHARED_MEMORY_KIB.get(architecture, shared)):
        return BuildFailure(f"it needs {shared:,} bytes of shared memory, and a block may have {limit:,}", True)
    return None


def main(architecture: int) -> None:
    """Reads a packed launch, and writes its failure as JSON."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # Triton would import it, which takes longer than a build.
    import triton

    packed = sys.stdin.buffer.read()
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # What the compiler prints is no part of the answer.
        try:
            launch = pickle.loads(packed) if packed else Specialisation(triton.jit(_nothing), (), {})
        except Exception:  # It did not travel whole, which says nothing about the kernel.
            return
        failure = _failure_of(launch, architecture)
        json.dump(failure and vars(failure), answer)
