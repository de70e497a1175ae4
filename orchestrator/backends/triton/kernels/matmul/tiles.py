"""Chooses how a product is divided among programs."""

import math

import torch

from orchestrator.backends.triton.kernels.matmul.factors import FULL_ALIGNMENT, Factor
from orchestrator.backends.triton.lib.common import INTERPRETED, multiprocessors
from orchestrator.backends.triton.lib.product_tiles import (
    MAPPED,
    MatmulTile,
    Product,
    Schedule,
    TileFilter,
    quickest,
    side_for,
    tunable,
)


def product_of(a: Factor, b: Factor) -> Product:
    (batches, m, k), n = a.tensor.shape, b.tensor.shape[2]
    return Product(batches, m, n, k, a.tensor.device)


def worth_padding(factor: Factor, product: Product) -> bool:
    """A copy pays where the tiles can then be large, and each element is read by several."""
    sizes = product.m, product.n, product.k
    return factor.align < FULL_ALIGNMENT and min(sizes) >= 128 and (math.prod(sizes) >= 2**29 or INTERPRETED)


def schedule_for(name: str, a: Factor, b: Factor, mappable: bool) -> Schedule:
    product, is_aligned = product_of(a, b), min(a.align, b.align) == FULL_ALIGNMENT
    kernels = ["matmul", MAPPED] if mappable else ["matmul"]
    if mappable and product.matrices > 1 and not a.strides[0]:
        kernels = [MAPPED]  # Plain tiles repeat the left factor's last row, and would all wait for its cache line.
    if INTERPRETED:
        by_rule = _for_the_interpreter(product, mappable, 80 if mappable else 64)
    elif not is_aligned or product.k <= 32 or a.tensor.dtype is torch.float32:
        by_rule = _with_small_tiles(product, a, b)
    else:
        by_rule = quickest(product, *kernels)
    return tunable(name, by_rule, product, a.tensor.itemsize, *kernels)


def mapped_schedule(name: str, product: Product, allowed: TileFilter) -> Schedule:
    """For factors that only tensor maps can read."""
    by_rule = _for_the_interpreter(product, True, 64) if INTERPRETED else quickest(product, MAPPED, allowed=allowed)
    return tunable(name, by_rule, product, 2, MAPPED, allowed=allowed)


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


def _for_the_interpreter(product: Product, mappable: bool, width: int) -> Schedule:
    tile = MatmulTile(64, width, 64, 1, 4, residents=int(mappable and product.matrices > 2))
    return Schedule(tile, 1 if tile.residents else product.split_among(tile, 4, 16), mappable)
