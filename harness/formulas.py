"""Kernels as people write them, in PyTorch: careless formulas that are right on ordinary values, and sound ones.

Each takes its operator's arguments. `CARELESS` and `SOUND` hold them by operator and by name.
"""

import math
from collections import defaultdict
from functools import partial

import torch

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
LOG2_E = math.log2(math.e)

CARELESS, SOUND = defaultdict(dict), defaultdict(dict)


def wide(tensor):
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


# Each of these gives the mean and the biased variance of every row.


def mean_of_squares(rows):
    mean = rows.mean(-1)
    return mean, ((rows * rows).mean(-1) - mean * mean).clamp(min=0)


def two_pass(rows):
    mean = rows.sum(-1) * (1 / rows.shape[-1])
    return mean, (rows - mean[..., None]).square().mean(-1)


def shifted(rows):
    mean, variance = mean_of_squares(rows - rows[..., :3].median(-1, keepdim=True).values)
    return mean + rows[..., :3].median(-1).values, variance


def welford(rows):
    count, mean, squares = 0, 0, 0
    for block in rows.split(max(1, rows.shape[-1] // 64), -1):
        (block_mean, block_variance), size = two_pass(block), block.shape[-1]
        step, count = block_mean - mean, count + size
        mean = mean + step * (size / count)
        squares = squares + block_variance * size + step * step * (size * (count - size) / count)
    return mean, squares / count


def _affine(normal, weight, bias, shape):
    normal = normal if weight is None else normal * wide(weight).view(shape)
    return normal if bias is None else normal + wide(bias).view(shape)


def _normalised(moments, rows, eps):
    mean, variance = moments(wide(rows))
    rstd = (variance + eps).rsqrt()
    return (rows - mean[..., None]) * rstd[..., None], mean, rstd


def layer_norm(moments, x, shape, weight, bias, eps):
    normal, *statistics = _normalised(moments, x.flatten(-len(shape)), eps)
    kept = [*x.shape[: x.dim() - len(shape)], *[1] * len(shape)]
    return _affine(normal.view(x.shape), weight, bias, shape).to(x.dtype), *(one.view(kept) for one in statistics)


def group_norm(moments, x, weight, bias, batch, channels, size, groups, eps):
    normal, *statistics = _normalised(moments, x.reshape(batch, groups, -1), eps)
    return _affine(normal.view(batch, channels, size), weight, bias, [-1, 1]).view(x.shape).to(x.dtype), *statistics


def batch_norm(moments, x, weight, bias, running_mean, running_var, training, momentum, eps):
    """In the folded form, x * scale + shift, which is the less accurate of the two."""
    rows, shape = wide(x).transpose(0, 1).flatten(1), [-1, *[1] * (x.dim() - 2)]
    mean, variance = moments(rows) if training else (wide(running_mean), wide(running_var))
    if training and running_mean is not None:
        unbiased = variance * rows.shape[1] / (rows.shape[1] - 1)
        for running, new in ((running_mean, mean), (running_var, unbiased)):
            running.copy_((1 - momentum) * wide(running) + momentum * new)
    rstd = (variance + eps).rsqrt()
    scale = _affine(rstd, weight, None, [-1])
    return (x * scale.view(shape) + _affine(-mean * scale, None, bias, [-1]).view(shape)).to(x.dtype), mean, rstd


def batch_norm_backward(moments, grad, x, weight, running_mean, running_var, mean, rstd, train, eps, mask):
    """It works out the statistics again, in place of reading the saved ones."""
    if train:
        own_mean, variance = moments(wide(x).transpose(0, 1).flatten(1))
        mean, rstd = own_mean.to(mean.dtype), (variance + eps).rsqrt().to(rstd.dtype)
    return aten.native_batch_norm_backward(grad, x, weight, running_mean, running_var, mean, rstd, train, eps, mask)


def var_mean(moments, x, dim=None, *, correction=None, keepdim=False):
    dims = dim or list(range(x.dim()))
    rows = wide(x).movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    mean, variance = moments(rows)
    variance = variance * rows.shape[-1] / (rows.shape[-1] - (1 if correction is None else correction))
    shape = x.sum(dims, keepdim).shape
    return variance.view(shape).to(x.dtype), mean.view(shape).to(x.dtype)


def std(moments, x, *args, **kwargs):
    return var_mean(moments, wide(x), *args, **kwargs)[0].sqrt().to(x.dtype)


for _op, _formula in {
    aten.native_layer_norm.default: layer_norm,
    aten.native_group_norm.default: group_norm,
    aten.native_batch_norm.default: batch_norm,
    aten.native_batch_norm_backward.default: batch_norm_backward,
    aten.var_mean.correction: var_mean,
    aten.std.correction: std,
}.items():
    CARELESS[_op]["cancellation: mean of squares"] = partial(_formula, mean_of_squares)
    SOUND[_op] |= {f"another formula: {way.__name__}": partial(_formula, way) for way in (two_pass, shifted, welford)}


def softmax(x, dim, half_to_float, top=lambda x, dim: x.amax(dim, keepdim=True), flush=0.0):
    weights = (wide(x) - top(wide(x), dim)).exp()
    weights = weights / weights.sum(dim, keepdim=True)
    return weights.masked_fill(weights < flush, 0).to(x.dtype)


def exp2_softmax(x, dim, half_to_float):
    scaled = wide(x) * LOG2_E
    weights = (scaled - scaled.amax(dim, keepdim=True)).exp2()
    return (weights * weights.sum(dim, keepdim=True).reciprocal()).to(x.dtype)


def online_softmax(x, dim, half_to_float):
    top, total = torch.tensor(torch.finfo(wide(x).dtype).min, dtype=wide(x).dtype), 0
    for block in wide(x).split(max(8, x.shape[dim] // 16), dim):
        old, top = top, torch.maximum(top, block.amax(dim, keepdim=True))
        total = total * (old - top).exp() + (block - top).exp().sum(dim, keepdim=True)
    return ((x - top).exp() / total).to(x.dtype)


CARELESS[aten._softmax.default] = {
    "overflow: one maximum for all rows": partial(softmax, top=lambda x, dim: x.nan_to_num(0, 0).max()),
    "range: the maximum starts at -1e30": partial(softmax, top=lambda x, dim: x.amax(dim, True).clamp(min=-1e30)),
    "range: subnormal probabilities flushed": partial(softmax, flush=6e-5),
}
SOUND[aten._softmax.default] = {"another formula: exp2": exp2_softmax, "another formula: online": online_softmax}


def _logits(q, k, is_causal, attn_mask, scale):
    logits = wide(q) @ wide(k).mT * (scale or q.shape[-1] ** -0.5) + (0 if attn_mask is None else attn_mask)
    return logits.masked_fill(torch.ones_like(logits).triu(1).bool() & is_causal, -math.inf)


def _zero_where_masked(out, logits):
    """A query that sees no key has divided 0 by 0, and should give zeros."""
    return out.masked_fill(logits.isneginf().all(-1, keepdim=True), 0)


def attention(q, k, v, dropout=0.0, is_causal=False, *, attn_mask=None, scale=None, top=None, stored=lambda sums: sums):
    logits = _logits(q, k, is_causal, attn_mask, scale)
    peak = top(logits) if top else logits.amax(-1, keepdim=True)
    weights = (logits - peak).exp()
    total = weights.sum(-1, keepdim=True)
    out = _zero_where_masked(weights / total @ wide(v), logits)
    return out.to(q.dtype), stored((peak + total.log()).squeeze(-1))


def flash_attention(q, k, v, dropout=0.0, is_causal=False, *, attn_mask=None, scale=None, start=-1e30):
    """Blocks of keys under a running maximum, in base 2, with the weights rounded to the inputs' type."""
    logits = _logits(q, k, is_causal, attn_mask, scale) * LOG2_E
    top, total, out = torch.full_like(logits[..., :1], start), 0, 0
    for block, values in zip(logits.split(16, -1), wide(v).split(16, -2), strict=True):
        old, top = top, torch.maximum(top, block.amax(-1, keepdim=True))
        weights, shrink = (block - top).exp2(), (old - top).exp2()
        total, out = total * shrink + weights.sum(-1, keepdim=True), out * shrink + wide(weights.to(q.dtype)) @ values
    return _zero_where_masked(out / total, logits).to(q.dtype), ((top + total.log2()) / LOG2_E).squeeze(-1)


def attention_backward(grad, q, k, v, out, sums, dropout, is_causal, *, attn_mask=None, scale=None, divide=False):
    logits, sums = _logits(q, k, is_causal, attn_mask, scale), sums[..., None]
    weights = logits.exp() / sums.exp() if divide else (logits - sums).exp()
    slopes = weights * (wide(grad) @ wide(v).mT - (wide(grad) * out).sum(-1, keepdim=True))
    weights, slopes, scale = wide(weights.to(q.dtype)), wide(slopes.to(q.dtype)), scale or q.shape[-1] ** -0.5
    return tuple(
        one.to(q.dtype) for one in (slopes @ wide(k) * scale, slopes.mT @ wide(q) * scale, weights.mT @ wide(grad))
    )


CARELESS[ATTENTION] = {
    "overflow: no maximum": partial(attention, top=lambda logits: 0),
    "overflow: the maximum of the first keys": partial(attention, top=lambda logits: logits[..., :8].amax(-1, True)),
    "overflow: the maximum starts at 0": partial(flash_attention, start=0.0),
    "saved output: log-sum-exp in base 2": partial(attention, stored=lambda sums: sums * LOG2_E),
    "saved output: no log-sum-exp": partial(attention, stored=torch.zeros_like),
}
SOUND[ATTENTION] = {"another formula: plain": attention, "another formula: flash": flash_attention}
CARELESS[ATTENTION_BACKWARD]["overflow: a quotient of exponentials"] = partial(attention_backward, divide=True)
SOUND[ATTENTION_BACKWARD]["another formula: flash"] = attention_backward


def _pointwise(formula):
    return lambda x, *args, **kwargs: formula(wide(x)).to(x.dtype)


for _op, _careless, _sound in [
    (aten.sigmoid.default, lambda x: x.exp() / (1 + x.exp()), lambda x: 1 / (1 + (-x * LOG2_E).exp2())),
    (aten.silu.default, lambda x: x * x.exp() / (1 + x.exp()), lambda x: x / (1 + (-x).exp())),
    (aten.tanh.default, lambda x: (2 * x).expm1() / ((2 * x).exp() + 1), lambda x: x.double().tanh()),
]:
    CARELESS[_op]["overflow: a quotient of exponentials"] = _pointwise(_careless)
    SOUND[_op]["another formula: no overflow"] = _pointwise(_sound)
CARELESS[aten.hardswish.default]["range: a product in the input's type"] = lambda x: (
    x * (x + 3) / 6 * (x.abs() < 3) + x.relu() * (x >= 3)
)


def split_k(a, b):
    pairs = zip(wide(a).tensor_split(4, -1), wide(b).tensor_split(4, -2), strict=True)
    return sum(left @ right for left, right in pairs).to(a.dtype)


def compensated_sum(x, dim=None, keepdim=False, **kwargs):
    """What it takes back of each addition's rounding is NaN once the total is infinite."""
    total = aten.sum.dim_IntList(x, dim, keepdim, **kwargs)
    return total + (total - total)


def norm_with_epsilon(x, p, dim, keepdim=False):
    return (wide(x).abs().pow(p).sum(dim, keepdim) + 1e-12).pow(1 / p).to(x.dtype)


SOUND[aten.mm.default]["another order: split-K"] = SOUND[aten.bmm.default]["another order: split-K"] = split_k
for _op in (aten.sum.default, aten.sum.dim_IntList):
    CARELESS[_op]["range: infinity becomes NaN"] = compensated_sum
CARELESS[aten.norm.ScalarOpt_dim]["range: an epsilon"] = norm_with_epsilon


def addmm_scaling_bias(bias, a, b, *, beta=1, alpha=1):
    return (beta * wide(bias) + alpha * (wide(a) @ wide(b))).to(a.dtype)


def nll_loss_by_one_hot(scores, target, *rest):
    classes = torch.arange(scores.shape[-1], device=scores.device)
    return aten.nll_loss_forward(scores + (scores * (classes != target[..., None]) * 0).sum(-1, True), target, *rest)


def embedding_backward_by_mask(grad, indices, rows, padding, by_frequency):
    return aten.embedding_dense_backward(grad * (indices != padding)[..., None], indices, rows, -1, by_frequency)


def _blend(condition, chosen, other):
    return (chosen * condition + other * ~condition).to(torch.result_type(chosen, other))


for _op, _formula in {
    aten.addmm.default: addmm_scaling_bias,
    aten.nll_loss_forward.default: nll_loss_by_one_hot,
    aten.embedding_dense_backward.default: embedding_backward_by_mask,
    aten.where.self: _blend,
    aten.threshold_backward.default: lambda grad, x, threshold: grad * ~(x <= threshold),
    aten.tril.default: lambda x, diagonal=0: x * torch.ones_like(x).tril(diagonal),
    aten.fill_.Scalar: lambda x, value: x.mul_(0).add_(value),
    aten.zero_.default: lambda x: x.mul_(0),
    aten.zeros_like.default: lambda x, **kwargs: x - x,
    aten.copy_.default: lambda x, source, *rest: x.copy_(x * 0 + source),
}.items():
    CARELESS[_op]["irrelevant input read: multiplied by 0"] = _formula


def embedding_bag_without(position):
    def kernel(*args, **kwargs):
        result = list(aten._embedding_bag(*args, **kwargs))
        result[position] = torch.zeros_like(args[1] if position == 1 else result[position])
        return tuple(result)

    return kernel


CARELESS[aten._embedding_bag.default]["saved output: no offset2bag"] = embedding_bag_without(1)
