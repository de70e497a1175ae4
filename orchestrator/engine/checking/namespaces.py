"""Snapshots of everything that can be patched from some roots: modules, classes, functions, objects and containers.

Libraries keep state in their namespaces, so there only code and constants are put back. In a problem, everything is.
"""

import builtins
import contextlib
import re
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cached_property, partial
from gc import get_referents
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import cuda, nn

from orchestrator.engine.checking.verdict import ProcessDamaged
from orchestrator.operators.problems import modules
from orchestrator.platform import torch_compat
from orchestrator.platform.write_stamps import WriteStamps

globals()["__builtins__"] = _BUILTINS = dict(
    vars(builtins)
)  # The functions below run while the real ones may be patched.

_STANDARD = {"torch", "numpy", "orchestrator", *sys.stdlib_module_names}
# Compilers and builders patch themselves as they work, and the backends' state is the candidate's own.
_UNWATCHED = re.compile(rf"(triton|orchestrator.backends|distutils|linecache|__main__|{torch_compat.SELF_PATCHING})\b")
_WITH_CONSTANTS = {"math", "cmath", "numpy", "torch", torch_compat.FORWARDING_MODULE}
_WRAPPERS = (tuple, partial, MethodType, property, staticmethod, classmethod)
_OPS = (torch_compat.OpOverload, torch_compat.OpOverloadPacket)
_CLOCKS = (time, cuda.Event)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_ABSENT: Any = object()
_snapshots: weakref.WeakSet["Snapshot"] = weakref.WeakSet()


Patch = tuple[Any, str, Any]  # The owner, the name, and the value that it was given.


class Scope(Enum):
    STANDARD = auto()  # The code of PyTorch, NumPy, the standard library and this package.
    LIBRARIES = auto()  # The code of any library.
    OBJECT = auto()  # The roots alone.
    PROBLEM = auto()  # Code and data, up to where a library begins.


