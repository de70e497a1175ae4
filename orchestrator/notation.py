"""The argument notation of PyTorch's operator logs: `((T([2, 3], f16), 1), {'alpha': 2})`.

Text is parsed and never evaluated. `spell` is the frozen, canonical spelling that case ids are hashed from.
"""

import ast
import base64
import contextlib
import hashlib
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

# Real rows reach 5,240 characters, 4 levels, rank 6 and 2^29 elements.
MAX_CHARACTERS = 200_000
MAX_DEPTH = 16
MAX_RANK = 32
MAX_ELEMENTS = 2**40

DTYPES = {  # short name: torch's name, bytes an element
    "b8": ("bool", 1),
    "u8": ("uint8", 1),
    "i8": ("int8", 1),
    "i16": ("int16", 2),
    "i32": ("int32", 4),
    "i64": ("int64", 8),
    "u16": ("uint16", 2),
    "u32": ("uint32", 4),
    "u64": ("uint64", 8),
    "f16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "f32": ("float32", 4),
    "f64": ("float64", 8),
    "c32": ("complex32", 4),
    "c64": ("complex64", 8),
    "c128": ("complex128", 16),
    "f8e4m3fn": ("float8_e4m3fn", 1),
    "f8e4m3fnuz": ("float8_e4m3fnuz", 1),
    "f8e5m2": ("float8_e5m2", 1),
    "f8e5m2fnuz": ("float8_e5m2fnuz", 1),
    "f8e8m0fnu": ("float8_e8m0fnu", 1),
    "f4e2m1fnx2": ("float4_e2m1fn_x2", 1),  # two values to an element, as in PyTorch
}
# In quotes, these names are dtypes wherever they stand. One more would change the id of a case that has it as a string.
_DTYPES_IN_QUOTES = {short for short in DTYPES if not short.startswith(("f8", "f4"))}
_SHORT = {long: short for short, (long, _) in DTYPES.items()} | {
    "half": "f16",
    "float": "f32",
    "double": "f64",
    "short": "i16",
    "int": "i32",
    "long": "i64",
    "chalf": "c32",
    "cfloat": "c64",
    "cdouble": "c128",
}
_TORCH_CONSTANTS = {
    "strided",
    "sparse_coo",
    "sparse_csr",
    "sparse_csc",
    "sparse_bsr",
    "sparse_bsc",
    "jagged",
    "contiguous_format",
    "preserve_format",
    "channels_last",
    "channels_last_3d",
}
_NUMBERS = {"inf": math.inf, "nan": math.nan, "Infinity": math.inf, "NaN": math.nan}
_NUMPY_SCALAR = re.compile(r"(float|u?int)\d\d?")
_QUOTED_DEVICE = re.compile(r"(?:torch|th)\.device\((?:type=)?['\"]([\w:]+)['\"]\)")


class NotationError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Symbol:
    """A dtype by its short name, or a layout or memory format by torch's name."""

    name: str


@dataclass(frozen=True, slots=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] | None = None  # None is contiguous
    offset: int = 0  # elements from an aligned address to the first one
    data: bytes | None = None  # the bytes of its span; None leaves the values to the operator's recipe

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def strides(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape) if self.stride is None else self.stride

    @property
    def span(self) -> int:
        """Elements of storage from the first to the last, gaps included."""
        return self.numel if self.stride is None else span_of(self.shape, self.stride)


Arguments = tuple[list[Any], dict[str, Any]]


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from a tensor's first to its last, gaps included."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if all(shape) else 0


