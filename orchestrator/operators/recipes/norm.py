"""Batch, layer and group normalisation. Backward operators get the real statistics of their input."""

import math

import torch
from torch import Tensor

from orchestrator.notation import TensorSpec
from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.magnitudes import offset_groups
from orchestrator.operators.rules import HALVES, RANGE, Check, define, retype

_EPSILON = 1e-5  # layer and group norm's backward operators do not record theirs


def _grouped(call: Call, tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The tensor in a shape that shows its groups, and the dimensions that are normalised over."""
    if "normalized_shape" in call:
        return tensor, list(range(tensor.dim() - len(call["normalized_shape"]), tensor.dim()))
    if "group" in call:
        return tensor.reshape(call["N"], call["group"], call["C"] // call["group"] * call["HxW"]), [2]
    return tensor, [0, *range(2, tensor.dim())]


def _fill_input(draw: Draw) -> None:
    """Each group has a mean and a spread of its own, so that statistics taken from the wrong place show."""
    draw.normal("input")
    groups, dims = _grouped(draw.call, draw["input"])
    if draw.round is Round.OFFSET:
        # A mean that is saved in a half type has to be exact in it, or it would not be the mean of these values.
        saved = draw.call.get("save_mean" if "save_mean" in draw.call else "mean")
        exact_mean = saved is not None and saved.itemsize == 2
        draw.assign("input", offset_groups(groups, dims, draw.generator, exact_mean))
        return
    size = draw.gain * draw.reach
    shape = [1 if dim in dims else length for dim, length in enumerate(groups.shape)]
    moments = groups.new_empty(2, *shape).uniform_(-0.5 * size, 0.5 * size, generator=draw.generator)
    draw.assign("input", torch.addcmul(moments[0], groups, moments[1] + size))


def _fill_parameters(draw: Draw) -> None:
    # Huge inputs normalise to ordinary ones, so the weight makes them huge again. Tiny ones stay so, by the epsilon.
    forward, size = not draw.call.operator.base_name.endswith("backward"), draw.gain * draw.reach
    draw.normal("weight", max(draw.reach, 1) if forward else 1)
    draw.normal(draw.call.get("bias"), draw.reach)
    if "running_var" in draw.call:
        draw.normal("running_mean", size)
        draw.uniform("running_var", 0.5 * size**2, 1.5 * size**2)
        if draw.round is Round.OFFSET and draw["input"].numel():
            variance, mean = torch.var_mean(*_grouped(draw.call, draw["input"]), correction=0)
            draw.assign("running_mean", mean + 1 / 2 * bool(draw.call.get("training")))
            draw.assign("running_var", variance + 2.0**-8)


def _irrelevant(call: Call) -> list[str]:
    """Outside training, CUDA's backward operator reads both the saved and the running statistics."""
    if call.get("train") or (call.get("training") and call["momentum"] < 1):
        return [name for name in ("running_mean", "running_var") if call.get(name) is not None]
    return ["bias"] if "rstd" in call and call.get("bias") is not None else []


def _updated(call: Call) -> list[str]:
    return ["running_mean", "running_var"] if call.get("training") and "running_mean" in call else []


def _rounds(call: Call) -> list[Round]:
    return [*RANGE, Round.OFFSET, *([Round.IRRELEVANT] if _irrelevant(call) else [])]


def _forward(draw: Draw) -> None:
    _fill_arguments(draw)
    source = draw["input"]
    if draw.round is Round.LARGE and "normalized_shape" in draw.call and source.numel():
        rows = source.shape[: source.dim() - len(draw["normalized_shape"])]
        if rows.numel() > 1:  # padding has no variance, and only the epsilon, however tiny, keeps it from NaN
            source[(-1,) * len(rows)].zero_()


def _fill_arguments(draw: Draw) -> None:
    _fill_input(draw)
    _fill_parameters(draw)
    for name in _irrelevant(draw.call):
        draw.spoil(name)
    if draw.round is Round.SMALL and _updated(draw.call):
        # A momentum of 0.0003 moves an f16 statistic by less than its rounding, unless it starts from zero.
        draw.normal("running_mean", 0)
    if draw.round is Round.LARGE and _updated(draw.call):
        draw.normal("running_mean")
        draw.uniform("running_var", 0.5, 1.5)


def _backward(draw: Draw) -> None:
    _fill_arguments(draw)
    call, source = draw.call, draw["input"]
    names = ("save_mean", "save_invstd") if "save_mean" in call else ("mean", "rstd")
    grad = call.args[0]
    if not source.numel():
        return
    groups, dims = _grouped(call, source.to(torch.promote_types(source.dtype, torch.float32)))
    variance, mean = torch.var_mean(groups, dims, correction=0, keepdim=True)
    standard = ((groups - mean) * (variance + _EPSILON).rsqrt()).view(source.shape)
    if call.get("train") is False:
        mean, variance = call["running_mean"], call["running_var"].float()
    draw.assign(names[0], mean)
    # Where the epsilon is not an argument, one round has another, so that the saved statistics have to be used.
    epsilon = call.get("eps") or (draw.gain**2 if draw.round is Round.LARGE else _EPSILON)
    draw.assign(names[1], (variance + epsilon).rsqrt())
    # The terms that subtract the gradient's mean, and its projection on the input, vanish for plain noise. A gradient
    # with both adds up without cancelling, so it is scaled for those sums to fit f16.
    terms = source.numel() // (math.prod(call["normalized_shape"]) if "normalized_shape" in call else source.shape[1])
    draw.normal(grad, mean=0.5)
    draw.assign(grad, standard.mul_(0.5).add_(grad).mul_(min(1, 4000 / terms) * draw.reach))


def _backward_reads_statistics(call: Call) -> bool:
    return call["training"] or call["input"].is_cuda


def _with_statistics(call: Call, outputs: list[Tensor]) -> dict[str, Tensor]:
    """Outside training, CUDA's backward pass works out statistics that are empty, and trusts any others."""
    if not call["training"] and len(outputs) > 1:
        wide = torch.promote_types(call["input"].dtype, torch.float32)
        implied = call["running_mean"].to(wide), (call["running_var"].to(wide) + call["eps"]).rsqrt()
        outputs = [outputs[0], *map(_or_implied, outputs[1:], implied)]
    return {f"output {at}": output for at, output in enumerate(outputs)}


def _or_implied(saved: Tensor, implied: Tensor) -> Tensor:
    if not saved.numel():
        return implied
    return saved.to(implied.dtype) if saved.shape == implied.shape else torch.full_like(implied, math.nan)


def _mixed_dtypes(call: Call, device: torch.device) -> str | None:
    dtypes = {spec.dtype for _, spec in call.leaves(TensorSpec)}
    halves = call.get("weight") or call.get("running_mean") or call.get("bias")
    if device.type == "cpu" and "f32" in dtypes and halves and halves.dtype in HALVES and retype(call, HALVES, "f32"):
        return "half tensors became f32: on CPU, half parameters cannot go with f32 statistics"
    return None


_LARGE = 100.0  # squares overflow f16, and a running variance still fits
define(
    "native_batch_norm _native_batch_norm_legit",
    Check.SUMMED,
    _forward,
    large=_LARGE,
    rounds=_rounds,
    mutates=_updated,
    ignored=lambda call: [] if _backward_reads_statistics(call) else [1, 2],
    any_shape=lambda call: [] if call["training"] else [1, 2],
    observe=_with_statistics,
    statistics=[1, 2],
)
define("native_layer_norm native_group_norm", Check.SUMMED, _forward, large=_LARGE, rounds=_rounds, statistics=[1, 2])
define(
    "native_batch_norm_backward native_layer_norm_backward native_group_norm_backward",
    Check.SUMMED,
    _backward,
    rounds=_rounds,
    adapt=_mixed_dtypes,
)
