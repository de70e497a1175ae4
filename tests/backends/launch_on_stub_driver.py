"""Runs Triton's real launcher against stub_driver.c: `python launch_on_stub_driver.py 90 < cases.json`.

Each launch is made by Triton's usual way and by a plan's replay. Both must give the driver what `driver_launch` says,
in the sizes that the PTX declares. Prints, as JSON, the kinds of parameter that were compared.
"""

import ctypes
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.launch.cache import _compiled
from orchestrator.backends.triton.launch.driver_launch import TensorMap, driver_launch
from orchestrator.backends.triton.launch.launcher import launcher
from orchestrator.backends.triton.launch.plan import LaunchPlan, Pointer, make_plan
from orchestrator.backends.triton.launch.replay import Runtime, replay_of
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.notation import TensorSpec
from orchestrator.records import Case
from tests.backends.compile_ahead import blank
from tests.backends.quick_builds import build_quickly

CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
)


def load_stub(folder, capability):
    library = Path(folder, "libcuda.so.1")
    source, includes = Path(__file__).with_name("stub_driver.c"), [f"-I{path}" for path in nvidia.include_dirs]
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *includes, source, "-o", library], check=True)
    stub = ctypes.CDLL(library)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    sys.setdlopenflags(os.RTLD_LAZY)  # The stub lacks the functions that are never called.
    target = GPUTarget("cuda", capability, 32)
    queries = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(
        SimpleNamespace(**queries, utils=nvidia.CudaUtils(), launcher_cls=nvidia.CudaLauncher)
    )
    return stub


def declared_sizes(ptx):
    header = ptx.partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", header)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def sent_to_driver(stub, sizes, launch):
    """What the driver is given while `launch` runs."""
    sent = []

    @CALLBACK
    def record(config, function, overlaps, parameters):
        values = [ctypes.string_at(parameters[at], size) for at, size in enumerate(sizes)]
        sent.append((function, *config[:5], bool(overlaps), values))

    stub.set_callback(record)
    launch()
    return sent


def as_bytes(parameter, size, tensor_of):
    if isinstance(parameter, TensorMap):
        words = parameter.swizzle, parameter.dtype, *parameter.shape, *parameter.strides, *parameter.box
        return (as_bytes(parameter.base, 8, tensor_of) + struct.pack(f"{len(words)}I", *words)).ljust(128, b"\0")
    if isinstance(parameter, Pointer):
        return struct.pack("Q", tensor_of(parameter.buffer.source).data_ptr() + parameter.offset)
    return struct.pack("Q", parameter)[:size]


def compare_launches(stub, op, args):
    call, held = prepare(Case("", op, args, ""), torch.device("meta")).call.map(TensorSpec, blank), []
    wrapper = TritonBackend().kernel(call.op).__wrapped__
    plan = make_plan(wrapper, call.args, call.kwargs, lambda launch: held.append(launch) or _compiled(launch))
    made = [torch.empty_strided(one.shape, one.strides, dtype=one.dtype) for one in plan.allocations]

    def tensor_of(source):
        if isinstance(source, int):
            return made[source]
        found = dict(enumerate(call.args)) | call.kwargs
        for step in source:
            found = found[step]
        return found

    def compare(launch, usual):
        direct, sizes = driver_launch(launch, 0), declared_sizes(launch.build.asm["ptx"])
        values = [as_bytes(one, size, tensor_of) for one, size in zip(direct.parameters, sizes, strict=True)]
        config = direct.function, *direct.grid, direct.threads, direct.shared_bytes, direct.overlaps
        remaining = iter(made)
        runtime = Runtime(lambda *_: next(remaining), int, bool, None)
        replay = replay_of(LaunchPlan(plan.allocations, (launch,), None), lambda _: launcher(direct), 0, runtime)
        assert sent_to_driver(stub, sizes, lambda: call.run(replay)) == [(*config, values)]

        # The usual launch has the buffers of the call that was planned, so its addresses differ.
        [sent] = sent_to_driver(stub, sizes, lambda: usual.kernel[usual.grid](*usual.args, **usual.options))
        starts = [0 if isinstance(one, int) else 8 for one in direct.parameters]
        assert sent[1:-2] == config[1:-1]  # It loads the kernel for itself, and may always start early.
        assert all(a[start:] == b[start:] for a, b, start in zip(sent[-1], values, starts, strict=True))
        return {type(one).__name__ for one in direct.parameters}

    return set().union(*map(compare, plan.launches, held))


if __name__ == "__main__":
    build_quickly()
    with tempfile.TemporaryDirectory() as folder:
        stub = load_stub(folder, int(sys.argv[1]))
        print(json.dumps(sorted({kind for case in json.load(sys.stdin) for kind in compare_launches(stub, *case)})))
