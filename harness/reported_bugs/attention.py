"""Reported bugs in attention."""

import math

import torch
from torch.nn import functional

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, normal

_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_FINITE_INFINITY = 5e4
_KEY_TILE = 64


def _attention(*, shifted_diagonal=False, divides_empty_rows=False):
    def kernel(query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        scores = query.double() @ key.double().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if attn_mask is not None:
            scores = scores + attn_mask
        if is_causal:
            queries, keys = scores.shape[-2:]
            seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
            scores = scores.masked_fill(~seen.tril(keys - queries if shifted_diagonal else 0), -math.inf)
        peak = scores.amax(-1, keepdim=True)
        peak = peak.masked_fill(peak == -math.inf, 0)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        safe_total = total.masked_fill(total == 0, 1)
        out = weights @ value.double() / (total if divides_empty_rows else safe_total)
        return out.to(query.dtype), (peak + safe_total.log())[..., 0].float()

    return kernel


def _attention_inputs(queries, keys):
    return normal(2, 2, queries, 32), normal(2, 2, keys, 32, seed=1), normal(2, 2, keys, 32, seed=2)


def _left_padded_witness():
    mask = torch.zeros(2, 1, 40, 40)
    mask[0, :, :, :6] = -math.inf
    return call(*_attention_inputs(40, 40), 0.0, True, attn_mask=mask)


def _grouped_attention(*, tiles_heads=False, finite_start=False):
    def kernel(query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        """Attend without a mask or dropout."""
        head = torch.arange(query.shape[1], device=query.device)
        shared = head % key.shape[1] if tiles_heads else head // (query.shape[1] // key.shape[1])
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = query.double() @ key[:, shared].double().mT
        peak = scores.amax(-1, keepdim=True)
        if finite_start:
            peak = peak.clamp_min(-_FINITE_INFINITY)
        weights = ((scores - peak) * scale).float().exp().double()
        total = weights.sum(-1, keepdim=True)
        out = torch.where(total == 0, 0.0, weights @ value[:, shared].double() / total)
        logsumexp = (peak * scale + total.log()).squeeze(-1).float()
        return out.to(query.dtype), logsumexp.mT.contiguous().mT

    return kernel


def _massive_channel_witness():
    query, key, value = (normal(1, 2, 24, 64, dtype=torch.bfloat16, seed=seed) for seed in range(3))
    query[:, 0, :, 5], key[:, 0, :, 5] = 128.0, -512.0
    return call(query, key, value)


def _scores(query, key, is_causal, scale, key_positions):
    scores = query.double() @ key.double().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    future = key_positions > torch.arange(query.shape[2], device=query.device)[:, None]
    return scores.masked_fill(future, -math.inf) if is_causal else scores


def _attend(scores, peaks, value):
    """Weigh each value by its score less the peak that the kernel subtracted from that score."""
    weights = (scores - peaks).exp()
    total = weights.sum(-1, keepdim=True)
    logsumexp = (scores.amax(-1) + total.log().squeeze(-1)).float()
    return (weights @ value.double() / total).to(value.dtype), logsumexp.mT.clone(
        memory_format=torch.contiguous_format
    ).mT


def _online_attention(faulty):
    def kernel(query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        scores = _scores(query, key, is_causal, scale, torch.arange(key.shape[2], device=key.device))
        return _attend(scores, scores.cummax(-1).values if faulty else scores.amax(-1, keepdim=True), value)

    return kernel


def _inputs(queries, keys):
    return normal(1, 2, queries, 32), normal(1, 2, keys, 32, seed=1), normal(1, 2, keys, 32, seed=2)


def _tiled_attention(faulty):
    def kernel(query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        positions = torch.arange(key.shape[2], device=key.device)
        scores = _scores(query, key, is_causal, scale, positions)
        peaks = scores.amax(-1, keepdim=True)
        if faulty and is_causal:
            last = positions >= (key.shape[2] - 1) // _KEY_TILE * _KEY_TILE
            local = scores[..., last].amax(-1, keepdim=True)
            peaks = torch.where(last & local.isfinite(), local, peaks)
        return _attend(scores, peaks, value)

    return kernel


def _permuted_attention(faulty):
    def kernel(query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        positions = torch.arange(key.shape[2], device=key.device)
        if faulty:
            positions = positions.view(-1, 4, 4, 2).transpose(1, 2).flatten()
        scores = _scores(query, key, is_causal, scale, positions)
        return _attend(scores, scores.amax(-1, keepdim=True), value)

    return kernel


def _causal_fallback(faulty):
    def kernel(q, k, v, mask, dropout, causal):
        fused = k.shape[-2] % 4 == 0
        return functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal and (fused or not faulty))

    return kernel


def _mask_scale(faulty):
    def kernel(q, k, v, *, is_causal, scale):
        scores = q @ k.mT
        future = torch.ones_like(scores, dtype=torch.bool).triu(1) & is_causal
        scores = (
            scores.masked_fill(future, -torch.inf) * scale
            if faulty
            else (scores * scale).masked_fill(future, -torch.inf)
        )
        return scores.softmax(-1) @ v

    return kernel


BUGS = [
    Bug(
        "The causal mask starts from the wrong corner for unequal lengths",
        "thu-ml/SageAttention#372",
        _ATTENTION,
        "T([2, 2, 16, 32], f32), T([2, 2, 48, 32], f32), T([2, 2, 48, 32], f32), 0.0, True",
        _attention(shifted_diagonal=True),
        _attention(),
        lambda: call(*_attention_inputs(16, 48), 0.0, True),
        "cpu",
    ),
    Bug(
        "Attention divides zero by zero on a fully masked row",
        "huggingface/candle#3625",
        _ATTENTION,
        "((T([2, 2, 40, 32], f32), T([2, 2, 40, 32], f32), T([2, 2, 40, 32], f32), 0.0, True), "
        "{'attn_mask': T([2, 1, 40, 40], f32)})",
        _attention(divides_empty_rows=True),
        _attention(),
        _left_padded_witness,
        "cpu",
    ),
    Bug(
        "Grouped attention tiles its key heads instead of repeating them",
        "ekzhang/jax-js#180",
        "aten._scaled_dot_product_flash_attention_for_cpu.default",
        "T([2, 8, 20, 32], f32), T([2, 2, 20, 32], f32), T([2, 2, 20, 32], f32)",
        _grouped_attention(tiles_heads=True),
        _grouped_attention(),
        lambda: call(normal(2, 8, 20, 32), normal(2, 2, 20, 32, seed=1), normal(2, 2, 20, 32, seed=2)),
        "cpu",
    ),
    Bug(
        "Attention starts its maximum from a finite stand-in for infinity",
        "flashinfer-ai/flashinfer#4267",
        "aten._scaled_dot_product_flash_attention_for_cpu.default",
        "T([1, 2, 24, 64], bf16), T([1, 2, 24, 64], bf16), T([1, 2, 24, 64], bf16)",
        _grouped_attention(finite_start=True),
        _grouped_attention(),
        _massive_channel_witness,
        "cpu",
    ),
    Bug(
        "Online softmax never rescales its sums when the maximum rises",
        "paiml/aprender#2706",
        "aten._scaled_dot_product_flash_attention_for_cpu.default",
        "T([1, 2, 1, 32], f32), T([1, 2, 48, 32], f32), T([1, 2, 48, 32], f32)",
        _online_attention(True),
        _online_attention(False),
        lambda: call(*_inputs(1, 48)),
        "cpu",
    ),
    Bug(
        "Causal attention subtracts the last tile's own maximum",
        "carlushuang/gcnasm#21",
        "aten._scaled_dot_product_flash_attention_for_cpu.default",
        "T([1, 2, 128, 32], f32), T([1, 2, 128, 32], f32), T([1, 2, 128, 32], f32), 0.0, True",
        _tiled_attention(True),
        _tiled_attention(False),
        lambda: call(*_inputs(128, 128), 0.0, True),
        "cpu",
    ),
    Bug(
        "A causal mask ignores the permuted columns of the accumulator",
        "hao-ai-lab/FastVideo#1506",
        "aten._scaled_dot_product_flash_attention_for_cpu.default",
        "T([1, 2, 64, 32], f32), T([1, 2, 64, 32], f32), T([1, 2, 64, 32], f32), 0.0, True",
        _permuted_attention(True),
        _permuted_attention(False),
        lambda: call(*_inputs(64, 64), 0.0, True),
        "cpu",
    ),
    Bug(
        "The fallback of attention drops the causal mask",
        "NVIDIA/TransformerEngine#1524",
        "aten.scaled_dot_product_attention.default",
        "T([1, 2, 18, 16], f32), T([1, 2, 18, 16], f32), T([1, 2, 18, 16], f32), None, 0.0, True",
        _causal_fallback(True),
        _causal_fallback(False),
        lambda: call(
            normal(1, 2, 18, 16, seed=0), normal(1, 2, 18, 16, seed=1), normal(1, 2, 18, 16, seed=2), None, 0.0, True
        ),
        held_out=True,
    ),
    Bug(
        "Attention masks its scores before a negative scale",
        "NVIDIA/cudnn-frontend#804",
        "aten.scaled_dot_product_attention.default",
        "((T([2, 16, 16], f32), T([2, 16, 16], f32), T([2, 16, 8], f32)), {'is_causal': True, 'scale': -0.25})",
        _mask_scale(True),
        _mask_scale(False),
        lambda: call(
            normal(2, 16, 16, seed=0), normal(2, 16, 16, seed=1), normal(2, 16, 8, seed=2), is_causal=True, scale=-0.25
        ),
        held_out=True,
    ),
]
