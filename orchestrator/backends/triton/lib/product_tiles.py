"""The tiles of a matrix product, and an estimate of time by which to choose among them. Convolutions share both."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from orchestrator.backends.loading.tuning import choices
from orchestrator.backends.triton.lib.common import (
    architecture,
    cdiv,
    clamped,
    multiprocessors,
    power_of_two,
    shared_bytes,
)
from orchestrator.backends.triton.lib.paces import PACES

# These were fitted on an H100, together with the paces.
_BYTES_A_US = 2.7e6
_SPLIT_US, _US_FOR_A_PART = 1.5, 1.1e-6  # For the launch that adds up the parts of a split sum, and for each element.

# What `tune` tries: the sides of a tile, and the terms of a step with the number of stages.
_SIDES, _PIPELINES = (16, 32, 64, 128, 256), ((32, 4), (64, 3), (64, 4), (64, 6), (128, 4))
_LEAST_SPLIT_SUM, _MOST_WAVES, _MOST_PARTS = 512, 3, 512


class MatmulTile(NamedTuple):
    m: int
    n: int
    k: int  # The terms of one step.
    stages: int  # Steps whose factors are in shared memory, or on their way there.
    warps: int
    residents: int = 0  # With so many programs on each multiprocessor, they stay and take one tile after another.

    def fits(self, device: torch.device, itemsize: int = 2) -> bool:
        """Before sm_90, one of the stages is in registers and takes no shared memory."""
        buffers = self.stages - (architecture(device) < 90)
        return itemsize * buffers * self.k * (self.m + self.n) <= shared_bytes(device)


class Pace(NamedTuple):
    """What a tile of 16-bit elements takes on an H100, in microseconds. On another GPU only the ratios matter."""

    start: float  # Once for a launch.
    step: float  # Of a multiprocessor's time, for each step of a sum.
    store: float  # The same, once for each tile.
    lone_step: float  # For a step where nothing else hides the wait for memory.


class Product(NamedTuple):
    matrices: int
    m: int
    n: int
    k: int
    device: torch.device

    def tiles(self, tile: MatmulTile) -> int:
        return self.matrices * cdiv(self.m, tile.m) * cdiv(self.n, tile.n)

    def split_among(self, tile: MatmulTile, programs: int, least_steps: int) -> int:
        """How many can share each sum, so that there are at most so many `programs` and none is left without a step."""
        steps = max(cdiv(self.k, tile.k), 1)
        return cdiv(steps, cdiv(steps, max(min(programs // self.tiles(tile), steps // least_steps), 1)))


class Schedule(NamedTuple):
    tile: MatmulTile
    splits: int
    mapped: bool = False  # Whether it is for the kernel that reads through tensor maps.


def side_for(length: int, most: int) -> int:
    """Of a tile, so that little of it is wasted. The tensor cores take no less than 16."""
    return clamped(power_of_two(length), 16, most)


def quickest(product: Product, *kernels: str, widest: int = 256) -> Schedule:
    """By the estimate, among the tiles that these kernels have a pace for."""
    estimates = (
        (estimate_us(product, tile, Pace(*pace), splits), Schedule(tile, splits, kernel == "mapped"))
        for kernel in kernels
        for fields, pace in PACES[kernel].items()
        if (tile := MatmulTile(*fields)).fits(product.device) and tile.n <= widest
        for splits in set(_splits(product, tile).values())
    )
    return min(estimates)[1]


def _splits(product: Product, tile: MatmulTile) -> dict[int, int]:
    """By `waves`: how many programs share a sum, so that each multiprocessor has at most so many programs."""
    units, by_splits = multiprocessors(product.device), dict[int, int]()
    for waves in range(_MOST_WAVES + 1 if product.k >= _LEAST_SPLIT_SUM and not tile.residents else 1):
        by_splits.setdefault(product.split_among(tile, min(waves * units, _MOST_PARTS), 2), waves)
    return {waves: splits for splits, waves in by_splits.items()}


def tunable(
    name: str, by_rule: Schedule, product: Product, itemsize: int, mapped: bool = False, plain: bool = True
) -> Schedule:
    """The rule's schedule, unless `tune` or its table picks another. Waves suit other sizes better than splits do."""
    if not choices.ACTIVE.pins:
        return by_rule
    options, schedules = [{"rule": 1}], [by_rule]
    tiles = [(tile, False) for tile in _tiles_for(product, itemsize) if plain]
    tiles += [(MatmulTile(*fields), True) for fields in PACES["mapped"] if mapped]
    for tile, is_mapped in tiles:
        for waves, splits in _splits(product, tile).items():
            options.append(tile._asdict() | {"mapped": int(is_mapped), "waves": waves})
            schedules.append(Schedule(tile, splits, is_mapped))
    return schedules[choices.choose(name, options)]


def _tiles_for(product: Product, itemsize: int) -> Iterable[MatmulTile]:
    """None is much larger than the product. A tile of f32 has no tensor cores, and takes long to build if large."""
    most = 128 * 256 if itemsize == 2 else 64 * 128
    for m, n, (k, stages) in itertools.product(_SIDES, _SIDES, _PIPELINES):
        tile = MatmulTile(m, n, k, stages, 8 if m * n >= most // 2 else 4 if m * n > 1024 else 2)
        is_small = m <= side_for(product.m, 256) and n <= side_for(product.n, 256) and k <= max(2 * product.k - 1, 32)
        if is_small and m * n <= most and tile.fits(product.device, itemsize):
            yield tile


def estimate_us(product: Product, tile: MatmulTile, pace: Pace, splits: int) -> float:
    """The slowest of three limits counts most: the busiest multiprocessor, one program's latency, and memory."""
    matrices, m, n, k, device = product
    steps, turns = cdiv(k, tile.k * splits), cdiv(product.tiles(tile) * splits, multiprocessors(device))
    moved = 2 * matrices * (m * k + k * n + m * n)
    limits = turns * (steps * pace.step + pace.store), steps * pace.lone_step, moved / _BYTES_A_US
    adding = _SPLIT_US + splits * matrices * m * n * _US_FOR_A_PART if splits > 1 else 0.0
    return pace.start + sum(limit**3 for limit in limits) ** (1 / 3) + adding


@triton.jit
def tile_at(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """A tile's matrix in the batch, and how far down and across it lies there."""
    GROUP: tl.constexpr = 8  # Rows of tiles that run together, so that they share columns of the right factor in L2.
    matrix, place = index // (down * across), index % (down * across)
    top, in_group = place // (GROUP * across) * GROUP, place % (GROUP * across)
    height = tl.minimum(down - top, GROUP)
    return matrix, top + in_group % height, in_group // height
