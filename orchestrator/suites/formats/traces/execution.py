"""The graph that `ExecutionTraceObserver` saves. Its nodes name their parents, and are written as they end."""

import re
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from orchestrator.suites.formats.columns import FormatError
from orchestrator.suites.formats.traces.events import MALFORMED, CallTree, Event, GpuWork, MissingArgument, tensor

_PLAIN = {"Int": int, "Double": float, "Bool": bool, "String": str, "Device": str}
_ITEM_TYPE = re.compile(r"GenericList\[[^\]]*\]|[^,]+")


def call_tree(items: Iterable[Any]) -> CallTree:
    tree = CallTree(rounds_floats=True)
    nodes = array("q")  # of each: its id, its parent's id, its index in `tree.events` and its work
    for at, item in enumerate(items, 1):
        try:
            if "ctrl_deps" not in item and "parent" in item:
                raise FormatError("it is an execution trace of PyTorch 2.2 or earlier; record it with a later one")
            event = _event(item)
            number = tree.number_of(repr(event), partial(_event, item))
            nodes.extend((item["id"], item["ctrl_deps"], number, _work(item) if event.schema else 0))
        except MALFORMED as error:
            raise FormatError(f"it is not a node of an execution trace: {error!r}", f"node {at}") from None
        tree.require_room(at)
    table = np.frombuffer(nodes, np.int64).reshape(-1, 4)
    ids, parent_ids, event_of, work_of = table[np.argsort(table[:, 0])].T.copy()  # Ids are given out as nodes start.
    has_parent = np.isin(parent_ids, ids) & (parent_ids < ids)
    tree.parent_of = np.where(has_parent, np.searchsorted(ids, parent_ids), -1).data
    tree.event_of, tree.work_of = event_of.data, work_of.data
    return tree


def _event(node: dict[str, Any]) -> Event:
    schema = next((attribute["value"] for attribute in node["attrs"] if attribute["name"] == "op_schema"), "")
    name, given = node["name"].strip(), node["inputs"]
    if not schema.strip():
        return Event(name)
    inputs = _inputs(given["types"], given["values"], given["shapes"], given.get("strides"))
    return Event(name, inputs, schema, has_strides="strides" in given)


def _inputs(kinds: list[str], values: list[Any], shapes: list[Any], strides: list[Any] | None) -> tuple[Any, ...]:
    return tuple(_input(*one) for one in zip(kinds, values, shapes, strides or [None] * len(kinds), strict=True))


def _input(kind: str, value: Any, shape: list[Any], strides: list[Any] | None) -> Any:
    if kind in _PLAIN:
        return _PLAIN[kind](value)
    if kind.startswith("Tensor(nullptr"):
        return MissingArgument.UNDEFINED_TENSOR
    if kind.startswith("Tensor("):
        _, _, offset, _, itemsize, _ = value
        return tensor(shape, kind[len("Tensor(") : -1], strides, offset % max(16 // (itemsize or 16), 1))
    if kind.startswith("GenericList["):
        kinds = _ITEM_TYPE.findall(kind[len("GenericList[") : -1])
        is_whole = len(kinds) == len(value) == len(shape)
        return _inputs(kinds, value, shape, strides) if is_whole else MissingArgument.LONG_LIST
    return None if kind in ("None", "Generator") else MissingArgument.UNREADABLE


def _work(node: dict[str, Any]) -> int:
    """The trace has no kernels, but it has each tensor's device."""
    inputs, outputs = (list(_devices(node[side]["values"])) for side in ("inputs", "outputs"))
    if "meta" in (*inputs, *outputs):
        return GpuWork.NO_DATA
    if all(device == "cpu" for device in inputs or outputs):
        return 0
    if "cpu" not in inputs:
        return GpuWork.KERNEL | GpuWork.ALL_INPUTS_ON_GPU
    return GpuWork.UPLOAD if node["name"] == "aten::copy_" else GpuWork.KERNEL


def _devices(values: list[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, list) and len(value) == 6 and type(value[0]) is int and isinstance(value[5], str):
            yield from filter(None, value[5:])
        elif isinstance(value, list):
            yield from _devices(value)
