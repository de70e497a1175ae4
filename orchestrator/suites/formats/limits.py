"""How large a suite may be."""

from dataclasses import dataclass

from orchestrator.suites.formats.columns import FormatError

# The corpus has 23,513 rows, in 3 MB.
MAX_BYTES = 128 << 20
MAX_ROWS = 1_000_000
MAX_FILES = 100_000
MAX_LINE_BYTES = 1 << 20
MAX_MEMORY = 1 << 30  # for the child process that parses Parquet, Arrow and large JSON
# A trace is streamed, so only its distinct calls count towards the limits above.
MAX_TRACE_EVENTS = 50_000_000  # operator calls and kernels in one trace, at about 100 bytes of memory each
MAX_DISTINCT_EVENTS = 200_000  # by name and arguments; a training step has a few hundred
MAX_TRACE_EVENT_BYTES = 16 << 20


class TooLarge(FormatError):
    """The suite as a whole is past a limit, so there is no use in reading its other files."""


@dataclass
class Budget:
    """What the files of one suite have come to so far."""

    size: int = 0
    rows: int = 0

    def require_room(self, size: int = 0, rows: int = 0) -> None:
        if self.size + size > MAX_BYTES:
            raise TooLarge(f"it takes the suite past the limit of {MAX_BYTES >> 20} MB, once expanded")
        if self.rows + rows > MAX_ROWS:
            raise TooLarge(f"it takes the suite past the limit of {MAX_ROWS:,} rows or lines")

    def spend(self, size: int = 0, rows: int = 0) -> None:
        self.require_room(size, rows)
        self.size += size
        self.rows += rows