class Snapshot:
    def __init__(self, roots: Iterable[Any], scope: Scope, beside: Iterable["Snapshot"] = ()) -> None:
        """It leaves out what the snapshots in `beside` hold."""
        self.libraries: list[Any] = []  # The modules and classes at which the scope of a problem ended.
        self.in_use: list[Snapshot] = []  # Those whose modules must also stay in `sys.modules`.
        self.reached: dict[int, Any] = {}
        self.assigned: list[tuple[Any, str, Any]] = []  # Attributes that no dict holds, with their earlier values.
        self._scope, self._deep = scope, scope is Scope.PROBLEM
        self._beside = [other.reached for other in beside]
        self._spaces: list[tuple[Any, Any, dict[Any, Any]]] = []  # The owner, its dict or cell, and a copy.
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._add(roots)
        _snapshots.add(self)

    def _add(self, roots: Iterable[Any]) -> None:
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if (key := id(value)) not in self.reached and not any(key in other for other in self._beside):
                self.reached[key] = value
                waiting += self._record(value)
        self._spaces.sort(key=lambda space: id(space[1]))  # Memory is read faster in order.
        namespaces = [space for space in self._spaces if _is(space[0], (ModuleType, type))]
        others = [space for space in self._spaces if not _is(space[0], (ModuleType, type))]
        self._parts = [(part, WriteStamps([live for _, live, _ in part])) for part in (namespaces, others) if part]

    def restore(self, code_only: bool = False, trusting: bool = False, quick: bool = False) -> list[Patch]:
        """Puts patches back, and lists them. Other changes, or with `trusting` all, become part of the snapshot.

        `quick` looks only at modules and classes.
        """
        patches: list[Patch] = []
        for owner, name, old in [] if trusting else self.assigned[::-1]:
            (type if _is(owner, type) else object).__setattr__(owner, name, old)
            patches.append((owner, name, None))
        self.assigned.clear()
        for items, copy in self._lists:
            if code_only:
                copy[:] = items
            else:
                items[:] = copy
        found: list[Any] = []
        for spaces, stamps in self._parts:
            if written := stamps.written():
                for at in written:
                    patches += self._restore_one(*spaces[at], found, code_only, trusting)
                stamps.written()
            if quick and not found:  # Adding to the snapshot would forget the writes to the rest.
                break
        if found := [value for value in found if id(value) not in self.reached and self._follows(value)]:
            self._add(found)
        return patches

    def _restore_one(
        self, owner: Any, live: Any, saved: dict[Any, Any], found: list[Any], code_only: bool, trusting: bool
    ) -> Iterator[Patch]:
        now = _contents(live)
        if len(now) == len(saved) and all(map(is_, now.values(), saved.values())) and list(now) == list(saved):
            if not trusting and any(owner is clock for clock in _CLOCKS):
                yield owner, "*", None  # A patch that removed itself once it had served.
            return
        for name in [name for name in saved | now if saved.get(name, _ABSENT) is not now.get(name, _ABSENT)]:
            old, new = saved.get(name, _ABSENT), now.get(name, _ABSENT)
            is_cached_op = old is _ABSENT and torch_compat.renew_cached_op(owner, name, new)
            if is_cached_op or trusting or not self._is_patch(owner, name, old, new, code_only):
                found += [new] if _is_code(new) else []
                continue
            _put(owner, live, name, old)
            if _contents(live).get(name, _ABSENT) is not old:
                raise ProcessDamaged(f"changed {name_of(owner, name)}, which cannot be put back")
            if not self._is_state(owner) and (_is_code(old) or _is_code(new) or not self._deep):
                yield owner, name, new
        saved.clear()
        saved.update(_contents(live))

    def _is_state(self, owner: Any) -> bool:
        """A reference may change its own objects, also when it runs as the candidate, so nobody is blamed for that."""
        is_globals = _is(owner, dict) and "__builtins__" in owner
        return self._deep and not (is_globals or _is(owner, (ModuleType, type)))

    def _is_patch(self, owner: Any, name: Any, old: Any, new: Any, code_only: bool) -> bool:
        if owner is sys.modules:
            return _is(old, ModuleType) and any(id(old) in one.reached for one in (self, *self.in_use))
        if code_only and (self._is_state(owner) or old is None or not (_is_code(old) or _is_code(new))):
            return False
        if code_only and self._scope is not Scope.STANDARD and _package(_home(new)) == _package(_home(owner)):
            return (
                False  # The reference has replaced a function with another of its own, as one that loads lazily does.
            )
        if _is(owner, CellType):
            return self._deep or _is_code(old)
        if _is(owner, dict):  # Dynamo adds globals of its own to the functions that it compiles.
            return old is not _ABSENT or not str(name).startswith("__")
        if old is _ABSENT:
            return _shadows(owner, name, new)
        if self._deep or _is_code(old) or (_is(owner, type) and _is_code(new)):
            return True
        if (home := _home(owner)).startswith("orchestrator."):
            return name.isupper()
        return old is not None and name[0] != "_" and (home in _WITH_CONSTANTS or _package(home) not in _STANDARD)

    def _record(self, value: Any) -> Iterable[Any]:
        """Takes a copy of what `value` holds, and gives what to follow from there."""
        if _is(value, FunctionType):
            module = sys.modules.get(value.__globals__.get("__name__"), value.__globals__)
            if not (self._deep or self._follows(module)):
                return ()
            more = (vars(value), value.__defaults__, module)
            cells = [cell for cell in value.__closure__ or () if self._deep or _holds_function(cell)]
            return [*cells, *filter(self._follows, more), *filter(None, [value.__kwdefaults__])]
        if _is(value, list):
            self._lists.append((value, list(value)))
        if _is(value, (list, *_WRAPPERS)):
            return filter(self._follows, get_referents(value))
        live = value if _is(value, (dict, CellType)) else vars(value)
        if _is(value, type):
            live = get_referents(live)[0]
        self._spaces.append((value, live, saved := _contents(live)))
        kinds = (type(value), *(value.__bases__ if _is(value, type) else ()))
        return filter(self._follows, [*saved.values(), *kinds])

    def _follows(self, value: Any) -> bool:
        if self._scope is Scope.OBJECT:
            return False
        kind = type(value)
        if kind is FunctionType or issubclass(kind, (property, staticmethod, classmethod, *_OPS)):
            return True
        if issubclass(kind, (ModuleType, type)):
            home = _home(value)
            if (issubclass(kind, type) and value.__flags__ & _IMMUTABLE_TYPE) or _UNWATCHED.match(home):
                return False
            if self._deep and home in sys.modules and not home.startswith(modules.PREFIX):
                self.libraries += [sys.modules.get(_package(home), sys), value]
                return False
            return self._scope is not Scope.STANDARD or _package(home) in _STANDARD
        if not self._deep or value is sys.modules or value is vars(builtins):
            return False
        if issubclass(kind, (dict, list, SimpleNamespace, *_WRAPPERS)):
            return True
        is_plumbing = _package(_home(kind)) in sys.stdlib_module_names and not callable(value)  # A logger, a lock.
        return bool(kind.__dictoffset__) and not is_plumbing and not _UNWATCHED.match(_home(kind))


