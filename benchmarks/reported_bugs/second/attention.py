"""Bugs in attention."""

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, normal

_FINITE_INFINITY = 5e4


def _attention(*, tiles_heads=False, finite_start=False):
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


BUGS = [
    Bug(
        "Grouped attention tiles its key heads instead of repeating them",
        "ekzhang/jax-js#180",
        "aten._scaled_dot_product_flash_attention_for_cpu.default",
        "T([2, 8, 20, 32], f32), T([2, 2, 20, 32], f32), T([2, 2, 20, 32], f32)",
        _attention(tiles_heads=True),
        _attention(),
        lambda: call(normal(2, 8, 20, 32), normal(2, 2, 20, 32, seed=1), normal(2, 2, 20, 32, seed=2)),
        "cpu",
    ),
    Bug(
        "Attention starts its maximum from a finite stand-in for infinity",
        "flashinfer-ai/flashinfer#4267",
        "aten._scaled_dot_product_flash_attention_for_cpu.default",
        "T([1, 2, 24, 64], bf16), T([1, 2, 24, 64], bf16), T([1, 2, 24, 64], bf16)",
        _attention(finite_start=True),
        _attention(),
        _massive_channel_witness,
        "cpu",
    ),
]
