"""Counts the operator calls that do work on the device that a model runs on."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import DispatchKey, Tensor

from orchestrator import notation
from orchestrator.notation import TensorSpec
from orchestrator.operators.permitted import refusal
from orchestrator.operators.specs import described_call, spec_of
from orchestrator.platform import torch_compat
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, base_name, tree_leaves
from orchestrator.suites.foreign_kernels import TritonLaunches, UnexplainedWrites

_MAX_DATA_BYTES = 8192
_NO_WORK = {
    *("_local_scalar_dense", "record_stream", "is_pinned", "is_same_size", "set_", "resize_"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
}


class RecordedCall(NamedTuple):
    op: str
    args: str  # in the notation's canonical spelling


class CallRecorder(OperatorObserver):
    supports_higher_order_operators = True  # Otherwise a model that calls torch.cond or flex_attention would raise.

    def __init__(self, values: bool = False) -> None:
        super().__init__()
        self._describe_tensor = _with_values if values else spec_of
        self._on_accelerator: Counter[RecordedCall] = Counter()
        self._on_host: Counter[RecordedCall] = Counter()
        self.left_out: Counter[str] = Counter()
        self.without_data = 0  # calls on meta and fake tensors
        self.writes = UnexplainedWrites()
        self.triton = TritonLaunches(self.writes.explain)

    @property
    def calls(self) -> Counter[RecordedCall]:
        """The calls to write. A GPU model's calls on the host are left out, since a sweep has only one device."""
        return self._on_accelerator or self._on_host

    @property
    def on_host(self) -> int:
        """How many calls `calls` lacks for that reason."""
        return self._on_host.total() if self._on_accelerator else 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False  # A compiled model then runs eagerly, so that its operators are seen.

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        self.triton.watch_once_imported()
        if self.triton.is_inside_kernel:  # An autotuner's and the interpreter's own calls are not the model's.
            return op(*args, **kwargs)
        if not isinstance(op, OpOverload):
            self.left_out[f"{op}: a row cannot hold the functions that it takes"] += 1
            return self._run(op, args, kwargs)
        inputs = _tensors((args, kwargs))
        if any(map(_has_no_data, inputs)):
            self.without_data += 1
            return op(*args, **kwargs)
        if any(type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ for tensor in inputs):
            return NotImplemented  # The subclass then turns this into calls on plain tensors, which come back here.
        if is_composite(op):
            with self, torch.overrides.enable_reentrant_dispatch():  # `matmul` asks if a view requires grad.
                return _call_parts(op, args, kwargs)
        return op(*args, **kwargs) if does_no_work(op) else self._record(op, args, kwargs, inputs)

    def _record(self, op: OpOverload, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        try:  # before the call, which may change its arguments
            if why := refusal(str(op)):
                raise ValueError(why)
            arguments = described_call(args, kwargs, self._describe_tensor)
            call, why_not = RecordedCall(str(op), notation.spell(arguments)), ""
        except ValueError as error:
            call, why_not = None, str(error)
        result = self._run(op, args, kwargs)
        outputs = _tensors(result)
        if any(map(_has_no_data, outputs)):
            self.without_data += 1
            return result
        self.writes.see(op, args, kwargs, result)
        if call:
            (self._on_accelerator if runs_on_accelerator(op, inputs, outputs) else self._on_host)[call] += 1
        else:
            self.left_out[f"{op}: {why_not}"] += 1
        return result

    def _run(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The Triton kernels that an operator launches are part of its row."""
        with self.triton.uncounted():
            return op(*args, **kwargs)


def runs_on_accelerator(op: OpOverload, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """Whether a call works on a GPU. An upload does not count: its row would copy within the device."""
    if base_name(op) == "copy_":
        return not any(tensor.is_cpu for tensor in inputs)
    return not all(tensor.is_cpu for tensor in inputs or outputs)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or hasattr(tensor, "fake_mode")


def does_no_work(op: OpOverload) -> bool:
    """Whether it is a view, or only reads or changes a tensor's description."""
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or base_name(op) in _NO_WORK or op.namespace in ("profiler", "prim")


def is_composite(op: OpOverload) -> bool:
    """Such as `linear` and `reshape`. Autograd replaces them with their parts, except under `inference_mode`."""
    return all(torch_compat.is_composite(op, device_key) for device_key in ("CPU", "CUDA"))


def _call_parts(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if DispatchKey.CompositeImplicitAutograd not in op.py_kernels:
        return op.decompose(*args, **kwargs)
    # Here `decompose` would take the compiler's decomposition, which makes other calls than eager does.
    return torch.library.get_kernel(op, "CPU").call_boxed(torch.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _with_values(tensor: Tensor) -> TensorSpec:
    spec = spec_of(tensor)
    if spec.span * spec.itemsize > _MAX_DATA_BYTES or tensor.is_conj() or tensor.is_neg():
        raise ValueError("its values do not fit in a row")
    storage = tensor.new_zeros(spec.span)  # so that the gaps hold nothing that varies
    first = tuple(slice(None if step else 1) for step in spec.strides)
    storage.as_strided(spec.shape, spec.strides)[first].copy_(tensor.detach()[first])
    return replace(spec, data=storage.view(torch.uint8).numpy().tobytes() if spec.span else b"")
