"""Chooses how a product is divided among programs."""

from dataclasses import dataclass

import torch

from orchestrator.backends.triton.common import INTERPRETED, architecture, multiprocessors
from orchestrator.backends.triton.matmul.factors import FULL_ALIGNMENT, Factor
from orchestrator.backends.triton.product_tiles import Pace, Product, Tile, quickest, side_for

_PACES = {
    Tile(16, 32, 256, 4, 2): Pace(1.86, 0.31, 0.48, 0.68),
    Tile(32, 32, 128, 4, 4): Pace(1.99, 0.23, 0.39, 0.35),
    Tile(64, 32, 128, 5, 4): Pace(1.05, 0.28, 1.55, 0.0),
    Tile(64, 64, 128, 4, 4): Pace(1.05, 0.34, 1.84, 0.0),
    Tile(64, 64, 64, 4, 4): Pace(1.84, 0.15, 0.61, 0.25),
    Tile(64, 128, 64, 4, 4): Pace(1.71, 0.22, 1.10, 0.26),
    Tile(128, 64, 64, 4, 4): Pace(1.85, 0.24, 1.15, 0.25),
    Tile(128, 128, 64, 3, 8): Pace(1.93, 0.34, 1.73, 0.40),
    Tile(128, 256, 64, 4, 8): Pace(0.82, 0.65, 4.11, 0.0),
}
_MAPPED_PACES = {
    Tile(64, 64, 64, 4, 4): Pace(2.16, 0.14, 0.55, 0.26),
    Tile(64, 128, 64, 4, 4): Pace(2.03, 0.20, 1.01, 0.27),
    Tile(128, 128, 64, 3, 4): Pace(2.13, 0.30, 1.54, 0.43),
    Tile(128, 128, 64, 5, 8): Pace(1.29, 0.32, 2.97, 0.0),
    Tile(128, 256, 64, 4, 8): Pace(1.01, 0.61, 4.14, 0.0),
    Tile(128, 64, 64, 4, 4, residents=2): Pace(2.35, 0.26, 0.36, 0.49),
    Tile(128, 128, 64, 3, 4, residents=2): Pace(2.39, 0.34, 0.87, 0.0),
    Tile(128, 256, 64, 4, 8, residents=1): Pace(2.94, 0.64, 1.95, 0.0),
}
_LEAST_MAPPED_US = 10.0  # A shorter kernel would gain less than the host takes to make its maps.


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    splits: int
    mapped: bool = False


def product_of(a: Factor, b: Factor) -> Product:
    (batches, m, k), n = a.tensor.shape, b.tensor.shape[2]
    return Product(batches, m, n, k, a.tensor.device)


def worth_padding(factor: Factor, product: Product) -> bool:
    """A copy pays where the tiles can then be large, and each element is read by several."""
    return factor.align < FULL_ALIGNMENT and min(product.m, product.n) >= 256 and product.k >= 128


def schedule_for(a: Factor, b: Factor, mappable: bool) -> Schedule:
    product = product_of(a, b)
    if INTERPRETED:
        return _for_the_interpreter(product, mappable)
    if min(a.align, b.align) < FULL_ALIGNMENT or product.k <= 32 or a.tensor.dtype is torch.float32:
        return _with_small_tiles(product, a, b)
    best = quickest(product, _PACES)
    if mappable and architecture(product.device) == 90 and best.estimate_us >= _LEAST_MAPPED_US:
        mapped = quickest(product, _MAPPED_PACES)
        if mapped.estimate_us < best.estimate_us:
            return Schedule(mapped.tile, mapped.splits, mapped=True)
    return Schedule(best.tile, best.splits)


def _with_small_tiles(product: Product, a: Factor, b: Factor) -> Schedule:
    """Narrow loads, or a short sum, leave a program waiting for memory. Many small ones hide each other's waits."""
    m, n, units = side_for(product.m, 64), side_for(product.n, 64), multiprocessors(product.device)
    warps = 4 if m * n > 1024 else 2
    if product.k <= 32 or a.tensor.dtype is torch.float32:
        tile = Tile(m, n, side_for(product.k, 32), 2, warps)
    elif max(a.align, b.align) < FULL_ALIGNMENT and product.m > 64 and product.matrices >= units:
        tile = Tile(128, n, 32, 3, 4)
    else:
        tile = Tile(m, n, 64, 3, warps)
    return Schedule(tile, product.split_among(tile, 2 * units, 2) if product.k >= 512 else 1)


def _for_the_interpreter(product: Product, mappable: bool) -> Schedule:
    tile = Tile(64, 64, 64, 1, 4, residents=int(mappable and product.matrices > 1))
    return Schedule(tile, 1 if tile.residents else product.split_among(tile, 4, 16), mappable)
