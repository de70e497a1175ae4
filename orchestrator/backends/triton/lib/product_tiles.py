"""The tiles of a matrix product, and an estimate of time by which to choose among them. Convolutions share both."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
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
from orchestrator.records import Setting

# The estimate's constants suit an H100, as the paces do.
_BYTES_A_US = 3.3e6
_SPLIT_US, _US_FOR_A_PART = 0.6, 2.1e-6  # For the launch that adds up the parts of a split sum, and for each element.
_SHARED_LOAD = 0.3  # So much of a tile's time goes by the load on the whole GPU, through L2 and the clock.

# What `tune` tries: the sides of a tile, and the terms of a step with the number of stages.
_SIDES, _PIPELINES = (16, 32, 64, 128, 256), ((32, 4), (64, 3), (64, 4), (64, 6), (128, 4))
_LEAST_SPLIT_SUM, _MOST_WAVES, _MOST_PARTS = 256, 3, 512
MAPPED = "mapped"  # Among the kernels that have paces, the one that reads through tensor maps.


class MatmulTile(NamedTuple):
    m: int
    n: int
    k: int  # The terms of one step.
    stages: int  # Steps whose factors are in shared memory, or on their way there.
    warps: int
    residents: int = 0  # With so many programs on each multiprocessor, they stay and take one tile after another.

    def fitting(self, device: torch.device, itemsize: int = 2) -> int:
        """How many programs a multiprocessor has shared memory for. Before sm_90 one of the stages is in registers."""
        buffers = self.stages - (architecture(device) < 90)
        return shared_bytes(device) // (itemsize * max(buffers, 1) * self.k * (self.m + self.n))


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
    mapped: bool = False


class Pace(NamedTuple):
    """What a tile of 16-bit elements takes on an H100, in microseconds. On another GPU only the ratios matter."""

    start: float  # Once for a launch.
    step: float  # Of a multiprocessor's time, for each step of a sum.
    store: float  # The same, once for each tile.
    lone_step: float  # Of a program's own time, however many others run beside it.
    lone_store: float


class Work(NamedTuple):
    steps: int  # Of each program.
    turns: float  # The tiles of the busiest multiprocessor.
    waves: int  # How many of those run one after another.
    memory_us: float
    adding_us: float


TileFilter = Callable[[MatmulTile], bool]


def side_for(length: int, most: int) -> int:
    """Of a tile, so that little of it is wasted. The tensor cores take no less than 16."""
    return clamped(power_of_two(length), 16, most)


def quickest(product: Product, *kernels: str, allowed: TileFilter = bool) -> Schedule:
    """By the estimate, among the tiles that these kernels have a pace for."""
    estimates = (
        (estimate_us(work_of(product, tile, splits), Pace(*pace)), Schedule(tile, splits, kernel == MAPPED))
        for kernel in kernels
        for fields, pace in PACES[kernel].items()
        if allowed(tile := MatmulTile(*fields)) and suits(tile, product, kernel)
        for splits in splits_of(product, tile)
    )
    return min(estimates)[1]


def suits(tile: MatmulTile, product: Product, kernel: str) -> bool:
    """Rows past the end are slow to read: a plain product repeats the last one, and a tensor map fills them in."""
    too_tall, too_wide = tile.m >= 2 * max(product.m, 9), tile.n >= 2 * max(product.n, 17)
    is_wasteful = (too_tall and kernel in ("matmul", MAPPED)) or (too_wide and kernel == MAPPED)
    return tile.fitting(product.device) > 0 and not is_wasteful


def splits_of(product: Product, tile: MatmulTile) -> dict[int, int]:
    """How many programs may share a sum. Each number comes with its `waves`: the programs for a multiprocessor."""
    units, found = multiprocessors(product.device), dict[int, int]()
    for waves in range(_MOST_WAVES + 1 if product.k >= _LEAST_SPLIT_SUM and not tile.residents else 1):
        found.setdefault(product.split_among(tile, min(waves * units, _MOST_PARTS), 2), waves)
    return found


def work_of(product: Product, tile: MatmulTile, splits: int) -> Work:
    matrices, m, n, k, device = product
    load = product.tiles(tile) * splits / multiprocessors(device)
    registers = tile.m * tile.n + 50 * 32 * tile.warps
    at_once = tile.residents or max(min(tile.fitting(device), 2**16 // registers), 1)
    turns = (1 - _SHARED_LOAD) * math.ceil(load) + _SHARED_LOAD * load
    memory_us = 2 * matrices * (m * k + k * n + m * n) / _BYTES_A_US
    adding_us = _SPLIT_US + splits * matrices * m * n * _US_FOR_A_PART if splits > 1 else 0.0
    return Work(cdiv(k, tile.k * splits), turns, math.ceil(load / at_once), memory_us, adding_us)


def estimate_us(work: Work, pace: Pace) -> float:
    """The slowest of three limits counts most: the busiest multiprocessor, its programs' latency, and memory."""
    busy = work.turns * (work.steps * pace.step + pace.store)
    latency = work.waves * (work.steps * pace.lone_step + pace.lone_store)
    return pace.start + (busy**3 + latency**3 + work.memory_us**3) ** (1 / 3) + work.adding_us


def tunable(
    name: str, by_rule: Schedule, product: Product, itemsize: int, *kernels: str, allowed: TileFilter = bool
) -> Schedule:
    """The rule's schedule, unless `tune` or its table picks another."""
    if not choices.ACTIVE.pins:
        return by_rule
    options = [({"rule": 1}, by_rule), *_options(product, itemsize, kernels)]
    settings, schedules = zip(*(one for one in options if allowed(one[1].tile)), strict=True)
    return schedules[choices.choose(name, list(settings))]


def _options(product: Product, itemsize: int, kernels: Iterable[str]) -> Iterator[tuple[Setting, Schedule]]:
    """A setting has `waves`, which suit other sizes better than a count of splits."""
    for kernel in kernels:
        tiles = itertools.starmap(MatmulTile, PACES[kernel]) if kernel == MAPPED else _tiles_for(product, itemsize)
        for tile in tiles:
            for splits, waves in splits_of(product, tile).items():
                setting = tile._asdict() | {"mapped": int(kernel == MAPPED), "waves": waves}
                yield setting, Schedule(tile, splits, kernel == MAPPED)


def _tiles_for(product: Product, itemsize: int) -> Iterable[MatmulTile]:
    """None is much larger than the product. A tile of f32 has no tensor cores, and takes long to build if large."""
    most = 128 * 256 if itemsize == 2 else 64 * 128
    for m, n, (k, stages) in itertools.product(_SIDES, _SIDES, _PIPELINES):
        tile = MatmulTile(m, n, k, stages, 8 if m * n >= most // 2 else 4 if m * n > 1024 else 2)
        is_small = m <= side_for(product.m, 256) and n <= side_for(product.n, 256) and k <= max(2 * product.k - 1, 32)
        if is_small and m * n <= most and tile.fitting(product.device, itemsize):
            yield tile


@triton.jit
def tile_at(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """A tile's matrix in the batch, and how far down and across it lies there."""
    GROUP: tl.constexpr = 8  # Rows of tiles that run together, so that they share columns of the right factor in L2.
    matrix, place = index // (down * across), index % (down * across)
    top, in_group = place // (GROUP * across) * GROUP, place % (GROUP * across)
    height = tl.minimum(down - top, GROUP)
    return matrix, top + in_group % height, in_group // height
