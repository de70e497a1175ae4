"""Runs a problem's source as a module of its own."""

import itertools
import linecache
import sys
from pathlib import Path
from types import ModuleType

from orchestrator.operators.problems.slicing import STANDARD_PACKAGES

PREFIX = "_problems_"  # Of the names of these modules.
_numbers = itertools.count(1)


def run_file(path: Path) -> ModuleType:
    """The modules beside it can be imported while it runs. They are then forgotten, since others may share a name."""
    known, folder, wrote_bytecode = set(sys.modules), str(path.parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    linecache.cache.pop(str(path), None)
    try:
        return _run(path.read_bytes(), str(path))
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(folder)
        for name in set(sys.modules) - known:
            top = path.parent / name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            # A package with no __init__.py has no file.
            is_plain_folder = not file.name and top.is_dir() and name.partition(".")[0] not in STANDARD_PACKAGES
            if file.is_relative_to(top) or file == top.with_suffix(".py") or is_plain_folder:
                del sys.modules[name]


def run_source(source: str, shown_as: str) -> ModuleType:
    """For source that has no file. Tracebacks and Triton can still read its lines."""
    linecache.cache[shown_as] = len(source), None, source.splitlines(keepends=True), shown_as
    return _run(source, shown_as)


def _run(source: str | bytes, file: str) -> ModuleType:
    module = ModuleType(f"{PREFIX}{next(_numbers)}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module
