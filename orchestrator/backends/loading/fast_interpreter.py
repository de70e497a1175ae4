"""Spares Triton's interpreter work that changes no result, and that takes most of its time."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from orchestrator.backends.loading.after_import import after_import


def speed_up_interpreter() -> None:
    """Takes effect if and when the interpreter is imported."""
    after_import("triton.runtime.interpreter", _speed_up)


def _speed_up(interpreter: Any) -> None:
    # It works out whether each integer operation overflows, and looks at the answer only in debug mode.
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = replace(builder.options, sanitize_overflow=False)
    if hasattr(interpreter, "_LangPatchScope"):
        interpreter._patch_lang = _once_a_launch(interpreter)
        interpreter._patch_builtin = functools.partial(_patch_builtins, interpreter)
        interpreter._get_np_dtype = _once_a_type(interpreter._get_np_dtype)


def _once_a_type(numpy_type: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For most operations, Triton builds its whole table of NumPy's types to look one up."""
    known: dict[str, Any] = {}

    def look_up(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in known:
            known[name] = numpy_type(dtype)
        return known[name]

    return look_up


def _patch_builtins(interpreter: Any, owner: Any, _builder: Any, scope: Any) -> None:
    """As Triton's own does, but without listing and sorting all that a module or a class holds for each launch."""
    is_builtin, semantic = interpreter.tl.core.is_builtin, _semantic(interpreter)
    for name in _function_names(owner, len(vars(owner))):
        if is_builtin(member := getattr(owner, name)):
            scope.set_attr(owner, name, _interpreted(member, semantic))


@functools.cache
def _interpreted(builtin: Callable[..., Any], semantic: Any) -> Callable[..., Any]:
    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return builtin(*args, _semantic=semantic, **kwargs)

    return call


@functools.cache
def _semantic(interpreter: Any) -> Any:
    """Triton's rules of the language, which remember the pairs of types that need no conversion and no broadcast."""
    semantic = interpreter.TritonSemantic(interpreter.interpreter_builder)
    match_operands, tensor, matching = semantic.binary_op_type_checking_impl, semantic.tensor, set()

    def match_if_needed(left: Any, right: Any, *rules: Any, **named_rules: Any) -> Any:
        if type(left) is not tensor or type(right) is not tensor or named_rules:
            return match_operands(left, right, *rules, **named_rules)
        if (key := (left.type.name, right.type.name, rules)) in matching:
            return left, right
        matched = match_operands(left, right, *rules)
        if matched[0] is left and matched[1] is right:
            matching.add(key)
        return matched

    semantic.binary_op_type_checking_impl = match_if_needed
    return semantic


@functools.cache
def _function_names(owner: Any, _size: int) -> list[str]:
    """The size is part of the key, so that a function which a library adds later is found."""
    return [name for name, _ in inspect.getmembers(owner, callable)]


def _once_a_launch(interpreter: Any) -> Callable[..., Any]:
    """A launch swaps the language's functions for interpreted ones, and Triton does so anew for each call inside it."""
    patch_language, language = interpreter._patch_lang, interpreter.tl
    constructors = quick_constructors(language.core)
    seen: set[int] = set()  # The modules whose functions have been called since the last launch ended.
    patched: set[int] = set()  # Which of `tl` and `tl.core` those modules use.

    def patch(function: Any) -> Any:
        scope = None
        if id(function.__globals__) not in seen:
            used = {id(language), id(language.core)}.intersection(map(id, function.__globals__.values()))
            if not used or not used <= patched:  # If it uses neither, Triton has an error for that.
                scope = patch_language(function)
                for owner, constructor in constructors.items():
                    scope.set_attr(owner, "__init__", constructor)
            seen.add(id(function.__globals__))
            patched.update(used)

        def restore() -> None:
            seen.clear()
            patched.clear()
            if scope:
                scope.restore()

        return SimpleNamespace(restore=restore)

    return patch


def quick_constructors(language: Any) -> dict[type, Callable[..., None]]:
    """Each operation makes several tensors and types, and each of those works out and checks its shape anew."""
    make_tensor, make_type = language.tensor.__init__, language.block_type.__init__
    tensors: dict[str, dict[str, Any]] = {}
    types: dict[tuple[Any, ...], dict[str, Any]] = {}

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if known := tensors.get(type.name):
            self.__dict__.update(known)
            self.handle, self.type, self.dtype = handle, type, type.scalar
        else:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = shape.values if type(shape) is language.tuple else shape
        # A shape that is not a list of plain integers, such as [4.0], is left for Triton to unwrap or to refuse.
        if type(sizes) is not list or not {int}.issuperset(map(type, sizes)):
            make_type(self, element_ty, shape)
        elif known := types.get(key := (str(element_ty), *sizes)):
            self.__dict__.update(known)
            self.element_ty = element_ty
        else:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))

    return {language.tensor: tensor, language.block_type: block_type}
