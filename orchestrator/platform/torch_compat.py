"""Every private name of PyTorch that the package uses. After an upgrade, its test says which one moved.

Private operators of aten, such as `_softmax`, are not here: suites name them, so they are data.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orchestrator.platform.gpu_lease import LEASE

__all__ = ["OpOverload", "OpOverloadPacket", "tree_leaves"]

DYNAMO = "torch._dynamo"
COMPILERS = (("torch._dynamo.convert_frame", "_compile"),)  # All of `torch.compile`'s work is inside this function.
RUN_NINJA = "_run_ninja_build"  # Of `torch.utils.cpp_extension`. It takes a build's folder, and `verbose`.


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def base_name(op: OpOverload) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return op._opname


def overload_for(qualified_name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    """The overload of `aten::add` that these arguments fit. Raises RuntimeError if none does."""
    return torch._C._jit_resolve_packet(qualified_name, *args, **kwargs)


def version_of(tensor: Tensor) -> int:
    """Goes up each time PyTorch writes to the tensor."""
    return tensor._version


def add_to_each(tensors: list[Tensor], number: float) -> None:
    """In place, and on a GPU in one launch."""
    torch._foreach_add_(tensors, number)


def raw_indices_and_values(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return sparse._indices(), sparse._values()


class OperatorObserver(TorchDispatchMode):
    """While it is entered, every operator call goes through `handle`. Compiled code stays compiled."""

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile falls back to eager while it is observed.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # This is done below instead, without the two seconds that importing Dynamo costs.

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handle = _handle_hidden_from_dynamo if dynamo_is_loaded() else _handle
        return handle(self, op, args, kwargs or {})


def _handle(observer: OperatorObserver, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return observer.handle(op, args, kwargs)


_handle_hidden_from_dynamo = torch._disable_dynamo(_handle)


def call_device_kernel(op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """Calls a custom operator from an observer that is entered again, which then sees what the operator calls."""
    key = torch._C.DispatchKey.CUDA if any(one.is_cuda for one in tensors) else torch._C.DispatchKey.CPU
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def is_collective(op: OpOverload) -> bool:
    return "c10d" in op.namespace


def group_size(args: Any) -> int:
    """That of the process group among a collective's arguments, where a functional one has it last, by its name."""
    if isinstance(args[-1], str):
        return int(torch.distributed.distributed_c10d._resolve_process_group(args[-1]).size())  # type: ignore[arg-type]
    boxed = next((one for one in args if isinstance(one, torch.ScriptObject)), None)
    return torch.distributed.ProcessGroup.unbox(boxed).size() if boxed is not None else 1


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def active_modes() -> int:
    """How many dispatch modes and function modes are entered on this thread."""
    return torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()


def active_observers() -> int:
    """The same, with the profiler and the hooks on saved tensors, which also take part in every call."""
    saving = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return active_modes() + torch._C._autograd._profiler_enabled() + bool(saving)


