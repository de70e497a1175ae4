"""Chooses how a product is divided among programs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from orchestrator.backends.triton.common import cdiv, multiprocessors
from orchestrator.backends.triton.matmul.factors import FULL_ALIGNMENT, Factor


class Tile(NamedTuple):
    m: int
    n: int
    k: int  # The terms of one step.
    stages: int  # Steps whose factors are in shared memory, or on their way there.
    warps: int
    ahead: bool = False
    registers: int | None = None


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    splits: int = 1  # At most this many programs share the terms of a tile.
    pad_a: bool = False
    pad_b: bool = False


def schedule_for(a: Factor, b: Factor) -> Schedule:
    (batches, m, k), n = a.tensor.shape, b.tensor.shape[2]
    units = multiprocessors(a.tensor.device)
    # A copy pays where each element is then read by many tiles.
    pad_a, pad_b = a.align < FULL_ALIGNMENT and n >= 512 and k > 0, b.align < FULL_ALIGNMENT and m >= 512 and k > 0
    # Large tiles need enough of them to fill the GPU, and the asynchronous copies that only aligned factors allow.
    large = min(m, n) > 64 and batches * cdiv(m, 128) * cdiv(n, 128) >= 0.7 * units
    if a.tensor.dtype is torch.float32:
        tile = Tile(64, 64, 32, 2, 4)
    elif large and (pad_a or a.align == FULL_ALIGNMENT) and (pad_b or b.align == FULL_ALIGNMENT):
        tile = Tile(128, 128, 64, 3, 8)
    else:
        tile = Tile(64, 64, 64, 4, 4)
    tiles = batches * cdiv(m, tile.m) * cdiv(n, tile.n)
    splits = max(1, min(2 * units // tiles, cdiv(k, tile.k) // 16)) if 2 * tiles <= units else 1
    return Schedule(tile, splits, pad_a, pad_b)
