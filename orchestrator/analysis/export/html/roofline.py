"""How near each case comes to the rates that the run measured on its GPU."""

from orchestrator.analysis.export.html.plot import BLUE, GREY, INK, Axis, Marks, Plot, rounded
from orchestrator.analysis.export.html.table import Fields
from orchestrator.analysis.roofline import Roofline

_SIDES = {"eager": ("reference_us", GREY), "candidate": ("candidate_us", BLUE)}
_NO_ROOF = " This run measured no roof."


def plots(roof: Roofline | None, timed: list[Fields]) -> list[Plot]:
    """Only products, convolutions and attention have a FLOP count, so the rest are set against the copy rate alone."""
    memory = [row for row in timed if row["bytes"] and not row["flops"]]
    compute = [row for row in timed if row["bytes"] and row["flops"]]
    return ([_memory(memory, roof)] if memory else []) + ([_compute(compute, roof)] if compute else [])


def _memory(rows: list[Fields], roof: Roofline | None) -> Plot:
    moved = rounded(row["bytes"] for row in rows)
    marks = _both_sides(rows, moved, "bytes", 1e3)
    caption = f"The cases with no FLOP count: {len(rows):,}. Small ones are bound by latency."
    if roof:
        rate = roof.copy_gb_per_s
        marks.append(
            Marks("guide", f"copy bandwidth, {rate:,.0f} GB/s", INK, [min(moved) / 2, max(moved) * 2], [rate] * 2)
        )
    caption += " The line is the measured bandwidth of a copy, which a case can exceed." if roof else _NO_ROOF
    axes = Axis("bytes read and written", "size", log=True), Axis("GB/s", log=True)
    return Plot("Memory-bound cases", caption, *axes, {"": marks})


def _compute(rows: list[Fields], roof: Roofline | None) -> Plot:
    intensity = rounded(row["flops"] / row["bytes"] for row in rows)
    marks = _both_sides(rows, intensity, "flops", 1e6)
    caption = f"The cases with a FLOP count: {len(rows):,}."
    if roof:
        copy, matmul = roof.copy_gb_per_s, roof.matmul_tflops
        ridge = matmul * 1e3 / copy
        left, right = min(*intensity, ridge) / 2, max(*intensity, ridge) * 2
        name = f"roof, {copy:,.0f} GB/s and {matmul:,.0f} TFLOP/s"
        marks.append(Marks("guide", name, INK, [left, ridge, right], [left * copy / 1e3, matmul, matmul]))
    caption += " The flat roof is the measured f16 matmul rate, which f32 cannot reach." if roof else _NO_ROOF
    axes = Axis("arithmetic intensity, FLOPs per byte", log=True), Axis("TFLOP/s", log=True)
    return Plot("Matmuls, convolutions and attention", caption, *axes, {"": marks})


def _both_sides(rows: list[Fields], x: list[float], work: str, unit: float) -> list[Marks]:
    cases = [row["at"] for row in rows]
    return [
        Marks("dots", side, colour, x, rounded(row[work] / row[time] / unit for row in rows), cases)
        for side, (time, colour) in _SIDES.items()
    ]
