"""Reported bugs in sorting, top-k, running extremes and histograms."""

import math

import torch
import triton
from torch.nn import functional

from harness.reported_bugs.bug import Bug
from harness.reported_bugs.values import call, integers, normal

_CANDIDATES = 4096


def _cummax(faulty):
    def kernel(x, dim):
        best = x.select(dim, 0)
        place = torch.zeros_like(best, dtype=torch.int64)
        values, indices = [], []
        for step, item in enumerate(x.unbind(dim)):
            take = item >= best if faulty else (item >= best) | item.isnan()
            best, place = torch.where(take, item, best), torch.where(take, step, place)
            values.append(best)
            indices.append(place)
        return torch.stack(values, dim), torch.stack(indices, dim)

    return kernel


def _cummax_witness():
    x = normal(12, 50)
    x[2, 20] = math.nan
    return call(x, 1)


def _topk(faulty):
    def kernel(x, k, dim=-1, largest=True, sorted=True):
        rows = x.movedim(dim, -1)
        slots = k if faulty else 0
        empty = -math.inf if largest else math.inf
        if faulty:
            # The list starts as k empty slots, and neither NaN nor an equal value ever displaces one.
            rows = functional.pad(torch.where(rows.isnan(), empty, rows), (slots, 0), value=empty)
        values, indices = rows.sort(stable=True, dim=-1, descending=largest)
        indices = (indices[..., :k] - slots).clamp_min(-1)
        return values[..., :k].movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()

    return kernel


def _topk_witness():
    x = normal(512, 64)
    x[5, 9] = math.nan
    return call(x, 4)


def _sort(faulty):
    def kernel(x, *, stable, dim=-1, descending=False):
        """Sort a power-of-two length with a bitonic network."""
        values = x.movedim(dim, -1)
        length = values.shape[-1]
        lane = torch.arange(length, device=x.device)
        indices = lane.expand(values.shape)
        for stage in range(1, length.bit_length()):
            for step in reversed(range(stage)):
                partner = lane ^ (1 << step)
                other, other_indices = values[..., partner], indices[..., partner]
                tied = (other == values) | (other.isnan() & values.isnan())
                larger = (other > values) | (other.isnan() & ~values.isnan())
                other_first = torch.where(tied, other_indices < indices, larger == descending)
                wants_first = (lane < partner) == (lane & (1 << stage) == 0)
                swap = other_first == wants_first
                if faulty:
                    swap = swap & ~tied
                values, indices = torch.where(swap, other, values), torch.where(swap, other_indices, indices)
        return values.movedim(-1, dim), indices.movedim(-1, dim)

    return kernel


def _sort_padding(faulty):
    def kernel(x, dim=-1, descending=False):
        rows = x.movedim(dim, -1)
        length = rows.shape[-1]
        spare = triton.next_power_of_2(length) - length if faulty else 0
        # The spare lanes hold an infinity, and they win a tie with a real one.
        padded = functional.pad(rows, (spare, 0), value=-math.inf if descending else math.inf)
        values, lanes = padded.sort(stable=True, dim=-1, descending=descending)
        indices = (lanes - spare) % (length + spare)
        return tuple(part[..., :length].movedim(-1, dim).contiguous() for part in (values, indices))

    return kernel


def _sort_witness():
    x = normal(16, 100)
    x[:, 40] = -math.inf
    return call(x, -1, True)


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


def _topk_block_candidates(faulty):
    def kernel(x, k):
        keys = x
        if faulty:
            keys = torch.cat(
                [b.masked_fill(b.argsort(descending=True).argsort() >= 256, -torch.inf) for b in x.split(1024, -1)], -1
            )
        index = keys.topk(k).indices
        return x.gather(-1, index), index

    return kernel


def _cummax_nan(faulty):
    def kernel(x, dim):
        return tuple((x.masked_fill(x.isnan(), -torch.inf) if faulty else x).cummax(dim))

    return kernel


BUGS = [
    Bug(
        "A running maximum drops NaN",
        "ml-explore/mlx#4044",
        "aten.cummax.default",
        "T([12, 50], f32), 1",
        _cummax(True),
        _cummax(False),
        _cummax_witness,
    ),
    Bug(
        "Top-k never lets NaN or minus infinity fill an empty slot",
        "intel/torch-xpu-ops#4839",
        "aten.topk.default",
        "T([512, 64], f32), 4",
        _topk(True),
        _topk(False),
        _topk_witness,
    ),
    Bug(
        "A stable sort reorders equal values",
        "tenstorrent/tt-metal#33492",
        "aten.sort.stable",
        "((T([32, 64], bf16),), {'stable': True, 'dim': -1, 'descending': False})",
        _sort(True),
        _sort(False),
        lambda: call(integers(0, 10, 32, 64).bfloat16(), stable=True, dim=-1, descending=False),
    ),
    Bug(
        "A sort returns the indices of its padding when the input holds an infinity",
        "tenstorrent/tt-metal#53326",
        "aten.sort.default",
        "T([16, 100], f32), -1, True",
        _sort_padding(True),
        _sort_padding(False),
        _sort_witness,
    ),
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
    Bug(
        "Top-k keeps only 256 candidates of each block",
        "arrayfire/arrayfire#2283",
        "aten.topk.default",
        "T([2, 1024], f32), 300",
        _topk_block_candidates(True),
        _topk_block_candidates(False),
        lambda: call(normal(2, 1024).sort().values, 300),
        held_out=True,
    ),
    Bug(
        "A running maximum mishandles NaN",
        "flagos-ai/FlagGems#758",
        "aten.cummax.default",
        "T([6, 40], f32), 1",
        _cummax_nan(True),
        _cummax_nan(False),
        lambda: call(normal(6, 40, mean=1).sqrt(), 1),
        held_out=True,
    ),
]
