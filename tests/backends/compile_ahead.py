"""Compiles the built-in kernels for a GPU that is not there: `python compile_ahead.py 80 < cases.json`.

The real launch code runs on tensors that have no memory, so each build has the constants and alignment hints of a real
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
from triton.runtime.jit import JITFunction

from orchestrator.backends.triton import TritonBackend
from orchestrator.errors import Unsupported
from orchestrator.inputs.prepare import prepare, torch_value
from orchestrator.notation import TensorSpec
from orchestrator.records import Case


def without_memory(spec):
    storage = torch.empty(spec.offset + spec.span, dtype=torch_value(spec.dtype), device="meta")
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    shared, builds = {}, set()
    launch = JITFunction.run

    def build(self, *args, grid, warmup, **kwargs):
        compiled = launch(self, *args, grid=grid, warmup=True, **kwargs)
        assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
        name = f"{self.fn.__module__}.{self.fn.__name__}"
        shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
        builds.add(compiled.hash)

    JITFunction.run = build
    gc.freeze()  # the compiler makes much garbage, and each collection would walk all of PyTorch
    for op, args in json.load(sys.stdin):
        call = prepare(Case("", op, args, ""), torch.device("meta")).call.map(TensorSpec, without_memory)
        try:
            call.run(TritonBackend().kernel(call.op))
        except Unsupported:
            continue
        except triton.CompilationError as error:
            sys.exit(f"{op} {args}: {error} {error.__cause__ or ''}")
    launched = {
        f"orchestrator.backends.triton.{file.stem}.{name}"
        for file in Path(inspect.getfile(TritonBackend)).parent.glob("*.py")
        for name in re.findall(r"\benqueue\(\s*(_[a-z_]+),", file.read_text())
    }
    print(json.dumps({"shared": shared, "builds": len(builds), "launched_in_source": sorted(launched)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
