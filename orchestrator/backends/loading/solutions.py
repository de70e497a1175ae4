"""Loads a solution in the JSON of SOL-ExecBench and flashinfer-bench, which holds its own sources."""

import hashlib
import importlib.util
import inspect
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from orchestrator.backends.loading import extensions
from orchestrator.backends.loading.kernel_package import KernelPackage
from orchestrator.errors import Unsupported
from orchestrator.operators.operator import Kernel
from orchestrator.operators.problems.files import json_object, text_of
from orchestrator.operators.problems.problem import Instance, KernelFactory

_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")


def load(file: Path) -> Kernel | KernelFactory:
    solution = json_object(text_of(file))
    if "sources" not in solution:
        raise ImportError(f"{file.name} is not a JSON object with sources")
    spec = solution.get("spec") or {}
    entry, _, function = str(spec.get("entry_point")).partition("::")
    sources = _sources(solution, file)
    if not (function and entry in sources):
        raise ImportError(f"the entry_point of {file.name} must be FILE::FUNCTION, with one of its sources as FILE")
    digest = hashlib.sha256(repr((sorted(sources.items()), spec, str(torch.__version__))).encode()).hexdigest()[:12]
    folder = extensions.build_root() / f"solution-{digest}"
    with extensions.ninja_on_path(), extensions.locked(folder):
        _unpack(sources, folder / "sources")
        if entry.endswith(".py"):
            module: Any = KernelPackage(folder / "sources").load(folder / "sources" / entry)
        else:
            module = _build(f"solution_{digest}", [folder / "sources" / path for path in sources], spec, folder)
    kernel = getattr(module, function)
    if spec.get("destination_passing_style", True):
        return KernelFactory(lambda instance: _with_outputs(kernel, instance))
    return kernel


def _sources(solution: Mapping[str, Any], file: Path) -> dict[str, str]:
    """A source with no content of its own is the file of that name beside the solution."""
    found = {}
    for source in solution["sources"]:
        path = PurePosixPath(source["path"])
        if path.is_absolute() or ".." in path.parts:
            raise ImportError(f"{file.name} has a source outside its own folder: {path}")
        beside = file.parent / path
        found[source["path"]] = source.get("content") or (text_of(beside) if beside.is_file() else "")
    return found


def _unpack(sources: Mapping[str, str], folder: Path) -> None:
    """A file that is already right is left alone, so that nothing is built twice."""
    for name, content in sources.items():
        path = folder / name
        if not (path.is_file() and path.read_bytes() == content.encode()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode())


def _build(name: str, paths: list[Path], spec: Mapping[str, Any], folder: Path) -> Any:
    from torch.utils import cpp_extension

    cuda = [str(path) for path in paths if path.suffix == ".cu"]
    host = [str(path) for path in paths if path.suffix in _COMPILED and path.suffix != ".cu"]
    if cuda and not torch.cuda.is_available():
        raise Unsupported(f"{Path(cuda[0]).name} is CUDA, so it needs a GPU")
    options = spec.get("compile_options") or {}
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    includes = [folder / "sources", cutlass / "include", cutlass / "tools/util/include"]
    settings: dict[str, Any] = {
        "extra_cflags": options.get("cflags"),
        "extra_cuda_cflags": options.get("cuda_cflags", ["-O3", "--use_fast_math"] if options else None),
        "extra_ldflags": _linker_flags(spec),
        "extra_include_paths": [str(path) for path in includes if path.is_dir()],
        "build_directory": str(folder),
    }
    # flashinfer-bench, which names one `language`, binds with TVM's FFI unless it is told otherwise.
    if (spec.get("binding") or ("tvm-ffi" if "language" in spec else "torch")) == "torch":
        # Our wrapper of it would wait for the lock that is already held.
        return inspect.unwrap(cpp_extension.load)(name, [*host, *cuda], **settings)
    if not importlib.util.find_spec("tvm_ffi"):
        raise Unsupported("its binding is tvm-ffi, which needs: pip install apache-tvm-ffi")
    return importlib.import_module("tvm_ffi.cpp").load(name, cpp_files=host, cuda_files=cuda, **settings)


def _linker_flags(spec: Mapping[str, Any]) -> list[str]:
    """As in SOL-ExecBench, the CUDA driver is linked unless the solution has flags of its own."""
    from torch.utils.cpp_extension import CUDA_HOME

    has_toolkit = CUDA_HOME and torch.cuda.is_available()
    flags = list((spec.get("compile_options") or {}).get("ld_flags", ["-lcuda"] if has_toolkit else []))
    if has_toolkit and "-lcuda" in flags:  # A container often has libcuda.so.1 alone, which the linker does not find.
        flags += [f"-L{CUDA_HOME}/{folder}/stubs" for folder in ("lib64", "lib")]
    needs_cublas = any("cublas" in str(name).lower() for name in spec.get("dependencies") or ())
    return [*flags, "-lcublas"] if needs_cublas else flags


def _with_outputs(kernel: Kernel, instance: Instance) -> Kernel:
    if not instance.with_outputs:
        raise Unsupported("the solution is passed its outputs, and only a JSON definition says what those are")
    inputs = len(instance.parameters)

    def returning_outputs(*args: Any) -> Any:
        kernel(*args)
        return args[inputs:]

    return instance.with_outputs(returning_outputs)
