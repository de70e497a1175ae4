"""Runs cases in a process of their own, with none of the check around them, for NVIDIA's tools to watch."""

import contextlib
import linecache
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.engine.checking import settings
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.prepare import prepare, subject_of
from orchestrator.engine.inputs.prepared_call import PreparedCall
from orchestrator.engine.inputs.rounds import first_round
from orchestrator.notation import TensorSpec
from orchestrator.operators.call import Call
from orchestrator.operators.migration import current_name
from orchestrator.operators.specs import torch_value
from orchestrator.records import Case

FINISHED = "every case has run"
SOURCE = "source file: "
_GPU = torch.device("cuda", 0)


def find_tool(name: str) -> str | None:
    """On PATH, or in the CUDA toolkit."""
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(f"{home}/bin" for home in toolkits if home))


@contextlib.contextmanager
def command(
    code: SourceBundle, cases: Sequence[Case], seed: int, in_place: bool, profile: bool = False
) -> Iterator[list[str]]:
    """A command that calls the candidate on each case's first inputs. They are drawn here, out of the tool's sight.

    With `in_place` the code is loaded from the user's own files, which a worker's node may not have.
    """
    with tempfile.TemporaryDirectory(prefix="orchestrator-alone-") as folder:
        inputs = [(case, _first_inputs(case, seed)) for case in cases]
        torch.save((code, inputs, in_place, profile), Path(folder, "task"))
        start = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as alone; alone.main(sys.argv[1])"
        yield [sys.executable, "-c", start, folder]


def output_of(command: list[str], timeout_s: float | None, **environment: str) -> str:
    """All that a tool printed before it ended, or was ended at the time limit together with the process it watched."""
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | environment, errors="replace", **pipes) as process:
        try:
            return process.communicate(timeout=timeout_s)[0]
        except subprocess.TimeoutExpired:
            for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                one.kill()
            return f"{process.communicate()[0]}\nIt was stopped after {timeout_s:g} s."


def main(folder: str) -> None:
    code, inputs, in_place, profile = torch.load(Path(folder, "task"), weights_only=False)
    backend = code.load_in_place() if in_place else code.load(Path(folder))
    named: set[str] = set()
    with settings.pinned():
        for case, memory in inputs:
            prepared = prepare(case, _GPU).completed()
            candidate = prepared.call.operator.adopt(backend.kernel(subject_of(current_name(case.op))))
            call = _call(prepared, memory)
            _name_sources(named)  # This comes first, since a fault on the GPU can abort the process.
            for kernel in (call.op, candidate) if profile else ():
                call.run(kernel)  # What happens only in a first call is no part of the profile.
            with torch.cuda.profiler.profile() if profile else contextlib.nullcontext():
                for kernel in (call.op, candidate) if profile else (candidate,):
                    call.run(kernel)
                torch.cuda.synchronize()
            _name_sources(named)
    print(FINISHED, flush=True)


def _name_sources(named: set[str]) -> None:
    """Prints the paths that Triton has read through `linecache`, since a tool knows only their names."""
    for file in linecache.cache.keys() - named:
        print(SOURCE + file, flush=True)
        named.add(file)


def _first_inputs(case: Case, seed: int) -> list[torch.Tensor]:
    """Draws a case's first inputs, and returns the bytes behind each tensor, on the host."""
    with settings.pinned():
        operands = Operands.allocate(prepare(case, _GPU).completed(), _GPU)
        operands.fill(first_round(seed, case.id))
    return [operands.bytes_of(slot).cpu() for slot in operands.slots]


def _call(prepared: PreparedCall, memory: list[torch.Tensor]) -> Call:
    """Builds the call with each tensor in an allocation of its own, so that a tool knows its bounds."""
    remaining = iter(memory)

    def tensor(spec: TensorSpec) -> torch.Tensor:
        return next(remaining).to(_GPU).view(torch_value(spec.dtype)).as_strided(spec.shape, spec.strides, spec.offset)

    return prepared.call.map(TensorSpec, tensor)
