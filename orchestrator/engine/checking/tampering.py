"""Finds what a candidate changed in PyTorch's global state, or in the functions that judge it, and puts it back.

A candidate shares the process, so this finds accidents and known tricks. It is not a sandbox.
"""

import functools
import sys
import time
from typing import Any

import torch

from orchestrator.engine.checking import settings
from orchestrator.engine.checking.verdict import ProcessDamaged
from orchestrator.platform import torch_compat

_OUR_MODULES = (
    "orchestrator.engine.pipeline",
    "orchestrator.engine.inputs.",
    "orchestrator.engine.checking.",
    "orchestrator.engine.timing.",
    "orchestrator.engine.oom",
    "orchestrator.platform.triton_compat",
)
_BORROWED = [
    (time, "perf_counter monotonic"),
    (torch, "equal stack full as_tensor view_as_real"),
    (torch.Tensor, "__eq__ __ne__ __lt__ __sub__ __bool__ all view clone copy_ to detach tolist data_ptr set_ abs_"),
    (torch.cuda, "synchronize Event"),
    (torch.cuda.Event, "record elapsed_time"),
    (torch_compat.OpOverload, "__call__"),
    (torch_compat, "wait_for_gpu spin"),
    *torch_compat.functions_that_timing_trusts(),
]


class TamperDetector:
    """Remembers the process as it is when this is made."""

    def __init__(self, device: torch.device) -> None:
        self._settings = settings.in_effect()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._modes = torch_compat.active_modes()
        self._kernels = set(torch_compat.python_kernels())
        self._borrowed: list[tuple[Any, str]] = [(owner, name) for owner, names in _BORROWED for name in names.split()]
        self._originals = [getattr(owner, name) for owner, name in self._borrowed]
        self._ours: list[Any] = []  # The engine's modules, and the classes that they define.
        for name in _ours_among(tuple(sys.modules)):
            classes = [value for value in vars(sys.modules[name]).values() if isinstance(value, type)]
            self._ours += [sys.modules[name], *(value for value in classes if value.__module__ == name)]
        self._namespaces = [vars(owner) for owner in self._ours]
        self._snapshots = [namespace.copy() for namespace in self._namespaces]

    def restore_settings(self) -> list[str]:
        """Puts changed settings back, and names them. The GPU must be working."""
        changed = settings.write(self._settings)
        if self._stream and torch_compat.current_stream_handle(self._stream.device) != self._stream.cuda_stream:
            torch.cuda.set_stream(self._stream)
            changed.append("the current stream")
        self._require_reference_intact()
        return changed

    def restore_functions(self) -> list[str]:
        """Puts replaced functions back, and names them."""
        replaced = []
        for (owner, name), original in zip(self._borrowed, self._originals, strict=True):
            if getattr(owner, name) is not original:
                setattr(owner, name, original)
                replaced.append(f"{owner.__name__}.{name}")
        if self._namespaces == self._snapshots:  # This one comparison is all that an honest call costs.
            return replaced
        for owner, snapshot in zip(self._ours, self._snapshots, strict=True):
            for name, original in snapshot.items():
                if _is_guarded(name, original) and vars(owner).get(name) is not original:
                    setattr(owner, name, original)
                    replaced.append(f"{owner.__name__}.{name}")
        self._snapshots = [namespace.copy() for namespace in self._namespaces]
        return replaced

    def _require_reference_intact(self) -> None:
        if torch_compat.active_modes() > self._modes:
            raise ProcessDamaged("left a torch mode active, which would change the reference")
        if len(torch_compat.python_kernels()) != len(self._kernels):
            added, self._kernels = torch_compat.python_kernels() - self._kernels, set(torch_compat.python_kernels())
            for key in sorted(added):
                if key.startswith("aten/") and key.endswith(("/CUDA", "/CPU")):
                    raise ProcessDamaged(f"registered a kernel for {key}, which replaces the reference")


@functools.lru_cache(maxsize=1)
def _ours_among(modules: tuple[str, ...]) -> list[str]:
    """There are thousands, and they seldom change between one case and the next."""
    return [name for name in modules if name.startswith(_OUR_MODULES)]


def _is_guarded(name: str, value: Any) -> bool:
    """Functions, classes and constants are. Python itself adds other names, such as a module's record of warnings."""
    return not name.startswith("__") and (
        callable(value) or isinstance(value, classmethod | property) or name.isupper()
    )
