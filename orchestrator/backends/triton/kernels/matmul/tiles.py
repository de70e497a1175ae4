"""Chooses how a product is divided among programs."""

import math

import torch

from orchestrator.backends.triton.kernels.matmul.factors import FULL_ALIGNMENT, Factor
from orchestrator.backends.triton.lib.common import INTERPRETED, architecture, multiprocessors
from orchestrator.backends.triton.lib.product_tiles import (
    MatmulTile,
    Pace,
    Product,
    Schedule,
    quickest,
    side_for,
    tunable,
)

# Fitted on an H100, to the times of each tile on the products of half of the corpus's models.
_PACES = {
    MatmulTile(32, 32, 128, 4, 4): Pace(1.80, 0.25, 0.33, 0.37),
    MatmulTile(32, 64, 64, 4, 4): Pace(1.96, 0.16, 0.30, 0.30),
    MatmulTile(128, 32, 64, 3, 4): Pace(1.81, 0.21, 0.54, 0.40),
    MatmulTile(64, 64, 32, 3, 4): Pace(1.98, 0.09, 0.28, 0.34),
    MatmulTile(64, 64, 64, 4, 4): Pace(1.86, 0.14, 0.56, 0.25),
    MatmulTile(64, 64, 64, 6, 4): Pace(1.77, 0.13, 0.84, 0.16),
    MatmulTile(64, 128, 64, 4, 4): Pace(1.77, 0.22, 1.05, 0.26),
    MatmulTile(128, 128, 64, 3, 8): Pace(2.02, 0.36, 1.48, 0.40),
    MatmulTile(128, 256, 64, 4, 8): Pace(1.50, 0.67, 3.53, 0.00),
}
_MAPPED_PACES = {
    MatmulTile(64, 64, 64, 4, 4): Pace(2.16, 0.13, 0.54, 0.24),
    MatmulTile(128, 128, 64, 5, 8): Pace(1.56, 0.31, 2.98, 0.00),
    MatmulTile(128, 256, 64, 4, 8): Pace(1.60, 0.61, 3.94, 0.00),
    MatmulTile(128, 64, 64, 4, 4, residents=2): Pace(2.40, 0.25, 0.25, 0.33),
    MatmulTile(128, 128, 64, 3, 4, residents=2): Pace(1.83, 0.37, 0.63, 1.13),
}
_MIN_MAPPED_US = 8.0  # A shorter kernel would gain less than the host takes to make its maps.


def product_of(a: Factor, b: Factor) -> Product:
    (batches, m, k), n = a.tensor.shape, b.tensor.shape[2]
    return Product(batches, m, n, k, a.tensor.device)


def worth_padding(factor: Factor, product: Product) -> bool:
    """A copy pays where the tiles can then be large, and each element is read by several."""
    sizes = product.m, product.n, product.k
    return factor.align < FULL_ALIGNMENT and min(sizes) >= 128 and (math.prod(sizes) >= 2**29 or INTERPRETED)


def schedule_for(a: Factor, b: Factor, mappable: bool) -> Schedule:
    product = product_of(a, b)
    mapped_tiles = _MAPPED_PACES if mappable and architecture(product.device) == 90 else ()
    return tunable("product", _by_rule(product, a, b, mappable), product, a.tensor.itemsize, mapped_tiles)


def _by_rule(product: Product, a: Factor, b: Factor, mappable: bool) -> Schedule:
    if INTERPRETED:
        return _for_the_interpreter(product, mappable)
    if min(a.align, b.align) < FULL_ALIGNMENT or product.k <= 32 or a.tensor.dtype is torch.float32:
        return _with_small_tiles(product, a, b)
    best = quickest(product, _PACES)
    if mappable and architecture(product.device) == 90 and best.estimate_us >= _MIN_MAPPED_US:
        mapped = quickest(product, _MAPPED_PACES)
        if mapped.estimate_us < best.estimate_us:
            return Schedule(mapped.tile, mapped.splits, mapped=True)
    return Schedule(best.tile, best.splits)


def _with_small_tiles(product: Product, a: Factor, b: Factor) -> Schedule:
    """Narrow loads, or a short sum, leave a program waiting for memory. Many small ones hide each other's waits."""
    m, n, units = side_for(product.m, 64), side_for(product.n, 64), multiprocessors(product.device)
    warps = 4 if m * n > 1024 else 2
    if product.k <= 32 or a.tensor.dtype is torch.float32:
        tile = MatmulTile(m, n, side_for(product.k, 32), 2, warps)
    elif max(a.align, b.align) < FULL_ALIGNMENT and product.m > 64 and product.matrices >= units:
        tile = MatmulTile(128, n, 32, 3, 4)
    else:
        tile = MatmulTile(m, n, 64, 3, warps)
    return Schedule(tile, product.split_among(tile, 2 * units, 2) if product.k >= 512 else 1)


def _for_the_interpreter(product: Product, mappable: bool) -> Schedule:
    tile = MatmulTile(64, 64, 64, 1, 4, residents=int(mappable and product.matrices > 1))
    return Schedule(tile, 1 if tile.residents else product.split_among(tile, 4, 16), mappable)
