"""Calls a kernel's Python code inside a program, under the conditions in which a sweep checked it."""

import threading
from typing import Any

import torch

from orchestrator.dispatch.fast_path import FastPath
from orchestrator.dispatch.interception import paused
from orchestrator.operators.operator import Kernel
from orchestrator.platform import torch_compat

# Kernels may share a workspace. No thread waits for this, since the kernel that holds it may be waiting for autograd's.
_running = threading.Lock()
_last_stream: dict[torch.device, torch.cuda.Stream] = {}


class Busy(Exception):
    """Another thread is inside a kernel, so this one was not called."""


def as_in_a_sweep(kernel: Kernel, device: torch.device, fast_path: FastPath | None) -> Kernel:
    """No other kernel runs beside it, and its operators are eager's, with no autograd, autocast or function mode."""
    on_gpu = device.type == "cuda"

    def call(*args: Any, **kwargs: Any) -> Any:
        if not _running.acquire(blocking=False):
            raise Busy
        try:
            if on_gpu:
                _wait_for_last_stream(device)
            with (
                paused(fast_path),
                torch_compat.below_autograd_and_autocast(),
                torch_compat.without_torch_function(),
                torch.no_grad(),
            ):
                return kernel(*args, **kwargs)
        finally:
            _running.release()

    return call


def _wait_for_last_stream(device: torch.device) -> None:
    """A capture cannot wait for work outside it."""
    last = _last_stream.get(device)
    is_same = last is not None and last.cuda_stream == torch_compat.current_stream_handle(device)
    if not (is_same or torch.cuda.is_current_stream_capturing()):
        current = _last_stream[device] = torch.cuda.current_stream(device)
        if last is not None:
            current.wait_stream(last)
