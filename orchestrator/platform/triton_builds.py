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
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import describe
from orchestrator.platform import triton_compat
from orchestrator.platform.environment import TARGET_VARIABLE
from orchestrator.platform.gpu_models import SHARED_MEMORY_KIB
from orchestrator.platform.triton_transfer import Specialisation
from orchestrator.redaction import shorten

_DEFAULT, _NEWER = 80, 90
_MARK = "builds"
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
    if not failure or not can_compile(architecture):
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


def can_compile(architecture: int = _DEFAULT) -> bool:
    """Whether a kernel that does nothing builds. If not, the machine is at fault."""
    return _build(b"", architecture) is None


@functools.lru_cache(maxsize=1024)
def _build(packed: bytes, architecture: int) -> BuildFailure | None:
    settings = sorted(item for item in os.environ.items() if item[0].startswith("TRITON_"))
    key = hashlib.sha256(repr((packed, architecture, sys.modules["triton"].__version__, settings)).encode()).hexdigest()
    environment = os.environ | {"TRITON_INTERPRET": "0", TARGET_VARIABLE: f"sm{architecture}"}
    try:
        # The empty kernel tests the machine as it is now.
        if packed and triton_compat.cache_entry(key).get_file(_MARK):
            return None
        command = [sys.executable, "-c", _PROGRAM.format(list(map(str, sys.path)), architecture)]
        done = subprocess.run(command, input=packed, capture_output=True, env=environment)
    except OSError as error:
        return BuildFailure(describe(error))
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return BuildFailure(f"the compiler ended with status {done.returncode} ({said})")
    if failure := json.loads(done.stdout or "null"):
        return BuildFailure(**failure)
    with contextlib.suppress(OSError):
        triton_compat.cache_entry(key).put("", _MARK)
    return None


def _nothing() -> None:
    pass


def _failure_of(launch: Specialisation, architecture: int) -> BuildFailure | None:
    try:
        shared = triton_compat.build_for(architecture, launch.kernel, launch.args, launch.options)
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
