"""Builds fast_path.cpp against the installed PyTorch, once for each machine, and loads it."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import torch

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("fast_path.cpp")
_TORCH = Path(torch.__file__).parent
_NUMBERS = POINTER(c_int64)
_FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {  # Each one's result, and its arguments.
    "use_driver": (None, [c_void_p] * 5),
    "new_fast_path": (c_void_p, [c_char_p, c_char_p, c_int, _NUMBERS, c_int, _NUMBERS, c_int, c_int]),
    "attach": (None, [c_void_p, *[c_char_p] * 3]),
    **dict.fromkeys(("delete_fast_path", "detach", "forget"), (None, [c_void_p])),
    **dict.fromkeys(("route_without_key", "overflow_route", "new_route"), (c_void_p, [c_void_p])),
    "set_paused": (None, [c_int]),
    "run_on_gpu": (None, [c_void_p, c_int]),
    "add_allocation": (None, [c_void_p, c_int, _NUMBERS, _NUMBERS, c_int]),
    "add_launch": (None, [c_void_p, c_void_p, *[c_int] * 6]),
    "add_parameter": (None, [c_void_p, *[c_int] * 3, c_uint64]),
    "map_parameter": (None, [c_void_p, *[c_int] * 4, *[_NUMBERS] * 3]),
    "add_result": (None, [c_void_p, *[c_int] * 3]),
    "remember": (None, [c_void_p, c_void_p]),
    "calls_of": (c_int64, [c_void_p]),
}


@cache
def fast_path_library(device_type: str) -> ctypes.CDLL | None:
    """None, after a warning, where it cannot be built."""
    try:
        library = loaded(built())
        if device_type == "cuda":
            _use_driver(library)
    except (OSError, AttributeError) as error:
        advice = "It needs a C++20 compiler, such as g++ 10 or later; CXX names another"
        log.warning("apply has to route through Python, so fewer calls gain: %s. %s.", error, advice)
        return None
    return library


def _use_driver(library: ctypes.CDLL) -> None:
    cuda, torch_cuda = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(str(_TORCH / "lib/libtorch_cuda.so"))
    stream = torch_cuda.aoti_torch_get_current_cuda_stream
    contexts = cuda.cuCtxGetCurrent, cuda.cuCtxSetCurrent
    library.use_driver(cuda.cuLaunchKernelEx, cuda.cuTensorMapEncodeTiled, *contexts, stream)


def built() -> Path:
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC", "-w", str(_SOURCE)]
    command += ["-fno-access-control", "-DNDEBUG"]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", f"-I{_TORCH / 'include'}"]
    command += [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    identity = hashlib.sha256(repr((_SOURCE.read_bytes(), torch.__version__, torch.version.git_version)).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "orchestrator")
    if (file := folder / f"fast_path-{identity.hexdigest()[:16]}.so").exists():
        return file
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # The ranks of one job may all be building it.
        done = subprocess.run([*command, "-o", f"{scratch}/built.so"], capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [f"exit {done.returncode}"]
            raise OSError(f"{command[0]} failed on {_SOURCE.name} ({errors[0]})")
        Path(scratch, "built.so").replace(file)
    return file


def loaded(file: Path) -> ctypes.CDLL:
    """Its functions keep the interpreter's lock. They are short, and some free Python objects."""
    library = ctypes.PyDLL(str(file))
    for name, (result, arguments) in _FUNCTIONS.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library
