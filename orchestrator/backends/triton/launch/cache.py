"""Remembers a plan for each layout, so that a later call only allocates and starts the compiled kernels.

Triton's usual launch works out a kernel's build from its arguments every time, and our wrappers their tiles and walks.
Together they take eight times as long as eager takes to launch.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from orchestrator.backends.call_key import CallGuard, call_guard, call_key, no_call
from orchestrator.backends.triton.launch.aliasing import AliasCheck, Kernel, Writes
from orchestrator.backends.triton.launch.driver_launch import driver_launch
from orchestrator.backends.triton.launch.launcher import launcher
from orchestrator.backends.triton.launch.plan import HeldLaunch, NoPlan, make_plan, tensors_in
from orchestrator.backends.triton.launch.replay import Runtime, replay_of
from orchestrator.platform import torch_compat, triton_compat

MAX_PLANS = 1024  # For each wrapper. The oldest makes way.
PLANS_LAUNCHES = not triton_compat.is_interpreting()
_NO_WRITES = Writes()

Planner = Callable[[Kernel, tuple[Any, ...], dict[str, Any]], Kernel | None]


def with_launch_cache(wrapper: Kernel, writes: Writes = _NO_WRITES) -> Kernel:
    """The same kernel, launched from plans. Its `for_layout` gives the function that serves one call's layout, and
    leaves it to its caller to keep the written tensors apart from the others. Its `replanned` decorates the wrapper,
    and gives a kernel with plans of its own.
    """

    @functools.wraps(wrapper)
    def interpreted(*args: Any, **kwargs: Any) -> Any:
        return AliasCheck(wrapper, writes, args, kwargs).guard(wrapper)(*args, **kwargs)

    kernel: Any = with_plans(wrapper, _planned, writes) if PLANS_LAUNCHES else interpreted
    kernel.replanned = lambda decorate: with_launch_cache(decorate(wrapper), writes)
    return kernel


class _Entry(NamedTuple):
    guard: CallGuard
    checked: Kernel  # Behind the check that its written tensors overlap no others.
    unchecked: Kernel


def with_plans(wrapper: Kernel, planned: Planner, writes: Writes = _NO_WRITES) -> Kernel:
    """`planned` gives a layout's function, or None if this is no time to make one."""
    plans: dict[Hashable, _Entry] = {}
    latest: dict[Hashable, _Entry] = {}  # By the first tensor's shape. Its guard is quicker than a whole key.
    lock = threading.Lock()  # Reading needs none. Two threads may make the same plan, and either will do.

    def look_up(args: tuple[Any, ...], kwargs: dict[str, Any], shape: Hashable = None) -> _Entry:
        if not (found := plans.get(key := call_key(args, kwargs))):
            check = AliasCheck(wrapper, writes, args, kwargs)
            if not (function := planned(wrapper, args, kwargs)):
                slow_path = functools.partial(_on_its_device, wrapper)
                return _Entry(no_call, check.guard(slow_path), slow_path)
            with lock:
                plans[key] = found = _Entry(call_guard(args, kwargs), check.guard(function), function)
                if len(plans) > MAX_PLANS:
                    del plans[next(iter(plans))]
                    latest.clear()
        latest[shape] = found
        return found

    def for_layout(*args: Any, **kwargs: Any) -> Kernel:
        return look_up(args, kwargs).unchecked

    @functools.wraps(wrapper)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        found = latest.get(shape := getattr(first[0] if type(first) is list and first else first, "shape", None))
        if not (found and found.guard(args, kwargs)):
            found = look_up(args, kwargs, shape)
        return found.checked(*args, **kwargs)

    torch_compat.hide_from_dynamo(kernel)
    kernel.for_layout = for_layout  # type: ignore[attr-defined]
    return kernel


def _planned(wrapper: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel | None:
    slow_path = functools.partial(_on_its_device, wrapper)
    devices = {tensor.device for tensor in tensors_in([*args, *kwargs.values()])}
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        return slow_path
    must_step_aside = _step_aside_test(device.index)
    runtime = Runtime(torch_compat.empty_on_current_gpu, torch_compat.stream_handle_of_gpu, must_step_aside, slow_path)
    with torch.cuda.device(device):
        if must_step_aside():
            return None
        try:
            plan = make_plan(wrapper, args, kwargs, _compiled)
            return replay_of(plan, lambda launch: launcher(driver_launch(launch, device.index)), device.index, runtime)
        except NoPlan:
            return slow_path


def _on_its_device(wrapper: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Triton launches on the current GPU, wherever the tensors are."""
    first = next(tensors_in([*args, *kwargs.values()]), None)
    with torch.cuda.device(first.get_device() if first is not None else -1):
        return wrapper(*args, **kwargs)


@functools.cache
def _step_aside_test(device_index: int) -> Callable[[], object]:
    """Tells when a plan must not be used: it would hide allocations from a dispatch mode, and launches from a hook."""
    return triton_compat.step_aside_test(torch_compat.dispatch_modes, torch_compat.current_gpu, device_index)


def _compiled(launch: HeldLaunch) -> Any:
    return triton_compat.compile_kernel(launch.kernel, launch.grid, launch.args, launch.options)
