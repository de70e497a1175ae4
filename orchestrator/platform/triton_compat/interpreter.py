"""Patches Triton's interpreter, to watch what it runs and to speed it up.

Each context manager does nothing unless the interpreter has been imported.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

INTERPRETER = "triton.runtime.interpreter"
_ARITHMETIC = "unary_op create_clampf create_fma create_dot create_erf create_rsqrt create_atomic_rmw"


def import_interpreter() -> None:
    """Imports it, if Triton is installed."""
    if INTERPRETER not in sys.modules and find_spec("triton"):
        import triton.runtime.interpreter  # noqa: F401


@contextlib.contextmanager
def watching_interpreter(
    on_launch: Callable[[], None],
    on_bf16_arithmetic: Callable[[], None],
    from_bf16: Callable[[Any], Any],
    to_bf16: Callable[[Any], Any],
) -> Iterator[None]:
    """Reports launches, converts bf16 and computes its binary operators, and reports any other arithmetic in it."""

    def launching(set_grid: Callable[..., None]) -> Callable[..., None]:
        def launch(*args: Any) -> None:
            on_launch()
            set_grid(*args)

        return launch

    def converting(cast: Callable[..., Any]) -> Callable[..., Any]:
        def convert(builder: Any, source: Any, target: Any) -> Any:
            before, after = source.dtype.scalar, target.scalar
            if before.is_bf16() == after.is_bf16():
                return cast(builder, source, target)
            if before.is_bf16():
                return cast(builder, interpreter.TensorHandle(from_bf16(source.data), interpreter.tl.float32), target)
            return interpreter.TensorHandle(to_bf16(source.data), after)

        return convert

    def widening(binary_op: Callable[..., Any]) -> Callable[..., Any]:
        def compute(builder: Any, left: Any, right: Any, operation: Callable[..., Any]) -> Any:
            if not left.dtype.scalar.is_bf16():
                return binary_op(builder, left, right, operation)
            result = operation(from_bf16(left.data), from_bf16(right.data))
            return interpreter.TensorHandle(result if result.dtype == bool else to_bf16(result), left.dtype.scalar)

        return compute

    def computing(operation: Callable[..., Any]) -> Callable[..., Any]:
        def compute(*args: Any, **kwargs: Any) -> Any:
            for value in args[1] if type(args[1]) is tuple else args:
                if getattr(getattr(getattr(value, "dtype", None), "scalar", None), "name", None) == "bf16":
                    on_bf16_arithmetic()
            return operation(*args, **kwargs)

        return compute

    interpreter: Any = sys.modules.get(INTERPRETER)
    with contextlib.ExitStack() as stack:
        if interpreter:
            _wrap(stack, interpreter.InterpreterBuilder, ["set_grid_dim"], launching)
            _wrap(stack, interpreter.InterpreterBuilder, ["cast_impl"], converting)
            _wrap(stack, interpreter.InterpreterBuilder, ["binary_op"], widening)
            _wrap(stack, interpreter.InterpreterBuilder, _ARITHMETIC.split(), computing)
            _wrap(stack, interpreter.ReduceScanOpInterface, ["apply"], computing)
        yield


@contextlib.contextmanager
def launching_as_on_a_gpu(on_launch: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> Iterator[None]:
    """Reports each launch's kernel, arguments and options, and gives float arguments the type that a GPU would.

    The interpreter leaves them as Python's own, which have no `to`, and do not widen what they multiply.
    """

    def running(run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
            if warmup:
                return run(kernel, *args, grid=grid, warmup=True, **options)
            on_launch(kernel, args, options)
            names = kernel.arg_names
            defaults = dict(zip(reversed(names[len(args) :]), reversed(kernel.fn.__defaults__ or ()), strict=False))
            positional = [*map(functools.partial(_typed_floats, kernel), names, args), *args[len(names) :]]
            named = {name: _typed_floats(kernel, name, value) for name, value in (defaults | options).items()}
            return run(kernel, *positional, grid=grid, warmup=False, **named)

        return launch

    with contextlib.ExitStack() as stack:
        if interpreter := sys.modules.get(INTERPRETER):
            _wrap(stack, interpreter.InterpretedFunction, ["run"], running)
        yield


def is_constant(kernel: Any, parameter: str) -> bool:
    """Whether a parameter of an interpreted kernel is a `tl.constexpr`."""
    return "constexpr" in str(kernel.fn.__annotations__.get(parameter))


def _typed_floats(kernel: Any, parameter: str, value: Any) -> Any:
    if not isinstance(value, float | tuple) or is_constant(kernel, parameter):
        return value
    if isinstance(value, tuple):
        items = [_typed_floats(kernel, parameter, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    interpreter: Any = sys.modules[INTERPRETER]
    is_double = str(kernel.fn.__annotations__.get(parameter)).endswith(("fp64", "float64"))
    dtype = interpreter.tl.float64 if is_double else interpreter.tl.float32
    return _interpreted_tensor([value], dtype)


def _interpreted_tensor(values: Any, kind: Any) -> Any:
    interpreter: Any = sys.modules[INTERPRETER]
    with interpreter.np.errstate(over="ignore"):
        data = interpreter.np.asarray(values, interpreter._get_np_dtype(kind.scalar))
    return interpreter.tl.tensor(interpreter.TensorHandle(data, kind.scalar), kind)


@contextlib.contextmanager
def interpreting_libdevice(formulas: Mapping[str, Callable[[Any], Any]]) -> Iterator[None]:
    """Gives these functions of libdevice a body. They are stubs that return None, which the compiler replaces.

    Kernels import them by name, so each keeps its identity and has its code swapped.
    """

    def body(operand: Any, formula: Any = None) -> Any:
        return formula(operand)

    def evaluate(formula: Callable[[Any], Any], operand: Any) -> Any:
        if str(getattr(operand, "dtype", None)) not in ("fp32", "fp64"):  # libdevice has no others.
            return None
        return _interpreted_tensor(formula(operand.handle.data.astype("float64")), operand.type)

    with contextlib.ExitStack() as stack:
        if INTERPRETER in sys.modules:
            from triton.language.extra import libdevice

            for name, formula in formulas.items():
                stub = getattr(libdevice, name)
                stack.callback(setattr, stub, "__code__", stub.__code__)
                stack.callback(setattr, stub, "__defaults__", stub.__defaults__)
                stub.__code__, stub.__defaults__ = body.__code__, (functools.partial(evaluate, formula),)
        yield


@contextlib.contextmanager
def watching_accesses(on_access: Callable[[Any, Any], None]) -> Iterator[None]:
    """Reports each interpreted load and store, as an array of addresses and an array of those not masked off."""

    def accessing(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def watched(builder: Any, pointers: Any, *args: Any, **kwargs: Any) -> Any:
            on_access(pointers.data, args[mask_at].data != 0)
            return access(builder, pointers, *args, **kwargs)

        return watched

    with contextlib.ExitStack() as stack:
        if interpreter := sys.modules.get(INTERPRETER):
            _wrap(stack, interpreter.InterpreterBuilder, ["create_masked_load"], lambda load: accessing(load, 0))
            _wrap(stack, interpreter.InterpreterBuilder, ["create_masked_store"], lambda store: accessing(store, 1))
        yield


def _wrap(stack: contextlib.ExitStack, owner: type, names: Iterable[str], wrapper: Callable[[Any], Any]) -> None:
    """Replaces each method with its wrapped form, until the stack closes."""
    for name in names:
        original = getattr(owner, name)
        stack.callback(setattr, owner, name, original)
        setattr(owner, name, wrapper(original))


# Speeding up the interpreter.


def remove_interpreter_overhead(interpreter: Any) -> None:
    """Patches the interpreter's module, so that it skips work which changes no result."""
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
    constructors = _quick_constructors(language.core)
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


def _quick_constructors(language: Any) -> dict[type, Callable[..., None]]:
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
