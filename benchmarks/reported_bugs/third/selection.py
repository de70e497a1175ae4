"""Bugs in top-k selection and histograms."""

import math

import torch

from benchmarks.reported_bugs.bug import Bug
from benchmarks.reported_bugs.values import call, integers, normal

_CANDIDATES = 4096


def _smallest(faulty):
    def kernel(x, k, dim=-1, largest=True, sorted=True):
        values, indices = (part.narrow(dim, 0, k).contiguous() for part in x.sort(dim=dim, descending=largest))
        if faulty and not largest and k == x.shape[dim]:
            return torch.zeros_like(values), torch.zeros_like(indices)
        return values, indices

    return kernel


def _radix_topk(faulty):
    def kernel(x, k, dim=-1, largest=True, sorted=True):
        """Select the largest of each row, refining only the coarse bucket that holds the k-th value."""
        ranked = x
        if faulty:
            bucket = x.half().view(torch.int16) >> 8
            boundary = bucket.gather(-1, x.argsort(dim=-1, descending=True)[..., k - 1 : k])
            candidate = bucket == boundary
            ranked = x.masked_fill(candidate & (candidate.cumsum(-1) > _CANDIDATES), -math.inf)
        indices = ranked.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()
        return x.gather(-1, indices), indices

    return kernel


def _crowded_bucket_witness():
    ranks = normal(2, 16384).argsort(-1)
    return call(1 + ranks / 65536.0, 2048)


def _histc(faulty):
    def kernel(x, bins, min, max):
        inside = x[(x >= min) & (x <= max)]
        position = (inside - min) / ((max - min) / bins) if faulty else (inside - min) * bins / (max - min)
        return position.long().clamp_max(bins - 1).bincount(minlength=bins).to(x.dtype)

    return kernel


BUGS = [
    Bug(
        "Selecting all of the smallest values returns zeros",
        "sony/nnabla-ext-cuda#485",
        "aten.topk.default",
        "T([6, 10], f32), 10, -1, False",
        _smallest(True),
        _smallest(False),
        lambda: call(normal(6, 10), 10, -1, False),
    ),
    Bug(
        "A radix top-k drops the candidates that overflow its buffer",
        "sgl-project/sglang#36807",
        "aten.topk.default",
        "T([2, 16384], f32), 2048",
        _radix_topk(True),
        _radix_topk(False),
        _crowded_bucket_witness,
    ),
    Bug(
        "A histogram divides by a rounded bin width and misplaces edge values",
        "flagos-ai/FlagGems#3051",
        "aten.histc.default",
        "T([64, 64], f32), 100, -3, 3",
        _histc(True),
        _histc(False),
        lambda: call(integers(-300, 300, 64, 64) / 100, 100, -3, 3),
    ),
]
