"""PyTorch's process-wide settings: the values that every measurement runs under, and how they are put back.

The order in which attention prefers its backends is left alone: PyTorch changes it itself, at the first call on a GPU.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from orchestrator.engine.checking import fp32_precision
from orchestrator.platform import torch_compat

_AS_FOUND = object()
_THREADS = _AS_FOUND if "OMP_NUM_THREADS" in os.environ else 1  # This is what Ray gives a worker.
_SAVED_TF32 = "saved_tf32"  # The key of what `read` adds to `in_effect`.
_MIN_NORMAL = sys.float_info.min


@dataclass(frozen=True, slots=True)
class _Setting:
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    pinned: Any = _AS_FOUND


def _for(arguments: tuple[str, ...], read: Callable[..., Any], write: Callable[..., Any], pinned: Any) -> _Setting:
    return _Setting(partial(read, *arguments), partial(write, *arguments), pinned)


def _matmul_precision() -> str | None:
    """None while `fp32_precision` disagrees with it, since PyTorch then refuses to say."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return None


def _set_deterministic(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _deterministic() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _flushes_denormals() -> bool:
    """PyTorch has no getter for this. It is a mode of the thread's floating-point unit, which Python shares."""
    return _MIN_NORMAL / 2 == 0


# They are written in this order, so that a level of `fp32_precision` that inherits its value is not written at all.
# The pinned values are a fresh process's, but that f32 means f32, never TF32, and that autograd is off.
_SETTINGS: dict[str, _Setting] = {
    **{
        name: _for(level, torch_compat.get_fp32_precision, torch_compat.set_fp32_precision, "ieee")
        for name, level in fp32_precision.LEVELS.items()
    },
    "float32_matmul_precision": _Setting(_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    **{name: _Setting(*switch) for name, switch in torch_compat.backend_switches().items()},
    "mha.fastpath": _Setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, True),
    "deterministic_algorithms": _Setting(_deterministic, _set_deterministic, (False, False)),
    "flush_denormal": _Setting(_flushes_denormals, torch.set_flush_denormal, False),
    "default_dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    "default_device": _Setting(torch_compat.chosen_default_device, torch.set_default_device, None),
    "grad_enabled": _Setting(torch.is_grad_enabled, torch.set_grad_enabled, False),
    "autocast": _for(("cuda",), torch.is_autocast_enabled, torch.set_autocast_enabled, False),
    "cpu_autocast": _for(("cpu",), torch.is_autocast_enabled, torch.set_autocast_enabled, False),
    "autocast_dtype": _for(("cuda",), torch.get_autocast_dtype, torch.set_autocast_dtype, torch.float16),
    "cpu_autocast_dtype": _for(("cpu",), torch.get_autocast_dtype, torch.set_autocast_dtype, torch.bfloat16),
    "autocast_cache": _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, True),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads, _THREADS),
}
_READERS = {name: setting.read for name, setting in _SETTINGS.items()}
_PINNED = {name: setting.pinned for name, setting in _SETTINGS.items() if setting.pinned is not _AS_FOUND}


def in_effect() -> dict[str, Any]:
    """The value of each setting, as an operator sees it. This only reads, so it is safe beside other threads."""
    return {name: reader() for name, reader in _READERS.items()}


def read() -> dict[str, Any]:
    """`in_effect`, and what else `write` needs to leave the process exactly as it is now."""
    return in_effect() | {_SAVED_TF32: fp32_precision.save()}


def write(values: dict[str, Any]) -> list[str]:
    """Gives the settings these values, from `read` or `in_effect`, and names those that had others."""
    changed = [name for name, reader in _READERS.items() if name in values and reader() != values[name]]
    if saved := values.get(_SAVED_TF32):
        fp32_precision.restore(saved)
    _write(values, changed)
    return changed


def _write(values: dict[str, Any], changed: list[str]) -> None:
    # A level of `fp32_precision` that has the right value may lose it when its parent is written.
    for name in dict.fromkeys([*fp32_precision.LEVELS, *changed]) if changed else ():
        if name in values and _READERS[name]() != values[name]:
            _SETTINGS[name].write(values[name])


def described() -> dict[str, str]:
    """The pinned values, as a run stores them."""
    values = {name: str(value) for name, value in _PINNED.items() if name != "threads"}
    return values | {"deterministic_algorithms": "False", "cudnn.allow_tf32": "False"}


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """The settings of a measurement, inside the block only."""
    before = read()
    try:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            if before[_SAVED_TF32].cudnn_is_writable:
                torch_compat.set_cudnn_allow_tf32(False)
            write(_PINNED)
            with torch_compat.cudnn_allow_tf32_follows_convolutions():
                yield
    finally:
        write(before)