def chosen_default_device() -> torch.device | None:
    """What `torch.set_default_device` was last given. The public getter cannot tell "cpu" from nothing."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def python_kernels() -> set[str]:
    """The live set of kernels registered through `torch.library`, with keys such as `aten/relu/CUDA`."""
    return torch.library._impls


# The functions behind `torch.backends`. Its attributes take ten times as long, refuse changes once PyTorch's test
# utilities have been imported, and in the case of `mkldnn.fp32_precision` write another level than they read.
get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter
get_cudnn_allow_tf32 = torch._C._get_cudnn_allow_tf32
set_cudnn_allow_tf32 = torch._C._set_cudnn_allow_tf32


def backend_switches() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any], Any]]:
    """The getter, the setter and the default of each switch that picks eager's algorithm or precision, but TF32's."""

    def switch(name: str, default: Any, setter: str | None = None) -> tuple[Any, Any, Any]:
        return getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{setter or name}"), default

    def reduction(half: str) -> tuple[Any, Any, Any]:
        getter, setter, default = switch(f"cublas_allow_{half}_reduced_precision_reduction", (True, True))
        return getter, lambda reduced_and_split_k: setter(*reduced_and_split_k), default

    switches = {
        "matmul.allow_fp16_accumulation": switch("cublas_allow_fp16_accumulation", False),
        "matmul.allow_fp16_reduced_precision_reduction": reduction("fp16"),
        "matmul.allow_bf16_reduced_precision_reduction": reduction("bf16"),
        "cpu.allow_fp16_reduced_precision_reduction": switch("cpu_allow_fp16_reduced_precision_reduction", False),
        "preferred_blas_library": switch("blas_preferred_backend", torch._C._BlasBackend.Default),
        "preferred_linalg_library": switch("linalg_preferred_backend", torch._C._LinalgBackend.Default),
        "sm_carveout": switch("sm_carveout_experimental", None),
        **{
            f"{backend}_sdp": switch(f"{backend}_sdp_enabled", True, f"sdp_use_{backend}")
            for backend in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
        },
        "fa3_sdp": switch("fa3_sdp_enabled", False, "sdp_use_fa3"),
        "allow_fp16_bf16_reduction_math_sdp": switch("math_sdp_allow_fp16_bf16_reduction", False),
        "cudnn.enabled": switch("cudnn_enabled", True),
        "cudnn.benchmark": switch("cudnn_benchmark", False),
        "cudnn.deterministic": switch("cudnn_deterministic", False),
        "mkldnn.enabled": switch("mkldnn_enabled", True),
        "mkldnn.deterministic": switch("mkldnn_deterministic", False),
        "nnpack.enabled": switch("nnpack_enabled", True),
        "fill_uninitialized_memory": switch("deterministic_fill_uninitialized_memory", True),
    }
    # Only some versions and builds have the rest.
    if hasattr(torch._C, "_get_cudnn_depthwise_kernel"):
        switches["cudnn.depthwise_kernel"] = switch("cudnn_depthwise_kernel", "auto")
    if hasattr(torch._C, "_get_cublaslt_prefer_grouped_gemm"):
        switches["matmul.prefer_cublaslt_grouped_gemm"] = switch("cublaslt_prefer_grouped_gemm", False)
    if limit := getattr(torch._C, "_cuda_get_cudnn_benchmark_limit", None):
        switches["cudnn.benchmark_limit"] = limit, torch._C._cuda_set_cudnn_benchmark_limit, 10
    return switches


@contextmanager
def cudnn_allow_tf32_follows_convolutions() -> Iterator[None]:
    """Inductor and `cudnn.flags` read `cudnn.allow_tf32`, which raises while it disagrees with `fp32_precision`."""
    attribute = vars(type(torch.backends.cudnn))["allow_tf32"]
    before = attribute.getter, torch._C._get_cudnn_allow_tf32
    attribute.getter = torch._C._get_cudnn_allow_tf32 = _convolutions_use_tf32
    try:
        yield
    finally:
        attribute.getter, torch._C._get_cudnn_allow_tf32 = before


def _convolutions_use_tf32() -> bool:
    return get_fp32_precision("cuda", "conv") == "tf32"


# A pattern for the modules that change their own functions as they work, and the operators that users define.
SELF_PATCHING = (
    r"torch\.(_dynamo|_inductor|_functorch|_export|_subclasses|_higher_order_ops|_guards|_logging|compiler|export|fx"
    r"|testing|optim|(_C\._)?distributed\w*|onnx|ao|package|profiler|utils\.cpp_extension|ops\.(?!aten\b|prims\b)\w+)"
)
FORWARDING_MODULE = "torch._VF"  # `nn.functional` calls through it, and it finds every function through one attribute.
dict_version: Callable[[Any], int] = torch._C._dynamo.guards.dict_version


def is_patch_of_dynamo(name: str, new: Any) -> bool:
    """Whether it is one of the wrappers that Dynamo puts around PyTorch's functions as it starts."""
    names = "__init__", "__setstate__", "manual_seed", "trace", "trace_module", "_get_trace_graph"
    maker = new.__globals__.get("__name__", "") if type(new) is FunctionType else ""
    return name in names and maker.startswith(("torch._dynamo.", "torch._compile"))


def global_module_hooks() -> list[dict[int, Any]]:
    """The live tables behind `register_module_forward_hook` and its like."""
    found = vars(torch.nn.modules.module).items()
    return [table for name, table in found if name.startswith("_global_") and isinstance(table, dict)]


def renew_cached_op(owner: Any, name: str, op: Any) -> bool:
    """Whether `op` is what `torch.ops` caches as `owner.name` on first use. If so, it is rid of any patch."""
    if isinstance(owner, OpOverloadPacket) and issubclass(type(op), OpOverload):
        if (op._schema.name, op._overloadname) != (owner._qualified_op_name, name):
            return False
        if not _runs_its_schema(op):  # A sound one is left alone, since its `_op` gives it its hash.
            op._op = torch._C._get_operation_overload(op._schema.name, op._schema.overload_name)[0]
        return True
    if type(op) is not OpOverloadPacket or f"torch.ops.{op}" != f"{getattr(owner, '__name__', '')}.{name}":
        return False
    if type(op._op) is not BuiltinFunctionType or op._op.__name__ != name:
        torch._ops._refresh_packet(op)
    for key in op._overload_names:
        if (key := key or "default") in vars(op) and not renew_cached_op(op, key, vars(op)[key]):
            delattr(op, key)
    return True


def _runs_its_schema(op: OpOverload) -> bool:
    """The function in C++ tells which operator it is for only in an error."""
    try:
        if type(op._op) is BuiltinFunctionType:
            op._op(no_such_argument=None)
    except Exception as error:
        return str(op._schema) in str(error)
    return False


