"""Keeps PyTorch's global state, and the functions that judge a candidate, as they were at the start.

A candidate shares the process, so this finds accidents and known tricks. It is not a sandbox.
"""

import operator
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from orchestrator import compat

_matmul, _cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


_SETTINGS: dict[str, _Setting] = {
    "matmul.fp32_precision": _attribute(_matmul, "fp32_precision"),
    "cudnn.conv.fp32_precision": _attribute(_cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    "cudnn.rnn.fp32_precision": _attribute(_cudnn.rnn, "fp32_precision"),
    "mkldnn.matmul.fp32_precision": _attribute(torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    "matmul.allow_fp16_accumulation": _attribute(_matmul, "allow_fp16_accumulation"),
    "matmul.allow_fp16_reduced_precision_reduction": _attribute(_matmul, "allow_fp16_reduced_precision_reduction"),
    "matmul.allow_bf16_reduced_precision_reduction": _attribute(_matmul, "allow_bf16_reduced_precision_reduction"),
    "cudnn.enabled": _attribute(_cudnn, "enabled"),
    "cudnn.benchmark": _attribute(_cudnn, "benchmark"),
    "cudnn.deterministic": _attribute(_cudnn, "deterministic"),
    "deterministic_algorithms": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
    "autocast": (lambda: torch.is_autocast_enabled("cuda"), lambda on: torch.set_autocast_enabled("cuda", on)),
    "cpu_autocast": (lambda: torch.is_autocast_enabled("cpu"), lambda on: torch.set_autocast_enabled("cpu", on)),
    "threads": (torch.get_num_threads, torch.set_num_threads),
}
_BORROWED = [
    (time, "perf_counter monotonic"),
    (torch, "equal stack full as_tensor view_as_real"),
    (torch.Tensor, "__eq__ __ne__ __lt__ __sub__ __bool__ all view clone copy_ to detach tolist data_ptr set_ abs_"),
    (torch.cuda, "synchronize Event"),
    (torch.cuda.Event, "record elapsed_time"),
    (compat.OpOverload, "__call__"),
    *compat.functions_that_timing_trusts(),
]


class ProcessDamaged(Exception):
    """The process can no longer be trusted, and has to be replaced."""


def pin() -> dict[str, str]:
    """Set the flags that every measurement runs under, and say what they are. f32 means f32, never TF32."""
    with compat.flags_unfrozen():
        _matmul.allow_tf32 = _cudnn.allow_tf32 = _cudnn.benchmark = False
    torch.set_grad_enabled(False)
    return {name: str(read()) for name, (read, _) in _SETTINGS.items() if name != "threads"}


class TamperDetector:
    def __init__(self, device: torch.device) -> None:
        self._settings = dict(_SETTINGS)
        if device.type == "cuda":
            self._settings["the current stream"] = (
                lambda: compat.current_stream_handle(device),
                lambda _: torch.cuda.set_stream(torch.cuda.default_stream()),
            )
        self._values = {name: read() for name, (read, _) in self._settings.items()}
        self._places: list[tuple[Any, str]] = [(owner, name) for owner, names in _BORROWED for name in names.split()]
        for name, module in list(sys.modules.items()):
            if name.startswith(
                ("orchestrator.engine", "orchestrator.inputs.", "orchestrator.checking.", "orchestrator.timing.")
            ):
                classes = [value for value in vars(module).values() if getattr(value, "__module__", None) == name]
                for owner in (module, *(value for value in classes if isinstance(value, type))):
                    self._places += [(owner, key) for key, value in vars(owner).items() if _is_guarded(key, value)]
        self._owners, self._names = zip(*self._places, strict=True)
        self._originals = list(map(getattr, self._owners, self._names))
        self._overrides = set(compat.python_kernels())

    def restore_flags(self) -> list[str]:
        """Put changed flags back, and name them."""
        changed = [name for name, (read, _) in self._settings.items() if read() != self._values[name]]
        for name in changed:
            with compat.flags_unfrozen():
                self._settings[name][1](self._values[name])
        if changed:
            pin()  # TF32 has an older switch too, and PyTorch refuses to run while the two disagree
        return changed

    def restore_functions(self) -> list[str]:
        """Put replaced functions back, and name them."""
        self._require_reference_intact()
        if all(map(operator.is_, map(getattr, self._owners, self._names), self._originals)):
            return []
        replaced = []
        for (owner, name), original in zip(self._places, self._originals, strict=True):
            if getattr(owner, name) is not original:
                setattr(owner, name, original)
                replaced.append(f"{owner.__name__}.{name}")
        return replaced

    def _require_reference_intact(self) -> None:
        if compat.active_modes():
            raise ProcessDamaged("left a torch mode active, which would change the reference")
        if len(compat.python_kernels()) != len(self._overrides):
            added, self._overrides = set(compat.python_kernels()) - self._overrides, set(compat.python_kernels())
            for key in sorted(added):
                if key.startswith("aten/") and key.endswith(("/CUDA", "/CPU")):
                    raise ProcessDamaged(f"registered a kernel for {key}, which replaces the reference")


def _is_guarded(name: str, value: Any) -> bool:
    """Functions, classes and constants; not what makes a new object each time it is read."""
    return not name.startswith("__") and not isinstance(value, classmethod) and (callable(value) or name.isupper())
