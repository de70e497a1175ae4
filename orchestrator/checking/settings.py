"""PyTorch's process-wide settings: the values that every measurement runs under, and how they are put back."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from orchestrator import compat

_matmul, _cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
_AS_FOUND = object()
_THREADS = _AS_FOUND if "OMP_NUM_THREADS" in os.environ else 1  # This is what Ray gives a worker.


@dataclass(frozen=True)
class _Setting:
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    pinned: Any = _AS_FOUND


def _attribute(owner: Any, name: str, pinned: Any) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name), pinned)


def _autocast(device: str) -> _Setting:
    return _Setting(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device), False)


def _or_default(read: Callable[[], Any], default: Any) -> Callable[[], Any]:
    """TF32 has an older switch and a newer one. The older refuses to be read once only the newer has been moved."""

    def tolerant() -> Any:
        try:
            return read()
        except RuntimeError:
            return default

    return tolerant


def _set_deterministic(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _deterministic() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


# They are written in this order, since writing one of the older TF32 switches also moves the newer ones.
# The pinned values are a fresh process's, but that f32 means f32, never TF32, and that autograd is off.
_SETTINGS: dict[str, _Setting] = {
    "float32_matmul_precision": _Setting(
        _or_default(torch.get_float32_matmul_precision, "highest"), torch.set_float32_matmul_precision, "highest"
    ),
    "cudnn.allow_tf32": _Setting(
        _or_default(lambda: _cudnn.allow_tf32, True), partial(setattr, _cudnn, "allow_tf32"), False
    ),
    "fp32_precision": _attribute(torch.backends, "fp32_precision", "none"),
    "matmul.fp32_precision": _attribute(_matmul, "fp32_precision", "ieee"),
    "cudnn.conv.fp32_precision": _attribute(_cudnn.conv, "fp32_precision", "none"),  # type: ignore[attr-defined]
    "cudnn.rnn.fp32_precision": _attribute(_cudnn.rnn, "fp32_precision", "none"),
    "mkldnn.matmul.fp32_precision": _attribute(torch.backends.mkldnn.matmul, "fp32_precision", "none"),  # type: ignore[attr-defined]
    "matmul.allow_fp16_accumulation": _attribute(_matmul, "allow_fp16_accumulation", False),
    **{
        f"matmul.allow_{half}_reduced_precision_reduction": _attribute(
            _matmul, f"allow_{half}_reduced_precision_reduction", True
        )
        for half in ("fp16", "bf16")
    },
    "cudnn.enabled": _attribute(_cudnn, "enabled", True),
    "cudnn.benchmark": _attribute(_cudnn, "benchmark", False),
    "cudnn.deterministic": _attribute(_cudnn, "deterministic", False),
    "deterministic_algorithms": _Setting(_deterministic, _set_deterministic, (False, False)),
    "default_dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    "default_device": _Setting(compat.chosen_default_device, torch.set_default_device, None),
    "grad_enabled": _Setting(torch.is_grad_enabled, torch.set_grad_enabled, False),
    "autocast": _autocast("cuda"),
    "cpu_autocast": _autocast("cpu"),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads, _THREADS),
}
_PINNED = {name: setting.pinned for name, setting in _SETTINGS.items() if setting.pinned is not _AS_FOUND}


def read() -> dict[str, Any]:
    return {name: setting.read() for name, setting in _SETTINGS.items()}


def write(values: dict[str, Any]) -> list[str]:
    """Gives the settings these values, and names those that had others."""
    changed = [name for name, value in values.items() if _SETTINGS[name].read() != value]
    if changed:
        with compat.flags_unfrozen():
            for name, value in values.items():
                if name in changed or _SETTINGS[name].read() != value:
                    _SETTINGS[name].write(value)
    return changed


def described() -> dict[str, str]:
    """The pinned values, as a run stores them."""
    return {name: str(value) for name, value in _PINNED.items() if name != "threads"} | {
        "deterministic_algorithms": "False"
    }


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """The settings of a measurement, inside the block only."""
    before = read()
    try:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            write(_PINNED)
            yield
    finally:
        write(before)
