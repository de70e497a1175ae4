"""Changes a library without importing it, since a worker that never uses it should not pay for that."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import machinery
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@functools.cache
def after_import(name: str, change: Callable[[ModuleType], object]) -> None:
    """Changes a library's module once: now if it is imported, and otherwise when it is, which may be never."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, ChangingFinder(name, change))


class ChangingFinder:
    """An import hook that changes one module as soon as it has been imported."""

    def __init__(self, name: str, change: Callable[[ModuleType], object]) -> None:
        self._name, self._change = name, change

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec, finders = machinery.PathFinder.find_spec(name, path), [self, *sys.meta_path]
        # Only the first hook for a module is asked, so it makes the others' changes too.
        changes = [one._change for one in dict.fromkeys(finders) if type(one) is ChangingFinder and one._name == name]

        class Loader(machinery.SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                for change in changes:
                    change(module)

        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


@contextlib.contextmanager
def on_meta_path(finder: Any) -> Iterator[None]:
    """Has an import hook in place inside the block. One that was there already stays."""
    if finder in sys.meta_path:
        yield
        return
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        take_off_meta_path(finder)


def take_off_meta_path(finder: Any) -> None:
    """Makes a new list. Another thread's import may be going through the old one, and would skip a finder."""
    sys.meta_path = [other for other in sys.meta_path if other is not finder]
