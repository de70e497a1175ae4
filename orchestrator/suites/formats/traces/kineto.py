"""The Chrome trace that `torch.profiler` saves. Its events have times and no parents, and come in any order."""

import re
from array import array
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from orchestrator.suites.formats.columns import FormatError
from orchestrator.suites.formats.traces.events import MALFORMED, CallTree, Event, GpuWork, MissingArgument, tensor

_HOST_CATEGORIES = ("cpu_op", "user_annotation")
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_INPUT_FIELDS = ("Input type", "Input Dims", "Input Strides", "Concrete Inputs")
_IN_KERNEL_NAMES = {
    # Each of these functions has two branches, and the approximation's is the first.
    r"Gelu(Backward)?CUDAKernelImpl\([^)]*\)::\{lambda\(\)#1\}": GpuWork.GELU_TANH,
    r"Gelu(Backward)?CUDAKernelImpl\([^)]*\)::\{lambda\(\)#2\}": GpuWork.GELU_EXACT,
    r"::BinaryFunctor<|::CUDAFunctor_add<": GpuWork.ALL_INPUTS_ON_GPU,
    r"div_floor_kernel": GpuWork.DIV_FLOOR,
    r"div_trunc_kernel": GpuWork.DIV_TRUNC,
    r"CatArrayBatchedCopy.*OpaqueType<1u>": GpuWork.CAT_1_BYTE,
    r"CatArrayBatchedCopy.*OpaqueType<2u>": GpuWork.CAT_2_BYTES,
    r"CatArrayBatchedCopy.*OpaqueType<4u>": GpuWork.CAT_4_BYTES,
    r"CatArrayBatchedCopy.*OpaqueType<8u>": GpuWork.CAT_8_BYTES,
}


def call_tree(items: Iterable[Any]) -> CallTree:
    tree = CallTree()
    threads: dict[tuple[Any, Any], int] = {}
    spans = array("q")  # of each host event: its start, end, thread, external id and index in `tree.events`
    launches = array("q")  # of each GPU event: the external id of the host event that launched it, its work and time
    for at, item in enumerate(items, 1):
        try:
            category = item.get("cat")
            if category in _HOST_CATEGORIES and "dur" in item:
                args, start = item.get("args", {}), int(item["ts"] * 1000)
                thread = threads.setdefault((item["pid"], item["tid"]), len(threads))
                event = _event_number(tree, item["name"], args)
                spans.extend((start, start + int(item["dur"] * 1000), thread, args.get("External id", 0), event))
            elif category in _GPU_CATEGORIES:
                name, time_ns = item["name"], int(item["dur"] * 1000)
                launches.extend((item.get("args", {}).get("External id", 0), _work(name), time_ns))
                tree.gpu_ns_by_kernel[name[:60]] += time_ns
            else:
                continue
        except MALFORMED as error:
            why = f"it is not an event as PyTorch's profiler writes them: {error!r}"
            raise FormatError(why, f"event {at}") from None
        tree.require_room(len(spans) // 5 + len(launches) // 3)
    starts, ends, thread_of, external_id, event_of = np.frombuffer(spans, np.int64).reshape(-1, 5).T
    order = np.lexsort((-ends, starts))
    tree.event_of = event_of[order].data
    tree.parent_of = _parents(starts[order].data, ends[order].data, thread_of[order].data)
    _attach_launches(tree, external_id[order], np.frombuffer(launches, np.int64).reshape(-1, 3))
    return tree


def _parents(starts: Any, ends: Any, threads: Any) -> "array[int]":
    """Finds each event's parent: the innermost one of its thread that is still open as it starts."""
    parents = array("i")
    stacks: dict[int, list[int]] = {}
    for node, (start, thread) in enumerate(zip(starts, threads, strict=True)):
        stack = stacks.setdefault(thread, [])
        while stack and ends[stack[-1]] <= start:
            stack.pop()
        parents.append(stack[-1] if stack else -1)
        stack.append(node)
    return parents


def _attach_launches(tree: CallTree, external_ids: np.ndarray, launches: np.ndarray) -> None:
    work_of, time_of = np.zeros(len(external_ids), np.int32), np.zeros(len(external_ids), np.int64)
    linked = launches[np.isin(launches[:, 0], external_ids) & (launches[:, 0] != 0)]
    by_id = np.argsort(external_ids)
    nodes = by_id[np.searchsorted(external_ids, linked[:, 0], sorter=by_id)]
    np.bitwise_or.at(work_of, nodes, linked[:, 1])
    np.add.at(time_of, nodes, linked[:, 2])
    tree.work_of, tree.gpu_ns_of = work_of.data, time_of.data if len(launches) else None


@lru_cache(maxsize=4096)
def _work(kernel: str) -> int:
    if kernel.startswith(("Memcpy HtoD", "Memcpy DtoH")):
        return GpuWork.UPLOAD if "HtoD" in kernel else GpuWork.DOWNLOAD
    return GpuWork.KERNEL + sum(work for pattern, work in _IN_KERNEL_NAMES.items() if re.search(pattern, kernel))


def _event_number(tree: CallTree, name: str, args: dict[str, Any]) -> int:
    recorded = [args.get(field) for field in _INPUT_FIELDS] if name.count("::") == 1 else []
    return tree.number_of(name + repr(recorded), partial(_event, name, *recorded))


def _event(name: str, types: Any = None, dims: Any = None, strides: Any = None, values: Any = None) -> Event:
    if types is None or dims is None:
        return Event(name)
    absent = [None] * len(types)
    inputs = zip(types, dims, strides or absent, values or absent, strict=True)
    return Event(name, tuple(_input(*one) for one in inputs), has_strides=strides is not None)


def _input(kind: str, dims: list[Any], strides: list[Any] | None, text: str | None) -> Any:
    if kind == "TensorList":
        pairs = zip(dims, strides or [None] * len(dims), strict=True)
        return tuple(tensor(shape, "", steps) for shape, steps in pairs) or MissingArgument.LONG_LIST
    if kind == "Scalar":
        return _number(text or "")
    if kind == "ScalarList":
        if not text:
            return MissingArgument.UNREADABLE if text is None else MissingArgument.LONG_LIST
        return tuple(_number(item) for item in text.strip("[]").split(",") if item)
    return tensor(dims, kind, strides) if kind else MissingArgument.BLANK


def _number(text: str) -> Any:
    """C++ prints a double that is whole as `3.`, and a complex number as `1.+2.j`."""
    if text.strip() in ("True", "False"):
        return text.strip() == "True"
    for kind in (int, float, complex):
        try:
            return kind(text)
        except ValueError:
            continue
    return MissingArgument.UNREADABLE
