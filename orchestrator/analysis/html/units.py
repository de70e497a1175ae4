"""Figures that only the pages write. The rest are in analysis/words.py."""

from datetime import UTC, datetime


def whole(count: float) -> str:
    return f"{count:,.0f}"


def nonzero(count: float) -> str:
    return whole(count) if count else ""


def amount(value: float) -> str:
    """At least three significant digits, down to 0.1."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def plain(value: float) -> str:
    return whole(value) if value >= 1000 else f"{value:g}"


def change(ratio: float) -> str:
    return f"{round(100 * (ratio - 1), 1):+,g}%" if abs(ratio - 1) > 1e-6 else "0%"


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def duration(microseconds: float) -> str:
    return _scaled(microseconds, ("µs", "ms", "s"))


def moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _scaled(value: float, names: tuple[str, ...]) -> str:
    power = sum(value >= 1000**step for step in range(1, len(names)))
    return f"{plain(value / 1000**power)} {names[power]}"
