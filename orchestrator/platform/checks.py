"""Checks of a node's set-up. Each takes a few milliseconds, so that every sweep can afford them."""

import os
import runpy
import shutil
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from orchestrator.platform import cuda_driver
from orchestrator.platform.cores import cores_needed, usable_cores
from orchestrator.platform.findings import SetupFinding, Severity

_FIRST_DRIVER = {12: 525, 13: 580}  # By CUDA's major version.
_MIN_BYTES, _AMPLE_BYTES = 32 << 20, 1 << 30
_MIN_FILES = 500
# What CUDA says when no GPU of the machine can work, however healthy it is, and the cure.
_CUDA_SET_UP_ERRORS = {
    "driver on your system is too old": "Update the driver, or install a PyTorch built for an older CUDA",
    "driver version is insufficient": "Update the driver, or install a PyTorch built for an older CUDA",
    "no kernel image is available": "This PyTorch was not built for the GPU: install a build that lists it",
    "unsupported toolchain": "Update the driver, or install a PyTorch that was built for the GPU",
    "system not yet initialized": "Start nvidia-fabricmanager, in the driver's version",
    "unsupported display driver": "The driver's library and its kernel module differ: restart the machine",
    "forward compatibility was attempted": "Take cuda-compat out of LD_LIBRARY_PATH",
    "stub library": "Take CUDA's stubs folder out of LD_LIBRARY_PATH",
}


def check_driver() -> SetupFinding:
    torch, built_for = torch_build()
    if not built_for:
        return SetupFinding.of(
            "driver", f"torch {torch} is a build without CUDA", "Install one with it, or use cluster=cpu"
        )
    if not (offered := cuda_driver.version()):
        cure = "Install the driver, give the container its GPUs (docker run --gpus all), or use cluster=cpu"
        return SetupFinding("driver", Severity.FAULT, "The NVIDIA driver's libcuda.so.1 cannot be loaded", cure)
    found = f"The driver supports CUDA {offered[0]}.{offered[1]}, and torch {torch} is built for {built_for}"
    needed = int(built_for.partition(".")[0])
    if offered[0] >= needed:  # Within a major version, any driver serves.
        return SetupFinding("driver", Severity.OK, found)
    cure = "Update the driver" + (f" to {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "")
    if offered[0] >= min(_FIRST_DRIVER):
        cure += f", or install a PyTorch built for CUDA {offered[0]}, as the README says"
    return SetupFinding("driver", Severity.FAULT, found, cure)


def explain_cuda_error(error: str) -> SetupFinding | None:
    """The fault in the set-up behind an error of PyTorch's first CUDA call. Without one, the GPU is to blame."""
    cure = next((cure for words, cure in _CUDA_SET_UP_ERRORS.items() if words in error), None)
    return SetupFinding("driver", Severity.FAULT, f"PyTorch cannot use CUDA ({error})", cure) if cure else None


def check_compiler(language: str = "C") -> SetupFinding:
    """Triton builds its launchers from C, and Inductor its CPU kernels from C++. They look for these same tools."""
    variable, defaults, package = ("CC", ["gcc", "clang"], "gcc") if language == "C" else ("CXX", ["g++"], "g++")
    who = "Triton needs on a GPU" if language == "C" else "Inductor needs on a CPU"
    names = [os.environ[variable]] if variable in os.environ else defaults
    compiler = next(filter(None, map(shutil.which, names)), None)
    missing, packages = [], []
    if not compiler:
        named = f"{variable}={names[0]} is no program" if variable in os.environ else f"no {' or '.join(names)} on PATH"
        missing.append(f"no {language} compiler ({named})")
        packages.append(package)
    if not (header := _python_header()).is_file():
        missing.append(f"no {header}")
        packages.append(f"python{sys.version_info.major}.{sys.version_info.minor}-dev")
    if not missing:
        return SetupFinding("compiler", Severity.OK, f"{compiler}, and Python's headers")
    cure = f"Install what is missing, as with apt install {' '.join(packages)}"
    cure += "" if compiler else f", or set {variable} to a compiler"
    return SetupFinding("compiler", Severity.FAULT, f"There is {' and '.join(missing)}, which {who}", cure)


def check_cores(workers: int, device: str) -> SetupFinding:
    cores, needed = usable_cores(), cores_needed(workers, device)
    found = f"{cores} core{'s' * (cores > 1)} for {workers} worker{'s' * (workers > 1)}"
    if cores >= needed:
        return SetupFinding("cores", Severity.OK, found)
    cure = f"Allow the command {needed} cores or more"
    if "SLURM_JOB_ID" in os.environ and device == "cuda":
        cure += ", with --cpus-per-gpu=2"
    if workers > cores:
        cure += f", or lower cluster.{'gpus' if device == 'cuda' else 'cpu_workers'}"
    found = f"Only {found}, so waits for the CPU may count as a kernel's time"
    return SetupFinding("cores", Severity.WARNING, found, cure)


def check_space(folder: str | Path, variable: str = "TMPDIR") -> SetupFinding:
    """Checks that a temporary folder has room. `variable` is the one that moves the folder."""
    cure = f"Make room there, or set {variable} to another folder"
    try:
        space = os.statvfs(folder)
        write_a_byte(folder)  # A quota does not show in the free space.
    except OSError as error:
        return SetupFinding.of("space", f"The temporary folder {folder} cannot be written: {error.strerror}", cure)
    free = space.f_bavail * space.f_frsize
    found = f"The temporary folder {folder} has {f'{free >> 30} GB' if free >> 30 else f'{free >> 20} MB'} free"
    if space.f_files and space.f_favail < _MIN_FILES:
        return SetupFinding("space", Severity.FAULT, f"{found}, but room for only {space.f_favail} more files", cure)
    if space.f_blocks and free < _AMPLE_BYTES:
        return SetupFinding("space", Severity.FAULT if free < _MIN_BYTES else Severity.WARNING, found, cure)
    return SetupFinding("space", Severity.OK, found)


def check_temporary_space() -> SetupFinding:
    """Python skips a TMPDIR that is full, without a word, and Ray and the compilers do not."""
    given = os.environ.get("TMPDIR")
    return check_space(given if given and Path(given).is_dir() else "/tmp")


def write_a_byte(folder: str | Path) -> None:
    """Raises OSError if it cannot. It leaves nothing behind."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"\0")


def torch_build() -> tuple[str, str | None]:
    """PyTorch's version and its CUDA's, without the seconds that importing it takes."""
    if loaded := sys.modules.get("torch.version"):
        return loaded.__version__, loaded.cuda
    spec = find_spec("torch")
    assert spec and spec.origin
    names = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return names["__version__"], names["cuda"]


def _python_header() -> Path:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own has no headers.
    return Path(sysconfig.get_paths(scheme)["include"], "Python.h")
