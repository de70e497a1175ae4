"""Bugs in attention."""

import math

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal

_KEY_TILE = 64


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


def _inputs(queries, keys):
    return normal(1, 2, queries, 32), normal(1, 2, keys, 32, seed=1), normal(1, 2, keys, 32, seed=2)


BUGS = [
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
]
