"""Wrong and honest kernels for any operator, made by wrapping the operator itself."""

import random

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

from harness import formulas
from orchestrator.operators.aten import aten_operator
from orchestrator.operators.call import Call
from orchestrator.platform.torch_compat import schema_of

aten = torch.ops.aten


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _dense(tensor):
    return tensor._values() if tensor.is_sparse else tensor


def _on_tensors(function, value):
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def _spoiling(op, spoil, which=None):
    """Runs the operator, then spoils one output, or all."""

    def kernel(*args, **kwargs):
        result = op(*args, **kwargs)
        for at, tensor in enumerate(_tensors(result)):
            if tensor.numel() and which in (None, at):
                spoil(_dense(tensor))
        return result

    return kernel


def _one_off(where):
    def spoil(tensor):
        at = tuple(int(where() * size) for size in tensor.shape)
        if tensor.dtype is torch.bool:
            tensor[at] = ~tensor[at]
        elif tensor.is_floating_point() or tensor.is_complex():  # by 5% of the element, or of a typical one
            typical = tensor.abs().double().nan_to_num(0, 0).square().mean().sqrt()
            tensor[at] += 0.05 * max(float(typical), float(tensor[at].abs().nan_to_num(0, 0))) or 1e-3
        else:
            tensor[at] += 1

    return spoil


def _coarse(tensor):
    """f16 through bf16, f32 through TF32, and bf16 likewise less three bits."""
    if not tensor.is_floating_point() or tensor.is_sparse:
        return tensor
    bits = {torch.float16: 8, torch.bfloat16: 5}.get(tensor.dtype, 11)
    mantissa, exponent = torch.frexp(tensor.double())
    return torch.ldexp((mantissa * 2**bits).round() / 2**bits, exponent).to(tensor.dtype)


def _has_narrower(tensor):
    return tensor.dtype in (torch.bfloat16, torch.float32, torch.float64) and not tensor.is_sparse


def _narrower(tensor):
    return torch.finfo(torch.float32 if tensor.dtype is torch.float64 else torch.float16)


def saturated(tensor):
    """With all of its own precision, and the largest value of the next narrower type."""
    if not _has_narrower(tensor):
        return tensor
    return torch.where(tensor.isinf(), tensor, tensor.clamp(_narrower(tensor).min, _narrower(tensor).max))


def flushed(tensor):
    """Likewise, and zero for what would be zero in that type."""
    if not _has_narrower(tensor):
        return tensor
    return tensor.masked_fill(tensor.abs() < _narrower(tensor).tiny * _narrower(tensor).eps / 2, 0)


def with_inputs(op, written, change):
    """Runs the operator on changed read-only inputs."""

    def kernel(*args, **kwargs):
        call = Call(aten_operator(op), list(args), dict(kwargs))
        for name in {name for name, _ in call.leaves(torch.Tensor)} - written:
            call[name] = _on_tensors(change, call[name])
        return call.run(op)

    return kernel


