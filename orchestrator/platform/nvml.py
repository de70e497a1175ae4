"""Questions to NVML, any of which a container, a MIG slice or another version of the driver may leave unanswered."""

from collections.abc import Callable
from typing import Any

import pynvml

from orchestrator.errors import UserError

# Power cap, hardware slowdown, thermal limits and the power brake. Idling and user-set clocks are not throttling.
_THROTTLES = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def ask(question: Callable[[], Any]) -> Any:
    """The answer, or None if the library or its Python package cannot give one."""
    try:
        return question()
    except (pynvml.NVMLError, AttributeError):
        return None


def start() -> bool:
    """Whether there is a driver. One that is there and broken is an error, so that it is not taken for none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return False
        updated = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        cure = "It was updated while it was loaded: restart the machine" if updated else "See what nvidia-smi says"
        raise UserError(f"The NVIDIA driver does not answer ({error}). {cure}, or use cluster=cpu.") from None
    return True


def handle_of(uuid: str) -> Any:
    return ask(lambda: pynvml.nvmlInit() or pynvml.nvmlDeviceGetHandleByUUID(uuid))


def whole_gpu(handle: Any) -> Any:
    """A MIG slice has no clocks of its own. Those of the GPU that it is cut from apply."""
    if ask(lambda: pynvml.nvmlDeviceIsMigDeviceHandle(handle)):
        return ask(lambda: pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)) or handle
    return handle


def throttled(handle: Any) -> bool:
    reasons = ask(lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
    if reasons is None:  # The name before driver 535, which CUDA 14 no longer has.
        reasons = ask(lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))
    return bool((reasons or 0) & _THROTTLES)


def computing(handle: Any) -> list[int]:
    """The processes that have a CUDA context on a GPU. A container may show the host's ids for them, or none."""
    return [process.pid for process in ask(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) or ()]
