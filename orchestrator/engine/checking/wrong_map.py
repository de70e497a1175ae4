"""Says in words, and draws, which elements of an output are wrong. Where they lie often names the bug."""

import math

import torch
from torch import Tensor

from orchestrator.engine.checking.verdict import WrongOutput

_HEIGHT, _WIDTH = 12, 64  # The most cells that a drawing has.
_MAX_RANGES = 4


def describe_wrong_output(wrong: WrongOutput) -> str:
    mask = wrong.mask()
    lines = [f"{wrong.label} {list(mask.shape)}: {pattern_of(mask)}"]
    lines += [f"  {name}: {_ranges(_along(mask, dim))}" for dim, name in enumerate(_dimension_names(mask.dim()))]
    if wrong.got.is_floating_point() and wrong.got[mask].isnan().all():
        lines.append("  Every wrong element is NaN. Memory that a kernel allocates holds NaN until it is written.")
    return "\n".join([*lines, *_drawing(mask)])


def pattern_of(mask: Tensor) -> str:
    count, total = int(mask.count_nonzero()), mask.numel()
    if count == total:
        return "wrong everywhere"
    flat = mask.flatten()
    first, last = _ends(flat)
    if count == 1:
        return "one element is wrong" + (", the last" if last == total - 1 else ", the first" if not first else "")
    if count == last - first + 1 and last == total - 1:
        return f"the tail is wrong: the last {count:,} elements"
    if count == last - first + 1 and not first:
        return f"the head is wrong: the first {count:,} elements"
    spans = [_ends(_along(mask, dim)) for dim in range(mask.dim())]
    partial = [dim for dim, (low, high) in enumerate(spans) if high - low + 1 < mask.shape[dim]]
    # Some elements of a wrong region are right by luck, so a region need only be mostly wrong.
    dense = count > 0.3 * math.prod(high - low + 1 for low, high in spans) and _has_no_holes(mask, spans)
    if dense and len(partial) == 1 and spans[partial[0]][1] >= mask.shape[partial[0]] - 1:
        unit = _dimension_names(mask.dim())[partial[0]]
        return f"the tail is wrong: {unit} from {spans[partial[0]][0]:,} on"
    if dense and partial:
        return "one block is wrong"
    return f"wrong {'nearly everywhere' if count > 0.9 * total else 'in scattered places'}: {count / total:.1%} of it"


def _has_no_holes(mask: Tensor, spans: list[tuple[int, int]]) -> bool:
    along = (_along(mask, dim)[low : high + 1] for dim, (low, high) in enumerate(spans))
    return all(line.float().mean() > 0.9 for line in along)


def _along(mask: Tensor, dim: int) -> Tensor:
    """For each index of a dimension, whether any element there is wrong."""
    return mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1)


def _ends(line: Tensor) -> tuple[int, int]:
    as_bytes = line.to(torch.uint8)
    return int(as_bytes.argmax()), len(line) - 1 - int(as_bytes.flip(0).argmax())


def _dimension_names(rank: int) -> list[str]:
    return ["elements"] if rank == 1 else [*(f"dimension {dim}" for dim in range(rank - 2)), "rows", "columns"][:rank]


def _ranges(line: Tensor) -> str:
    if line.all():
        return f"all {len(line):,}"
    border = line.new_zeros(1)
    edges = torch.cat([border, line, border]).diff().nonzero().flatten()
    starts, stops = edges[::2], edges[1::2]
    shown = zip(starts[:_MAX_RANGES].tolist(), stops[:_MAX_RANGES].tolist(), strict=True)
    text = ", ".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in shown)
    if len(starts) > _MAX_RANGES:
        steps = starts.diff().unique()
        text += f", and so on every {int(steps[0])}" if len(steps) == 1 else ", ..."
    return f"{text} ({int(line.count_nonzero()):,} of {len(line):,})"


def _drawing(mask: Tensor) -> list[str]:
    """The last dimension runs across, and all the others down."""
    if mask.numel() < 2 or mask.all():
        return []
    grid = mask.reshape(-1, mask.shape[-1])
    down, across = math.ceil(grid.shape[0] / _HEIGHT), math.ceil(grid.shape[1] / _WIDTH)
    lines = []
    for at, band in enumerate(grid.split(down)):
        cells = ("#" if cell.all() else "+" if cell.any() else "." for cell in band.split(across, 1))
        lines.append(f"  {at * down:>9,} {''.join(cells)}")
    return [*lines, f"  Each cell is {down:,} x {across:,} elements: # all wrong, + some, . none."]
