"""Figures that only the templates write. The rest are in analysis/formatting.py."""

from datetime import UTC, datetime


def whole(count: float) -> str:
    return f"{count:,.0f}"


def moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
