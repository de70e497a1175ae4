"""Imports a user's modules from their sources, never from bytecode.

Python trusts bytecode whose source has the same size and the same second of last change, so it can miss an edit.
"""

import linecache
import sys
from collections.abc import Sequence
from importlib import machinery
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType


class SourceLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        linecache.cache.pop(self.path, None)  # Triton and tracebacks read a function's text from there
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def find_module(name: str, folder: Path | str) -> ModuleSpec | None:
    """Looks in one folder for the last part of a dotted name. A plain subfolder gives a spec with no loader."""
    loaders = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (SourceLoader, machinery.SOURCE_SUFFIXES)
    return machinery.FileFinder(str(folder), *loaders).find_spec(name)


class UserModules:
    """An import hook for plugins and backend classes: top-level modules and packages, each at a known place."""

    def __init__(self) -> None:
        self._sources: dict[str, Path] = {}
        self._digests: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def add(self, name: str, source: Path, digest: str) -> None:
        """If other code was added under this name before, the next import runs the new code."""
        if self._digests.get(name, digest) != digest:
            for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                del sys.modules[loaded]
        self._sources[name], self._digests[name] = source, digest
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (source := self._sources.get(name.partition(".")[0])):
            return None
        return next(filter(None, (find_module(name, folder) for folder in path or [str(source.parent)])), None)


user_modules = UserModules()
