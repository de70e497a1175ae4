"""A folder of kernels in BackendBench's layout: `add__Tensor/add__Tensor_implementation_v1.py`."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.backends import digest_files

if TYPE_CHECKING:
    from torch._ops import OpOverload


def folder_names(op: str) -> list[str]:
    """Where an operator's kernel may be, most specific first. A folder without an overload serves them all."""
    namespace, name, overload = op.split(".")
    if namespace != "aten":
        name = f"{namespace}__{name}"
    return [f"{name}__{overload}", name]


def implementations(folder: Path) -> list[Path]:
    """The first is the one that runs, as in BackendBench."""
    return sorted(folder.glob("*_implementation*.py"))


class DirectoryBackend:
    def __init__(self, path: str) -> None:
        self._root = Path(path)

    def kernel(self, op: "OpOverload") -> Callable[..., Any] | None:
        for name in folder_names(str(op)):
            if files := implementations(self._root / name):
                return self._load(files[0], f"{name}_kernel_impl")
        return None

    def digest(self) -> str:
        files = (file for file in self._root.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        return digest_files(self._root, files)

    def _load(self, file: Path, function: str) -> Callable[..., Any]:
        for folder in (self._root, file.parent):  # for helpers that lie beside the kernel, or at the top
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
        name = f"_kernel_{file.parent.name}"
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not callable(kernel := getattr(module, function, None)):
            raise ImportError(f"{file.relative_to(self._root)} defines no function {function}")
        return kernel
