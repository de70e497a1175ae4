"""Puts a router in the place of an operator's kernel and takes it out again, while other threads call the operator.

PyTorch's dispatcher reads its table without a lock, and frees a kernel as it is deregistered, even with a thread
inside it. So whatever a call can reach outlives the block: a call that comes late finds no router, and goes to eager.
"""

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from orchestrator.dispatch.eager import EagerKernel
from orchestrator.dispatch.fast_path import FastPath
from orchestrator.operators.aten import AtenOperator
from orchestrator.operators.operator import Kernel
from orchestrator.platform import torch_compat

_COMPOSITE = "CompositeImplicitAutograd"
# Deregistered Python kernels. A thread may have entered one, and still be waiting for the interpreter's lock.
_retired: deque[Any] = deque(maxlen=2**16)


class _Thread(threading.local):
    paused = False


_thread = _Thread()


@contextlib.contextmanager
def paused(fast_path: FastPath | None) -> Iterator[None]:
    """This thread's calls all go to eager. A kernel's calls of its own operator would otherwise come back to it."""
    before, _thread.paused = _thread.paused, True
    if fast_path:
        fast_path.pause(True)
    try:
        yield
    finally:
        _thread.paused = before
        if fast_path:
            fast_path.pause(before)


class Interceptor:
    """For one operator on one type of device. It lasts as long as the process."""

    eager: EagerKernel

    def __init__(self, operator: AtenOperator, device_type: str) -> None:
        self._operator, self._device_key = operator, device_type.upper()
        self._router: Kernel | None = None

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            router = self._router
            return (self.eager if router is None or _thread.paused else router)(*args, **kwargs)

        torch_compat.hide_from_dynamo(dispatch)
        self._dispatch = dispatch
        self._python_entry: str | None = None

    def is_possible(self, fast_path: FastPath | None) -> bool:
        """PyTorch keeps one Python function for each operator and key, so ours would displace another's for good."""
        name = self._operator.name.removesuffix(".default").replace(".", "/", 1)
        return bool(fast_path) or f"{name}/{self._registration_key()}" not in torch_compat.python_kernels()

    @contextlib.contextmanager
    def routing_to(self, router: Kernel, fast_path: FastPath | None) -> Iterator[None]:
        self.eager = EagerKernel(self._operator.overload, self._device_key)
        key = self._registration_key()
        with fast_path.attached(self._device_key, key, self._entry_for_cpp()) if fast_path else self._in_python(key):
            self._router = router
            try:
                yield
            finally:
                self._router = None

    def _registration_key(self) -> str:
        """A kernel for a device would take a composite's place above autograd too, and leave it without gradients."""
        return _COMPOSITE if torch_compat.is_composite(self._operator.overload, self._device_key) else self._device_key

    @contextlib.contextmanager
    def _in_python(self, key: str) -> Iterator[None]:
        op = self._operator.overload
        library = torch.library.Library(op.namespace, "IMPL")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(op, self._dispatch, key, allow_override=True)
            _retired.append(torch.library.get_kernel(op, self._device_key))
            yield
        finally:
            torch_compat.remove_kernels(library)

    def _entry_for_cpp(self) -> str:
        """The name of a private operator with the same schema, through which the fast path calls the router."""
        if self._python_entry is None:
            name = f"{self._operator.name}.{self._device_key}".replace(".", "_")
            _, bracket, signature = str(torch_compat.schema_of(self._operator.overload)).partition("(")
            _private_library().define(f"{name}{bracket}{signature}")
            _private_library().impl(name, self._dispatch, "CPU")
            self._python_entry = f"{_private_library().ns}::{name}"
        return self._python_entry


@cache
def interceptor_of(operator: AtenOperator, device_type: str) -> Interceptor:
    return Interceptor(operator, device_type)


@cache
def _private_library() -> torch.library.Library:
    return torch.library.Library("_orchestrator_apply", "FRAGMENT")
