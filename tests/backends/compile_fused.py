"""Compiles the fused kernels for GPUs that are not there: `python compile_fused.py 80 90`.

Prints, as JSON, whether each kernel has loads of 16 bytes.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from orchestrator.backends.triton.kernels.fused import add_rms_norm, cross_entropy, rope, swiglu
from orchestrator.backends.triton.lib.common import architecture
from tests.backends.quick_builds import build_quickly

LAUNCH = JITFunction.run


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call_every_wrapper():
    x, weight, target = tensor(1024, 5120), tensor(5120), tensor(1024, dtype=torch.int64)
    _, total, rstd = add_rms_norm.forward(x, x, weight, 1e-6)
    add_rms_norm.backward(total, weight, rstd, x, x)
    swiglu.backward(x, x, swiglu.forward(x, x))
    rope.rotate(tensor(1024, 32, 128), tensor(1024, 8, 128), tensor(1024, 128), tensor(1024, 128), True)
    losses, statistics = cross_entropy.forward(x, target)
    cross_entropy.backward(x, target, statistics, losses)


def builds_for(capability):
    target, builds = GPUTarget("cuda", capability, 32), {}
    driver = {"get_current_device": lambda: capability, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: target))
    architecture.cache_clear()

    def build(self, *args, grid, warmup, **kwargs):
        ptx = LAUNCH(self, *args, grid=grid, warmup=True, **kwargs).asm["ptx"]
        assert f"sm_{capability}" in ptx
        builds[f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}"] = "ld.global.v4" in ptx

    JITFunction.run = build
    call_every_wrapper()
    return builds


if __name__ == "__main__":
    build_quickly()
    print(json.dumps({capability: builds_for(int(capability)) for capability in sys.argv[1:]}))
