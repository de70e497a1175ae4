"""Notices the kernels of a model that are not PyTorch operators, and so cannot be rows of its capture."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from orchestrator.operators.families import ALLOCATORS
from orchestrator.platform import triton_compat
from orchestrator.platform.torch_compat import OpOverload, base_name, schema_of, tree_leaves


class TritonLaunches:
    """Counts `kernel[grid](...)`, by the kernel's name."""

    def __init__(self, on_launch: Callable[[Any], None]) -> None:
        self.counts: Counter[str] = Counter()
        self._this_thread = threading.local()
        self._on_launch = on_launch
        self._patched: tuple[Any, Any] | None = None

    @property
    def is_inside_kernel(self) -> bool:
        return getattr(self._this_thread, "is_inside_kernel", False)

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        before, self._this_thread.is_inside_kernel = self.is_inside_kernel, True
        try:
            yield
        finally:
            self._this_thread.is_inside_kernel = before

    def watch_once_imported(self) -> None:
        """Importing Triton here would settle TRITON_INTERPRET before the script has had the chance to set it."""
        interface = triton_compat.kernel_base_class()
        if interface and not self._patched:
            original = interface.__getitem__
            self._patched = interface, original
            interface.__getitem__ = lambda kernel, grid: self._counting(kernel, original(kernel, grid))

    def stop(self) -> None:
        if self._patched:
            interface, original = self._patched
            interface.__getitem__, self._patched = original, None

    def _counting(self, kernel: Any, launch: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            if not self.is_inside_kernel:
                self.counts[triton_compat.kernel_name(kernel)] += 1
                self._on_launch((args, kwargs))
            with self.uncounted():
                return launch(*args, **kwargs)

        return counted


class UnexplainedWrites:
    """An extension's kernel shows only by its effect: an operator reads a new tensor that no operator has filled."""

    def __init__(self) -> None:
        self.first_readers: Counter[str] = Counter()
        self._unfilled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def see(self, op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = base_name(op)
        if name in ALLOCATORS:
            self._unfilled.update(_storages(result))
        elif self._unfilled and not (name.endswith("_like") or name.startswith("new_")):
            # An operator that is not PyTorch's own, or a collective, may write without its schema saying so.
            only_reads = op.namespace == "aten" and not schema_of(op).is_mutable
            if only_reads and any(storage in self._unfilled for storage in _storages((args, kwargs))):
                self.first_readers[str(op)] += 1
            self.explain((args, kwargs))

    def explain(self, written: Any) -> None:
        for storage in _storages(written):
            self._unfilled.discard(storage)


def _storages(value: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in tree_leaves(value):
        if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout is torch.strided and leaf.numel():
            yield leaf.untyped_storage()
