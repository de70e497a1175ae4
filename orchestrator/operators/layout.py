"""Operators that move, view or create tensors."""

import torch
from torch import Tensor

from orchestrator.operators.draw import Draw, Round
from orchestrator.operators.pointwise import signed
from orchestrator.operators.rules import NON_FINITE, Check, define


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
    if whole:
        draw.plant(source, [0, 0, 0.5, 1])
    elif draw.round is Round.LARGE:
        draw.plant(source, [1e5, -1e5])  # past f16


def _fill(draw: Draw) -> None:
    """The value has to fit the destination."""
    draw.normal("value", std=1 if draw.round is Round.ORDINARY else 100)
    signed(draw)


def _probabilities(draw: Draw) -> None:
    for tensor in draw.unfilled():
        draw.uniform(tensor, 0.1, 0.9)


_MOVES = {"large": 4096.0, "specials": NON_FINITE}
define(
    "clone lift_fresh_copy cat stack repeat roll flip tril triu constant_pad_nd reflection_pad2d replication_pad2d "
    "slice_backward select_backward im2col",
    Check.EXACT,
    signed,
    **_MOVES,
)
define("_to_copy", Check.EXACT, _convert, **_MOVES)
define("copy", Check.EXACT, _convert, unread=["self"], **_MOVES)
define("fill", Check.EXACT, _fill, unread=["self"])
define("col2im unfold_backward", Check.SUMMED, signed, large=64)
define("reflection_pad2d_backward replication_pad2d_backward", Check.SUMMED, signed, large=64, unread=["self"])
define(
    "_unsafe_view view as_strided unsqueeze squeeze unbind split split_with_sizes t transpose permute expand slice "
    "select alias detach",
    Check.EXACT,
    signed,
    unread=["self"],
)
define("new_zeros new_ones new_full zeros_like ones_like full_like zero", Check.EXACT, signed, unread=["self"])
define("new_empty new_empty_strided empty empty_like empty_strided", Check.UNINITIALISED, signed, unread=["self"])
define("bernoulli", Check.RANDOM, _probabilities)
