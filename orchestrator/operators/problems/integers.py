"""What a user can say of an integer argument, in `integers=`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal

from orchestrator.errors import UserError


@dataclass(frozen=True)
class _Checked:
    def __post_init__(self) -> None:
        for name, value in ((one.name, getattr(self, one.name)) for one in fields(self)):
            least = int(name in ("size", "multiple_of"))
            if name == "distinct":
                wanted, is_valid = "False, True or 'rows'", value in (False, True, "rows")
            elif name == "sentinel":
                wanted, is_valid = "an integer", value is None or type(value) is int
            else:
                wanted = f"an integer of at least {least}"
                is_valid = value >= least if type(value) is int else value is None and name in ("total", "max")
            if not is_valid:
                raise UserError(f"{type(self).__name__} has {name}={value!r}, and that must be {wanted}.")


@dataclass(frozen=True)
class Offsets(_Checked):
    """Running sums from 0 to `total`, as `cu_seqlens` are. The other fields limit the length of each sequence."""

    total: int
    min: int = 0
    max: int | None = None
    multiple_of: int = 1


@dataclass(frozen=True)
class Counts(_Checked):
    """Counts or lengths from `min` to `max`. With `total`, they add up to that."""

    total: int | None = None
    min: int = 0
    max: int | None = None
    multiple_of: int = 1


@dataclass(frozen=True)
class Indices(_Checked):
    """Values in `range(size)`, or the `sentinel`. `distinct="rows"` allows no repeat along the last dimension."""

    size: int
    distinct: bool | Literal["rows"] = False
    sentinel: int | None = None


IntegerTypes = Mapping[str, Offsets | Counts | Indices | None]  # By argument. None keeps the user's own values.