def wait_for_gpu() -> None:
    """Waits for every stream. `torch.cuda.synchronize` also switches devices, which takes longer than most kernels."""
    LEASE.run_deferred()
    torch._C._cuda_synchronize()


def spin(cycles: int) -> None:
    """Launches a kernel that keeps the current stream busy for this many clock cycles."""
    torch.cuda._sleep(cycles)


def current_stream_handle(device: torch.device) -> int:
    """`torch.cuda.current_stream` builds an object, which takes ten times as long."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def stop_allocating_from(device: torch.device, pool: Any) -> None:
    """After a capture that failed to end, the allocator still believes that it is under way."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


def demangle(name: str) -> str:
    """A C++ symbol as its source spells it. Any other name stays as it is."""
    return torch._C._demangle(name) if name.startswith("_Z") else name


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over memory that the caller owns, and has to keep."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


def opinfo_database() -> list[Any]:
    from torch.testing._internal import common_utils

    # For each batch of samples, this reads the source of every frame on the stack, in search of a running unittest.
    common_utils.extract_test_fn = lambda: None
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def dynamo_is_loaded() -> bool:
    return DYNAMO in sys.modules


def has_compiled() -> bool:
    """Whether `torch.compile` has compiled anything in this process."""
    return dynamo_is_loaded() and bool(dynamo().utils.counters["stats"]["unique_graphs"])


def dynamo() -> ModuleType:
    """It takes seconds to import, so it is loaded only by those who compile."""
    import torch._dynamo

    return torch._dynamo


def inductor_options(mode: str) -> dict[str, Any]:
    import torch._inductor.config

    return torch._inductor.list_mode_options(mode)


def count_inductor_kernels() -> Callable[[], int]:
    """Starts a count of the kernels that Inductor generates, and returns the function that reads it."""
    from torch._inductor import metrics

    metrics.reset()
    return lambda: metrics.generated_kernel_count


# These run on every launch of a planned kernel, so they are PyTorch's own functions with nothing around them.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
stream_handle_of_gpu: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
# It takes a shape, strides and a dtype, as Inductor's code calls it. No dispatch mode sees it.
empty_on_current_gpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def tensor_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells in one call whether as many tensors have the types, dtypes, devices, sizes, strides and flags of these."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then compiles neither the function nor what it calls. Unlike `disable`, this adds nothing to a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def remove_kernels(library: torch.library.Library) -> None:
    """At once, and not whenever the library is collected."""
    library._destroy()


def wrapped_number(number: complex) -> Tensor:
    """The tensor that PyTorch makes of a Python number. It promotes types as a number does, even once detached."""
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableTorchDispatch():
        product = torch.ones((), device="cpu", requires_grad=True) * number
        return product.grad_fn._saved_other  # type: ignore[union-attr]


def has_kernel(op: OpOverload, *keys: str) -> bool:
    """Whether a kernel is registered for any of these dispatch keys. A fallback does not count."""
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def is_composite(op: OpOverload, device_key: str) -> bool:
    """Whether eager has no kernel for it on `CPU` or `CUDA`, and calls other operators from above autograd instead."""
    explicit = device_key, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, *explicit)


def dispatch_keys(tensor: Tensor) -> int:
    """The tensor's dispatch key set, as bits."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def dispatch_keys_of_new_tensor(device_key: str, inference: bool) -> int:
    """What `dispatch_keys` gives for `torch.empty` on `CPU` or `CUDA`, in or out of inference mode."""
    autograd = [] if inference else [f"Autograd{device_key}", "ADInplaceOrView"]
    return _key_set(device_key, f"Autocast{device_key}", *autograd).raw_repr()


def _key_set(*names: str) -> torch.DispatchKeySet:
    return reduce(operator.or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names))


_ALWAYS_INCLUDED = _key_set("BackendSelect", "ADInplaceOrView").raw_repr()
_AUTOGRAD_AND_AUTOCAST = _key_set("AutogradFunctionality", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA")


def is_under_transform() -> bool:
    """Whether a dispatch mode, a tracer or a transform such as `vmap` would see this thread's next call."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return bool(included.raw_repr() & ~excluded.raw_repr() & ~_ALWAYS_INCLUDED)


def below_autograd_and_autocast() -> AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_AND_AUTOCAST)


def without_torch_function() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def without_modes_and_autocast() -> AbstractContextManager[None]:
    """Calls are dispatched as in a new thread."""
    autocast = _key_set("AutocastCPU", "AutocastCUDA")
    return torch._C._ForceDispatchKeyGuard(_key_set("BackendSelect", "ADInplaceOrView"), autocast)


def without_modes() -> AbstractContextManager[None]:
    """No dispatch mode, tracer or transform sees this thread's calls."""
    return torch._C._ForceDispatchKeyGuard(_key_set("BackendSelect"), _AUTOGRAD_AND_AUTOCAST)