def index_at(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Turns an element's position in row-major order into its index along each dimension."""
    return tuple(position // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def tensors_in(value: Any) -> Iterator[TensorSpec]:
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copies nested lists, tuples and dicts, with `change` applied to each value of a kind."""
    # This is no closure, since one that calls itself is a reference cycle, and keeps tensors until a collection.
    if isinstance(value, kind):
        return change(value)
    container = type(value)
    if container is list or container is tuple:
        return container([mapped(item, kind, change) for item in value])
    return {key: mapped(item, kind, change) for key, item in value.items()} if container is dict else value


def short_dtype(torch_name: str) -> str | None:
    return _SHORT.get(torch_name.removeprefix("torch."))


def parse(text: str) -> Arguments:
    if len(text) > MAX_CHARACTERS:
        raise NotationError(f"the arguments have {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    tree = _syntax(text)
    if isinstance(tree, ast.Constant) and isinstance(tree.value, str):  # quotes around the whole
        tree = _syntax(tree.value)
    match tree:
        case ast.Tuple(elts=[ast.Tuple() | ast.List() as positional, ast.Dict() as keywords]):
            return _value(positional, 0), _keywords(keywords)
    raise NotationError("the arguments must have the form ((positional, ...), {'keyword': value, ...})")


def _syntax(text: str) -> ast.expr:
    try:
        if "\\" not in text:
            return ast.parse(text.strip(), mode="eval").body
        with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes
            return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise NotationError(f"the arguments do not parse at character {error.offset or 1}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise NotationError(f"the arguments do not parse: {error or 'they nest too deeply'}") from None


def _keywords(node: ast.Dict) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in zip(node.keys, node.values, strict=True):
        if not (isinstance(key, ast.Constant) and isinstance(key.value, str)) or key.value in found:
            raise NotationError("keywords must be distinct quoted names")
        found[key.value] = _value(value, 1)
    return found


def _value(node: ast.expr, depth: int) -> Any:
    if type(node) is ast.Constant:  # most nodes are constants or lists, so those go ahead of the slower match
        return _constant(node.value)
    if depth > MAX_DEPTH:
        raise NotationError(f"the arguments nest more than {MAX_DEPTH} deep")
    if type(node) is ast.List or type(node) is ast.Tuple:
        return [_value(item, depth + 1) for item in node.elts]
    match node:
        case ast.Call(func=ast.Name(id="T")):
            return _tensor(node, depth)
        case ast.Name(id=name) if name in DTYPES:
            return Symbol(name)
        case ast.Name(id=name) if name in _NUMBERS:
            return _NUMBERS[name]
        case ast.Attribute(value=ast.Name(id="torch" | "th"), attr=name) if name in _SHORT or name in _TORCH_CONSTANTS:
            return Symbol(_SHORT.get(name, name))
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch" | "th"), attr="Size"), args=[sizes], keywords=[]):
            if type(found := _value(sizes, depth + 1)) is list:
                return found
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch" | "th"), attr="device") | ast.Name(id="device")):
            if device := _device(node):
                return device
        case _ if (number := _number(node, depth)) is not None:
            return number
    name = f": {node.id[:40]}" if isinstance(node, ast.Name) else ""
    raise NotationError(
        f"character {node.col_offset + 1} starts something that is not a tensor, dtype, list or literal{name}"
    )


def _number(node: ast.expr, depth: int) -> complex | None:
    """A number that is more than a literal, as Python, NumPy and PyTorch print it or as people write it."""
    match node:
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            if type(number := _value(operand, depth + 1)) in (int, float):
                return -number if isinstance(sign, ast.USub) else number
            if type(number) is complex:  # Subtracting leaves no negative zero, which would not be read back.
                return 0 - number if isinstance(sign, ast.USub) else number
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as sign, right=ast.Constant(value=complex() as right)):
            if type(real := _value(left, depth + 1)) in (int, float) and math.isfinite(real):
                return complex(real + 0.0, 0.0 + _constant(right).imag * (-1 if isinstance(sign, ast.Sub) else 1))
        case ast.Attribute(value=ast.Name(id="math" | "np" | "numpy" | "torch"), attr="inf" | "nan" as name):
            return _NUMBERS[name]
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str() | int() | float() as it)], keywords=[]):
            with contextlib.suppress(ValueError, OverflowError):
                return float(it)
        case ast.Attribute(value=ast.Name(id="np"), attr="True_" | "False_" as name):
            return name == "True_"
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np" | "numpy"), attr=name), args=[given], keywords=[]):
            if (kind := _NUMPY_SCALAR.fullmatch(name)) and type(number := _value(given, depth + 1)) in (int, float):
                return float(number) if kind[1] == "float" else number if type(number) is int else None
    return None


def _device(node: ast.Call) -> str | None:
    """`torch.device('cuda', 0)`, and `device(type='cuda', index=0)` as PyTorch prints it."""
    if [keyword.arg for keyword in node.keywords] != ["type", "index"][len(node.args) :][: len(node.keywords)]:
        return None
    match node.args + [keyword.value for keyword in node.keywords]:
        case [ast.Constant(value=str(kind))]:
            return kind
        case [ast.Constant(value=str(kind)), ast.Constant(value=int(index))] if index < 2**16:
            return f"{kind}:{index}"
    return None


def _constant(value: Any) -> Any:
    if type(value) is int:
        if not -(2**63) <= value < 2**64:
            raise NotationError("an integer does not fit in 64 bits")
        return value
    if type(value) is str:
        if device := _QUOTED_DEVICE.fullmatch(value):
            return device[1]
        short = short_dtype(value) if value.startswith("torch.") else value
        return Symbol(short) if short in _DTYPES_IN_QUOTES else value
    if value is None or type(value) in (bool, float) or (type(value) is complex and math.isfinite(value.imag)):
        return value
    raise NotationError(f"a {type(value).__name__} literal is not allowed")


def _tensor(node: ast.Call, depth: int) -> TensorSpec:
    names = ["shape", "dtype", "stride"][: len(node.args)] + [str(keyword.arg) for keyword in node.keywords]
    nodes = [*node.args, *(keyword.value for keyword in node.keywords)]
    is_repeated = len(nodes) != len(set(names))
    if is_repeated or not {"shape", "dtype"} <= set(names) <= {"shape", "dtype", "stride", "offset", "data"}:
        raise NotationError("a tensor is T(shape, dtype), with an optional stride=(...), offset=N and data=BASE64")
    given = {name: _value(item, depth + 1) for name, item in zip(names, nodes, strict=True)}
    shape, dtype, stride, offset = given["shape"], given["dtype"], given.get("stride"), given.get("offset", 0)
    if isinstance(dtype, str):
        dtype = Symbol(short_dtype(dtype) or dtype)
    if not (isinstance(dtype, Symbol) and dtype.name in DTYPES):
        raise NotationError(f"a tensor's dtype must be one of {', '.join(DTYPES)}")
    if not _are_counts(shape) or len(shape) > MAX_RANK:
        raise NotationError(f"a tensor's shape must be a list of at most {MAX_RANK} whole numbers, none negative")
    if stride is not None and not (_are_counts(stride) and len(stride) == len(shape)):
        raise NotationError("a tensor's stride must have one whole number, not negative, for each dimension")
    if not _are_counts([offset]):
        raise NotationError("a tensor's offset must be a whole number, not negative")
    spec = TensorSpec(tuple(shape), dtype.name, None if stride is None else tuple(stride), offset)
    if max(math.prod(filter(None, shape)), spec.span + offset) > MAX_ELEMENTS:
        raise NotationError(f"a tensor of shape {shape} is past the limit of 2^40 elements")
    return spec if "data" not in given else replace(spec, data=_data(given["data"], spec.span * spec.itemsize))


def _data(text: Any, size: int) -> bytes:
    with contextlib.suppress(ValueError, TypeError):
        if len(data := base64.b64decode(text, validate=True)) == size:
            return data
    raise NotationError(f"this tensor's data must be {size} bytes, in base64")


def _are_counts(value: Any) -> bool:
    return type(value) is list and all(type(item) is int and item >= 0 for item in value)


def spell(arguments: Arguments) -> str:
    """Changing what this returns changes case ids, and cuts every lake off from its history."""
    positional, keywords = arguments
    first = ", ".join(map(_spell, positional)) + ("," if len(positional) == 1 else "")
    second = ", ".join(f"{key!a}: {_spell(keywords[key])}" for key in sorted(keywords))
    return f"(({first}), {{{second}}})"


def _spell(value: Any) -> str:
    if isinstance(value, TensorSpec):
        stride = "" if value.stride is None else f", stride={value.stride}"
        offset = f", offset={value.offset}" if value.offset else ""
        data = "" if value.data is None else f", data='{base64.b64encode(value.data).decode()}'"
        return f"T({list(value.shape)}, {value.dtype}{stride}{offset}{data})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    if isinstance(value, Symbol):
        return value.name if value.name in DTYPES else f"torch.{value.name}"
    return ascii(value)


def case_id(op: str, arguments: Arguments) -> str:
    # The letter keeps tools that guess types from reading an id as a number.
    return "c" + hashlib.sha256(f"{op}\n{spell(arguments)}".encode()).hexdigest()[:16]
