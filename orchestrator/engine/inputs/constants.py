"""The integers in a kernel's Python code, where its tile sizes and thresholds are. They are a fuzzer's dictionary."""

import gc
import inspect
import sys
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

_MAX_OBJECTS = 4096
_SIZES = range(5, 2**16 + 1)  # Smaller ones are mostly dimensions and ranks.
_LIBRARIES = {"torch", "triton", "numpy", *sys.stdlib_module_names}
_WRAPPED = ("fn", "configs", "kwargs", "value")  # Triton's kernels, configs and constexprs have these.


def constants_of(kernel: Any) -> set[int]:
    """Those of the functions that it names too. None of its code is run."""
    found, seen = [kernel], {id(kernel)}
    for one in found:
        for part in _parts(one):
            if id(part) not in seen and len(found) < _MAX_OBJECTS:
                seen.add(id(part))
                found.append(part)
    return {one for one in found if type(one) is int and one in _SIZES}


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (tuple, list, frozenset, dict):
        return list(value.values() if kind is dict else value)[:64]
    if kind is CodeType:
        return list(value.co_consts)
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind is FunctionType and (value.__module__ or "").partition(".")[0] not in _LIBRARIES:
        named, cells = map(value.__globals__.get, value.__code__.co_names), gc.get_referents(*value.__closure__ or ())
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *named, *cells]
    if kind is staticmethod:
        return [value.__func__]
    if kind is MethodType:  # Such as the `apply` of an autograd function.
        return [value.__func__, value.__self__]
    if issubclass(kind, type):
        return [one for one in vars(value).values() if type(one) in (FunctionType, staticmethod)]
    return [kind, *(inspect.getattr_static(value, name, None) for name in _WRAPPED)]
