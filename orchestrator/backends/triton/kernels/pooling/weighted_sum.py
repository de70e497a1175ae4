"""One kernel for every result whose pixels are weighted sums over a rectangle of source pixels.

A pixel's weight is that of its row times that of its column, so an operator is a rule for one axis. A rule is a
Triton function of (position in the result, tap, axis). It gives the first source position that the sum reads, the
weight of the position `tap` after that one, and whether that position counts at all.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.backends.triton.kernels.pooling.images import (
    Division,
    PoolImage,
    Tiling,
    channels_for,
    moved,
    opened,
    own_tile,
    pixels,
    unrolling,
)
from orchestrator.backends.triton.launch.plan import enqueue
from orchestrator.backends.triton.lib.common import REGISTER_CAP, load


class Taps(NamedTuple):
    """One axis of a weighted sum."""

    most: int  # The most source positions that one position of the result reads.
    settings: tuple[Any, ...]  # For the rule.


class WeightedAxis(NamedTuple):
    """What a rule is told."""

    source_size: Any
    result_size: Any
    settings: Any


@triton.jit
def _weighted_sum(
    out: PoolImage, source: PoolImage, division: Division, vertical: tl.tuple, horizontal: tl.tuple, factor: tl.tensor,
    RULE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL_ROWS: tl.constexpr,
    UNROLL_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    result, image, tile = opened(out), opened(source), own_tile(division)
    total = tl.zeros(tile.row.shape, tl.float32)
    for down in tl.range(ROWS, loop_unroll_factor=UNROLL_ROWS):
        top, row_weight, row_counts = RULE(tile.row, down, WeightedAxis(image.height, result.height, vertical))
        for right in tl.range(COLUMNS, loop_unroll_factor=UNROLL_COLUMNS):
            left, column_weight, column_counts = RULE(
                tile.column, right, WeightedAxis(image.width, result.width, horizontal)
            )
            value = load(moved(pixels(image, tile, top, left), image, down, right), row_counts & column_counts)
            total += value * (row_weight * column_weight)
    tl.store(pixels(result, tile, tile.row, tile.column), total * factor)


def weighted_sum(out: Tensor, source: Tensor, rule: Any, rows: Taps, columns: Taps, factor: float = 1.0) -> Tensor:
    """Fills `out`, and returns it. `factor` multiplies every sum."""
    if out.numel():
        tiling = Tiling(out, source, most_channels=channels_for(rows.most * columns.most))
        enqueue(_weighted_sum, tiling.grid)(
            tiling.image(out), tiling.image(source), tiling.division, rows.settings, columns.settings, factor,
            rule, rows.most, columns.most, *unrolling(rows.most, columns.most), maxnreg=REGISTER_CAP,
        )  # fmt: skip
    return out