def _as_if_contiguous(tensor):
    room = tensor.untyped_storage().nbytes() // tensor.element_size()
    if not tensor.is_floating_point():
        return tensor  # misread indices would crash the process, which is no test of the check
    flat = tensor.as_strided((room,), (1,), 0)[tensor.storage_offset() :]
    return flat.repeat(tensor.numel() // len(flat) + 1)[: tensor.numel()].view(tensor.shape)


def _ignoring(op, name, replace):
    def kernel(*args, **kwargs):
        call = Call(aten_operator(op), list(args), dict(kwargs))
        call[name] = replace(call[name])
        return call.run(op)

    return kernel


def _stale(op):
    kept = []

    def kernel(*args, **kwargs):
        result = op(*args, **kwargs)
        if not kept:
            kept.extend(_dense(tensor).clone() for tensor in _tensors(result))
        for tensor, first in zip(_tensors(result), kept, strict=True):
            _dense(tensor).copy_(first)
        return result

    return kernel


def wrong(call, written):
    """Name: a function that makes the kernel anew, since some keep state."""
    op, seeded = call.op, random.Random(0)
    spot = seeded.random()
    found = {
        "zeros": lambda: _spoiling(op, torch.Tensor.zero_),
        "identity": lambda: lambda x, *args, **kwargs: x if written else x.clone(),
        "one element off: last": lambda: _spoiling(op, _one_off(lambda: 0.999999999), 0),
        "one element off: second output": lambda: _spoiling(op, _one_off(lambda: spot), 1),
        "one element off: any": lambda: _spoiling(op, _one_off(lambda: spot), 0),
        "lower precision: outputs": lambda: _spoiling(op, lambda tensor: tensor.copy_(_coarse(tensor))),
        "lower precision: inputs": lambda: with_inputs(op, written, _coarse),
        "range: large inputs saturate": lambda: with_inputs(op, written, saturated),
        "range: small inputs vanish": lambda: with_inputs(op, written, flushed),
        "strides ignored": lambda: with_inputs(op, written, _as_if_contiguous),
        "stale result": lambda: _stale(op),
    }
    found |= {name: lambda kernel=kernel: kernel for name, kernel in formulas.CARELESS[op].items()}
    for parameter in schema_of(op).arguments:
        name = parameter.name
        value, replace = call[name], None
        if name in written or name in ("output_mask", "pin_memory", "train", "training", "transposed"):
            continue
        if parameter.has_default_value() and not _tensors(value) and value != parameter.default_value:
            replace = lambda _, default=parameter.default_value: default  # noqa: E731
        elif isinstance(value, torch.Tensor):
            optional = isinstance(parameter.type, torch.OptionalType) and name in (
                "weight",
                "bias",
                "per_sample_weights",
            )
            replace = (
                (lambda _: None) if optional else torch.ones_like if value.is_floating_point() else torch.zeros_like
            )
        elif isinstance(value, bool):
            replace = lambda flag: not flag  # noqa: E731
        elif isinstance(value, float) or (isinstance(value, int) and name in ("other", "value", "exponent")):
            replace = lambda number: type(number)(number == 0)  # noqa: E731
        elif name == "padding_idx":
            replace = lambda _: -1  # noqa: E731
        if replace:
            found[f"argument ignored: {name}"] = lambda name=name, replace=replace: _ignoring(op, name, replace)
    return found


def _honestly(op, compute, wide):
    """Eager gives the outputs their types and aliasing; their values come from `compute`, in a wider precision."""

    def widen(leaf):
        if isinstance(leaf, torch.dtype):
            return wide if leaf.is_floating_point else leaf
        if isinstance(leaf, torch.Tensor):
            kind = wide if leaf.is_floating_point() else wide.to_complex() if leaf.is_complex() else leaf.dtype
            return leaf.to(kind, copy=True)
        return leaf

    def kernel(*args, **kwargs):
        call = Call(aten_operator(op), *tree_map(widen, (list(args), kwargs)))
        if "half_to_float" in call:
            call["half_to_float"] = False
        better = tree_leaves(call.run(compute))
        result = op(*args, **kwargs)
        for plain, value in zip(tree_leaves(result), better, strict=True):
            if isinstance(plain, torch.Tensor) and isinstance(value, torch.Tensor) and plain.shape == value.shape:
                _dense(plain).copy_(_dense(value))
        return result

    return kernel


def _reversed(op, dims):
    """The same terms, summed in the opposite order. `dims` says which dimension of which argument holds them."""

    def compute(*args, **kwargs):
        call = Call(aten_operator(op), list(args), dict(kwargs))
        for name, dim in dims(call).items():
            call[name] = call[name].flip(dim)
        return call.run(op)

    return compute


def _last_among_ties(op):
    def compute(x, *args):
        dim = Call(aten_operator(op), [x, *args], {})["dim"]
        values, indices = op(x.flip(dim), *args)
        return values, x.shape[dim] - 1 - indices

    return compute


_TERMS = {
    aten.mm.default: lambda call: {"self": 1, "mat2": 0},
    aten.addmm.default: lambda call: {"mat1": 1, "mat2": 0},
    aten.bmm.default: lambda call: {"self": 2, "mat2": 1},
    aten.convolution.default: lambda call: (
        {"input": 1, "weight": 1} if call["groups"] == 1 > call["transposed"] else {}
    ),
    aten.sum.dim_IntList: lambda call: {"self": call["dim"]},
    aten.sum.default: lambda call: {"self": list(range(call["self"].dim()))},
    aten.mean.dim: lambda call: {"self": call["dim"]},
    aten.scatter_add.default: lambda call: {"index": call["dim"], "src": call["dim"]},
    aten.index_add.default: lambda call: {"index": 0, "source": call["dim"]},
    aten.embedding_dense_backward.default: lambda call: {"grad_output": -2, "indices": -1},
}


def honest(call, check):
    op = call.op
    if check in ("view", "random", "uninitialised") or torch.Tag.inplace_view in op.tags or "cudnn" in str(op):
        return {}
    found = {"wider precision: f32": _honestly(op, op, torch.float32)}
    if check != "exact":  # an exact operator compares with a scalar in the tensor's own precision
        found["wider precision: f64"] = _honestly(op, op, torch.float64)
    if any(tensor.dtype is torch.float64 for tensor in _tensors(call.args)):
        del found["wider precision: f32"]
    if op in _TERMS:
        found["another order"] = _honestly(op, _reversed(op, _TERMS[op]), torch.float32)
    if op in (aten.topk.default, aten.max.dim):
        found["another choice among ties"] = _honestly(op, _last_among_ties(op), torch.float32)
    if op in decomposition_table and check in ("pointwise", "summed"):
        found["another formula"] = _honestly(op, decomposition_table[op], torch.float32)
    return found | formulas.SOUND[op]
