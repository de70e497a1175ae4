"""Changes a library without importing it, since a worker that never uses it should not pay for that."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import machinery
from importlib.machinery import ModuleSpec
from types import ModuleType


@functools.cache
def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Changes a library's module once: now if it is imported, and otherwise when it is, which may be never."""
    if name in sys.modules:
        change(sys.modules[name])
        return

    class Loader(machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            change(module)

    class Finder:
        def find_spec(self, wanted: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
            spec = machinery.PathFinder.find_spec(name, path) if wanted == name else None
            if spec and spec.origin:
                spec.loader = Loader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder())
