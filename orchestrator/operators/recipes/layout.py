"""Operators that move, view or create tensors."""

import torch
from torch import Tensor

from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.recipes.pointwise import signed
from orchestrator.operators.rules import IGNORING, MOVES, Check, always, define


def _convert(draw: Draw) -> None:
    source = draw.call.get("src") if "src" in draw.call else draw["self"]
    dtype = draw["self"].dtype if "src" in draw.call else draw["dtype"]
    if not (isinstance(source, Tensor) and dtype):
        signed(draw)
        return
    whole = not (dtype.is_floating_point or dtype.is_complex)
    if whole and source.is_floating_point() and dtype is not torch.bool:  # NaN, or out of range, converts to anything
        limit = min(torch.iinfo(dtype).max, torch.finfo(source.dtype).max, 2**40) / 2
        reach = limit if draw.round is Round.LARGE else min(limit, 100)
        draw.uniform(source, -reach if dtype.is_signed else 0, reach)
    signed(draw)
    draw.spoil("self")
    if whole:
        draw.plant(source, [0, 0, 0.5, 1])
    elif draw.round is Round.LARGE:
        draw.plant(source, [1e5, -1e5])  # past f16


def _fill(draw: Draw) -> None:
    """The value has to fit the destination."""
    draw.normal("value", std=1 if draw.round is Round.ORDINARY else 100 * draw.reach)
    self_unread(draw)


def self_unread(draw: Draw) -> None:
    """For operators that take only a shape from `self`, or only write it."""
    signed(draw)
    draw.spoil("self")


def _triangle(draw: Draw) -> None:
    signed(draw)
    if draw.round is Round.IRRELEVANT:
        keep = torch.tril if draw.call.operator.base_name.startswith("tril") else torch.triu
        draw.spoil("self", ~keep(torch.ones_like(draw["self"], dtype=torch.bool), draw["diagonal"]))


def _probabilities(draw: Draw) -> None:
    for tensor in draw.unfilled():
        draw.uniform(tensor, 0.1, 0.9)


define("constant_pad_nd", Check.EXACT, signed, gathered=["self"], **MOVES)  # Negative padding crops.
define(
    "clone lift_fresh_copy cat stack repeat roll flip reflection_pad2d replication_pad2d "
    "slice_backward select_backward im2col "
    "pad reflection_pad1d reflection_pad3d replication_pad1d replication_pad3d pixel_shuffle pixel_unshuffle "
    "channel_shuffle rot90 tile diag_embed slice_scatter select_scatter diagonal_scatter",
    Check.EXACT,
    signed,
    **MOVES,
)
define("_to_copy", Check.EXACT, _convert, **MOVES)
define("tril triu", Check.EXACT, _triangle, rounds=IGNORING, **MOVES)
define("copy", Check.EXACT, _convert, rounds=IGNORING, unread=["self"], **MOVES)
define("fill", Check.EXACT, _fill, rounds=IGNORING, unread=["self"])
define("col2im unfold_backward", Check.SUMMED, signed, large=64)
define(
    "reflection_pad2d_backward replication_pad2d_backward avg_pool2d_backward _adaptive_avg_pool2d_backward",
    Check.SUMMED,
    self_unread,
    large=64,
    rounds=IGNORING,
    unread=["self"],
)
define(
    "_unsafe_view view as_strided unsqueeze squeeze unbind split split_with_sizes t transpose permute expand slice "
    "select alias detach",
    Check.EXACT,
    signed,
    rounds=always(),
    unread=["self"],
)
define(
    "new_zeros new_ones new_full zeros_like ones_like full_like zero",
    Check.EXACT,
    self_unread,
    rounds=always(Round.IRRELEVANT),
    unread=["self"],
)
define(
    "new_empty new_empty_strided empty empty_like empty_strided",
    Check.UNINITIALISED,
    signed,
    rounds=always(),
    unread=["self"],
)
define("bernoulli", Check.RANDOM, _probabilities, rounds=always())
