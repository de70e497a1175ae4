"""Says which ways of confining a process this machine has, and whether GPU work runs inside the sandbox.

    python -m benchmarks.serving.sandbox_probe

Each line of the second part is a fork of its own. One that fails is tried again with a part of the sandbox left out.
"""

import ctypes
import ctypes.util
import os
import platform
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from orchestrator.platform import sandbox

os.environ["OMP_NUM_THREADS"] = "1"
if not (HAS_GPU := Path("/dev/nvidiactl").exists()):
    os.environ["TRITON_INTERPRET"] = "1"
DEVICE = "cuda" if HAS_GPU else "cpu"
PARTS = ("_restrict_files", "_restrict_calls", "_drop_capabilities")
TRITON = """
import triton, triton.language as tl
@triton.jit
def double(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))
"""
CUDA = """
__global__ void triple(float* x) { x[threadIdx.x] *= 3; }
extern "C" int launch(float* x) { triple<<<1, 64>>>(x); return cudaDeviceSynchronize(); }
"""


def eager(torch):
    ones = torch.ones(64, 64, device=DEVICE)
    assert (ones @ ones).sum().item() == 64**3
    assert torch.conv2d(ones[None, None], ones[None, None, :3, :3]).max().item() == 9


def graphs_and_tools(torch):
    if not HAS_GPU:
        return "no GPU"
    import pynvml

    ones, graph = torch.ones(64).pin_memory().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ones += 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        assert ones.sum().item() == 128
    assert any("kernel" in event.name for event in profile.events()), "CUPTI saw no kernel"
    pynvml.nvmlInit()
    computing = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return f"NVML sees {len(computing)} processes; {sandbox._memory_of(os.getpid()) >> 20} MiB counted"


def triton_kernel(torch):
    Path("kernel.py").write_text(TRITON)
    exec(compile(TRITON, str(Path("kernel.py").absolute()), "exec"), names := {"__name__": "kernel"})
    names["double"][(1,)](ones := torch.ones(64, device=DEVICE), 64)
    assert ones.sum().item() == 128


def nvcc_build(torch):
    Path("kernel.cu").write_text(CUDA)
    target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if HAS_GPU else "sm_90"
    command = f"nvcc -arch={target} -shared -Xcompiler -fPIC $in -o $out"
    Path("build.ninja").write_text(f"rule nvcc\n  command = {command}\nbuild kernel.so: nvcc kernel.cu\n")
    built = subprocess.run(["ninja"], capture_output=True, text=True)
    assert not built.returncode, built.stdout + built.stderr
    launch = ctypes.CDLL("./kernel.so").launch
    if not HAS_GPU:
        return "built and loaded; no GPU"
    ones = torch.ones(64, device=DEVICE)
    assert (launch(ctypes.c_void_p(ones.data_ptr())), ones.sum().item()) == (0, 192)


def start(work, folder, left_out):
    import torch

    if pid := os.fork():
        return pid
    started, failed = time.monotonic(), False
    try:
        signal.alarm(30)
        os.setsid()
        for part in left_out:
            setattr(sandbox, part, lambda *args: None)
        sandbox.require_support = lambda: None
        sandbox.Sandbox().confine(Path(tempfile.mkdtemp(dir=folder)), [], [], [])
        outcome = f"works ({work(torch) or 'right answer'})"
    except BaseException as error:
        outcome, failed = f"FAILS: {error!r:.600}", True
    without = f" without {', '.join(left_out)}" if left_out else ""
    print(f"{work.__name__}{without}: {outcome}, {time.monotonic() - started:.1f} s", flush=True)
    os._exit(failed)


def run(works, folder, left_outs):
    """Returns those that failed."""
    pids = [(work, start(work, folder, left_out)) for work in works for left_out in left_outs]
    codes = [(work, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) for work, pid in pids]
    for work, code in codes:
        if code < 0:
            print(f"{work.__name__}: FAILS with {signal.Signals(-code).name}", flush=True)
    return [work for work, code in codes if code]


def main():
    import landlockpy
    import torch  # noqa: F401
    import triton  # noqa: F401

    print(f"Linux {platform.release()}, uid {os.getuid()}, GPU: {HAS_GPU}, Landlock ABI {landlockpy.abi_version()}")
    has_filters = "Seccomp_filters" in Path("/proc/self/status").read_text()
    print(f"seccomp filters: {has_filters}, libseccomp: {ctypes.util.find_library('seccomp')}")
    for flag in ("--user", "--mount", "--net", "--pid", "--ipc"):
        made = subprocess.run(["unshare", flag, "--fork", "true"], capture_output=True)
        print(f"unshare {flag}: {not made.returncode}", end=", ")
    print(f"bwrap: {shutil.which('bwrap')}")
    print(f"sandbox: {sandbox.why_unsupported() or 'supported'}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if failed := run([eager, graphs_and_tools, triton_kernel, nvcc_build], folder, [()]):
            run(failed, folder, [*((part,) for part in PARTS), PARTS])


if __name__ == "__main__":
    main()
