"""On a worker: whether its process can serve another variant as a new one would.

A kernel shares the process, so this finds accidents. It is not a sandbox.
"""

import gc
import os
import sys
import threading
from collections.abc import Collection
from pathlib import Path

from orchestrator.backends.loading.side_effects import lasting_effect
from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.records import Measurement, Status

_HARMLESS = (Status.PASSED, Status.UNSUPPORTED, Status.SKIPPED)
_WATCHED = ("torch", "torch.nn.functional", "torch.cuda", "builtins", "math", "time")
_BUILDERS = ("torch.utils.cpp_extension", "orchestrator.backends.loading.solutions")
_SET_BY_TORCH = ("TORCHINDUCTOR_CACHE_DIR",)  # As it imports its compiler, which any dispatch mode makes it do.


class ProcessHistory:
    """Remembers the process as it is when this is made, which is after torch's import and before the backend's."""

    def __init__(self) -> None:
        self._suspicion: str | None = None
        self._surroundings = _surroundings()
        self._threads = set(threading.enumerate())
        self._functions = _functions()

    def note(self, row: Measurement) -> None:
        """A kernel that fails may also have written where it should not."""
        if row.status not in _HARMLESS:
            self._suspicion = self._suspicion or f"a case ended as {row.status}"

    def why_not_reusable(self, code: SourceBundle, settings_undone: Collection[str]) -> str | None:
        if self._suspicion:
            return self._suspicion
        now, functions = _surroundings(), _functions()
        changed = [
            *settings_undone,
            *(name for name in now | self._surroundings if now.get(name) != self._surroundings.get(name)),
            *(name for name, before in self._functions.items() if not _is_same(functions.get(name), before)),
        ]
        if changed:
            return f"the kernels changed {changed[0]}"
        if set(threading.enumerate()) - self._threads:
            return "the kernels started a thread"
        return _lasting_code(code)


def release_memory(device: str) -> None:
    """Between two runs. The worker has frozen the first one's objects, which keeps them from being collected."""
    gc.unfreeze()
    gc.collect()
    if device == "cuda":
        sys.modules["torch"].cuda.empty_cache()


def _lasting_code(code: SourceBundle) -> str | None:
    if any(name in sys.modules for name in _BUILDERS):
        return "the kernels were built apart, and cannot be unloaded"
    own = code.own_module_names()
    for file in code.loaded_files():
        if effect := lasting_effect(file.read_bytes(), own):
            return f"{file.name} {effect}"
    return None


def _surroundings() -> dict[str, str]:
    variables = {f"${name}": value for name, value in os.environ.items() if name not in _SET_BY_TORCH}
    return variables | {"the current folder": str(Path.cwd())}


def _functions() -> dict[str, object]:
    owners = {name: sys.modules.get(name) for name in _WATCHED}
    owners["torch.Tensor"] = getattr(owners["torch"], "Tensor", None)
    return {
        f"{owner}.{name}": value
        for owner, namespace in owners.items()
        for name, value in getattr(namespace, "__dict__", {}).items()
        if callable(value)
    }


def _is_same(now: object, before: object) -> bool:
    """PyTorch wraps a few of its own functions when it imports its compiler."""
    if now is before:
        return True
    code = getattr(now, "__code__", None)
    by_torch = code and code.co_filename.startswith(f"{sys.modules['torch'].__path__[0]}/")
    return bool(by_torch and getattr(now, "__wrapped__", None) is before)
