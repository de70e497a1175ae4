"""`suite=edge`: what the traces lack, derived from an operator's own cases.

Dtypes, strides and offsets can change under any operator. Sizes are tied to other arguments in ways that differ from
one operator to the next, so they change only where those ties are known here.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from orchestrator import notation
from orchestrator.notation import Arguments, Symbol, TensorSpec, mapped, tensors_in
from orchestrator.operators import edges
from orchestrator.operators.families import family, short_name
from orchestrator.records import SuiteRow

_SEEDS = 2  # cases taken from each operator, of different forms where it has them
_SEED_ELEMENTS = 2**15  # the size that they are picked to be near: several blocks, and quick even on CPU
_PAST_32_BITS = 2**31 + 2**20

# Their other arguments never spell out a size of a tensor, so equal sizes can be changed together.
_FREE_FAMILIES = {"pointwise", "activation", "reduction", "matmul", "softmax"}
_FREE_OPERATORS = {"clone", "_to_copy", "copy_", "flip", "tril", "triu", "fill_", "cat", "stack", "roll", "unbind"}
_FREE_OPERATORS |= {"native_batch_norm", "native_batch_norm_backward", "gather", "index_select", "embedding"}
_BOUND_OPERATORS = {"topk"}
# These spell out sizes as lists, which change along with the tensors.
_LISTED = {"native_layer_norm", "native_layer_norm_backward"}
# Here only the first dimension, the batch, is free.
_BATCHED_FAMILIES = {"convolution", "pool"}


def derive(rows: list[SuiteRow]) -> list[SuiteRow]:
    by_op: dict[str, dict[str, SuiteRow]] = defaultdict(dict)
    for row in rows:
        by_op[row.op][row.case_id] = row
    derived: dict[str, SuiteRow] = {}
    for op, cases in by_op.items():
        for number, seed in enumerate(_seeds(cases)):
            for kind, arguments in _variants(op, seed, huge=number == 0):
                case_id = notation.case_id(op, arguments)
                if case_id not in cases:
                    derived.setdefault(case_id, SuiteRow(case_id, op, notation.spell(arguments), f"edge/{kind}", 1))
    return list(derived.values())


def _seeds(cases: dict[str, SuiteRow]) -> list[Arguments]:
    parsed = [notation.parse(cases[case_id].args) for case_id in sorted(cases)]
    parsed = mapped(parsed, TensorSpec, lambda spec: replace(spec, data=None))
    by_form: dict[str, Arguments] = {}
    for arguments in sorted(parsed, key=lambda found: abs(math.log((_largest(found) + 0.01) / _SEED_ELEMENTS))):
        form = mapped(arguments, TensorSpec, lambda spec: TensorSpec((1,) * len(spec.shape), spec.dtype))
        form = mapped(mapped(form, float, lambda _: 0.0), int, lambda number: number if type(number) is bool else 0)
        by_form.setdefault(notation.spell(form), arguments)
    return list(by_form.values())[:_SEEDS]


def _variants(op: str, seed: Arguments, huge: bool) -> Iterator[tuple[str, Arguments]]:
    name = short_name(op)
    if name.startswith("_cudnn_rnn"):  # its buffers belong to one exact configuration
        return
    if not (name.endswith("softmax") and seed[0][-1] is True):  # half_to_float takes f16 only
        yield "f32", _as_dtype(seed, "f32")
        if name not in ("_embedding_bag_per_sample_weights_backward",):  # CUDA has no bf16 kernel to compare with
            yield "bf16", _as_dtype(seed, "bf16")
    if family(op) != "convolution":  # cuDNN itself faults on some misaligned inputs
        yield "unaligned", mapped(seed, TensorSpec, lambda spec: replace(spec, offset=1))
    if not edges.has_fixed_layout(op):
        yield "transposed", mapped(seed, TensorSpec, edges.transposed)
        yield "gaps", mapped(seed, TensorSpec, edges.with_gaps)
    sizes = sorted({size for spec in tensors_in(seed) for size in spec.shape if size != 1})
    if name in _FREE_OPERATORS | _LISTED or (family(op) in _FREE_FAMILIES and name not in _BOUND_OPERATORS):
        listed = name in _LISTED
        yield "odd", _resized(seed, {size: (size or 30) + 1 + size % 2 for size in sizes}, listed)
        yield "tiny", _resized(seed, {size: 2 + at for at, size in enumerate(sizes)}, listed)
        if huge and sizes and name not in ("cat", "stack", "unbind", "cumsum") and (grown := _grown(op, seed, listed)):
            yield "huge", grown
    elif family(op) in _BATCHED_FAMILIES and not (name.startswith("upsample") and name.endswith("backward")):
        activations = {"convolution": 1, "convolution_backward": 2}.get(name, len(seed[0]))
        yield "odd", _rebatched(seed, 3, activations)
        yield "tiny", _rebatched(seed, 1, activations)
    elif name == "slice_backward":
        grad, shape, dim = seed[0][:3]
        free = [at for at in range(len(shape)) if at != dim % len(shape)]
        growth = {at: shape[at] * (_PAST_32_BITS // max(math.prod(shape), 1) + 1) for at in free[:1]}
        changes = {"odd": {at: shape[at] | 1 for at in free}, "tiny": dict.fromkeys(free, 1)}
        for kind, new in (changes | {"huge": growth} if huge else changes).items():
            small, large = ([new.get(at, size) for at, size in enumerate(found)] for found in (grad.shape, shape))
            yield kind, ([TensorSpec(tuple(small), grad.dtype), large, *seed[0][2:]], seed[1])


def _largest(arguments: Arguments) -> int:
    return max((spec.numel for spec in tensors_in(arguments)), default=0)


def _as_dtype(seed: Arguments, dtype: str) -> Arguments:
    """Changes the case's main float type. f32 statistics beside half inputs stay."""
    old = "f16" if any(spec.dtype == "f16" for spec in tensors_in(seed)) else "f32"
    retyped = mapped(seed, TensorSpec, lambda spec: replace(spec, dtype=dtype) if spec.dtype == old else spec)
    return mapped(retyped, Symbol, lambda symbol: Symbol(dtype) if symbol.name == old else symbol)


def _resized(seed: Arguments, new: dict[int, int], listed: bool) -> Arguments:
    positional, keywords = mapped(
        seed, TensorSpec, lambda spec: TensorSpec(tuple(new.get(size, size) for size in spec.shape), spec.dtype)
    )
    if listed:
        for arg in positional:
            if type(arg) is list:
                arg[:] = [new.get(size, size) if type(size) is int else size for size in arg]
    return positional, keywords


def _grown(op: str, seed: Arguments, listed: bool) -> Arguments | None:
    """Grow the first size that occurs once in the largest tensor, until that tensor has over 2^31 elements."""
    largest = max(tensors_in(seed), key=lambda spec: spec.numel)
    can_grow = family(op) not in ("matmul", "index") and not short_name(op).startswith("nll_loss")
    if not (can_grow and largest.dtype == "f16" and largest.numel):
        return None
    for size in largest.shape:
        if size > 1 and all(spec.shape.count(size) <= 1 for spec in tensors_in(seed)):
            return _resized(seed, {size: size * (_PAST_32_BITS // largest.numel + 1)}, listed)
    return None


def _rebatched(seed: Arguments, batch: int, activations: int) -> Arguments:
    """Changes the batch of the first `activations` arguments. A convolution's weights come after them."""
    positional, keywords = seed
    return [
        TensorSpec((batch, *arg.shape[1:]), arg.dtype) if isinstance(arg, TensorSpec) and at < activations else arg
        for at, arg in enumerate(positional)
    ], keywords
