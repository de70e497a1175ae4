"""Compiles the built-in kernels for a GPU that is not there: `python compile_ahead.py 80 < cases.json`.

The real launch code runs on blank tensors, so each build has the constants and alignment hints of a real
launch. Prints, as JSON, the shared memory that each kernel needs.
"""

import gc
import inspect
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.driver_launch import driver_launch
from orchestrator.backends.triton.plan import Pointer, make_plan
from orchestrator.backends.triton.replay import Launcher
from orchestrator.errors import Unsupported
from orchestrator.inputs.prepare import prepare, torch_value
from orchestrator.notation import TensorSpec
from orchestrator.records import Case


def blank(spec):
    storage = torch.empty(spec.offset + spec.span, dtype=torch_value(spec.dtype))
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def assert_parameters_are_the_kernels(launch):
    """What a launch without Triton would pass, against what the assembly declares."""
    header = launch.build.compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = re.findall(r"\.param \.[a-z](\d+)( \.ptr)?", header)
    passed = driver_launch(launch).parameters
    assert [bool(pointer) for _, pointer in declared[:-2]] == [isinstance(one, Pointer) for one in passed[:-2]]


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    shared = {}

    def build(launch):
        compiled = launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)
        assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
        name = f"{launch.kernel.fn.__module__}.{launch.kernel.fn.__name__}"
        shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
        return Launcher(None, (), compiled)

    gc.freeze()  # the compiler makes much garbage, and each collection would walk all of PyTorch
    for op, args in json.load(sys.stdin):
        call = prepare(Case("", op, args, ""), torch.device("meta")).call.map(TensorSpec, blank)
        try:
            plan = make_plan(TritonBackend().kernel(call.op).__wrapped__, call.args, call.kwargs, build)
            for launch in plan.launches:
                assert_parameters_are_the_kernels(launch)
        except Unsupported:
            continue
        except triton.CompilationError as error:
            sys.exit(f"{op} {args}: {error} {error.__cause__ or ''}")
    launched = {
        f"orchestrator.backends.triton.{file.stem}.{name}"
        for file in Path(inspect.getfile(TritonBackend)).parent.glob("*.py")
        for name in re.findall(r"\benqueue\(\s*(_[a-z_]+),", file.read_text())
    }
    print(json.dumps({"shared": shared, "launched_in_source": sorted(launched)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