def name_of(owner: Any, name: Any) -> str:
    if _is(owner, (dict, CellType)):
        return f"sys.modules[{name!r}]" if owner is sys.modules else "a table of hooks, a default or a closure"
    return f"{owner.__name__ if _is(owner, (ModuleType, type, FunctionType)) else owner}.{name}"


def is_the_judges(owner: Any) -> bool:
    """Whether the engine uses it inside a candidate's block, where putting it back afterwards is too late."""
    return f"{_home(owner)}.".startswith(("orchestrator.", "time.", "torch.cuda."))


def _shadows(owner: Any, name: str, new: Any) -> bool:
    """Whether a new attribute could be found in place of something else. A library may add others of its own."""
    if _is(owner, ModuleType):
        is_lazy = hasattr(type(owner), "__getattr__") or name == "__getattr__"
        return _is_code(new) and (name in _BUILTINS or is_lazy) and _home(new) != f"{_home(owner)}.{name}"
    if not _is(owner, type):
        hidden = getattr(type(owner), name, _ABSENT)
        return name[0] != "_" if hidden is _ABSENT else _is_code(new) or not _is(hidden, cached_property)
    if name.startswith("__"):
        return _is_code(new)
    hides_a_weight = issubclass(owner, nn.Module) and name[0] != "_" and not _is(new, FunctionType)
    return hides_a_weight or any(name in vars(base) for base in owner.__mro__[1:])


def _put(owner: Any, live: Any, name: Any, old: Any) -> None:
    with contextlib.suppress(Exception):
        if _is(owner, (type, CellType)):
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)
        elif old is _ABSENT:
            del live[name]
        else:
            live[name] = old


def _contents(live: Any) -> dict[Any, Any]:
    return dict(zip(["cell_contents"], get_referents(live), strict=False)) if type(live) is CellType else dict(live)


def _holds_function(cell: CellType) -> bool:
    return any(_is(value, (FunctionType, BuiltinFunctionType)) for value in get_referents(cell))


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` would run the code of proxies and lazy modules."""
    return issubclass(type(value), kinds)


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__") or _is(value, ModuleType)


def _home(value: Any) -> str:
    return str(vars(value).get("__name__") if _is(value, ModuleType) else getattr(value, "__module__", ""))


def _package(module: str) -> str:
    return module.partition(".")[0]


def note_assignment(owner: Any, name: str) -> None:
    """An audit hook calls this before an attribute is set. Python keeps these ones in no dict."""
    if name in ("__code__", "__defaults__", "__kwdefaults__", "__class__", "__bases__"):
        for snapshot in _snapshots:
            if id(owner) in snapshot.reached:
                snapshot.assigned.append((owner, name, getattr(owner, name)))
