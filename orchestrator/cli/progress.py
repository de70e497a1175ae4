"""Progress on stderr: a live bar on a terminal, and a plain line now and then anywhere else."""

import sys
import time
from collections import Counter
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from orchestrator.analysis.formatting import counted, printable
from orchestrator.lake.store import redact
from orchestrator.records import FAILURES

_LINE_EVERY_S = 10.0


class Messages:
    """Shows messages and no progress, for a command that runs many short sweeps."""

    def tell(self, message: str) -> None:
        print(printable(redact(message)), file=sys.stderr, flush=True)

    def start(self, run_id: str, total: int, statuses: Counter[str], pool: str, noun: str = "case") -> None:
        pass

    def update(self, statuses: Counter[str], left_s: float | None) -> None:
        pass

    def close(self) -> None:
        pass


class Display(Messages):
    def __init__(self) -> None:
        self._bar: Progress | None = None

    def start(self, run_id: str, total: int, statuses: Counter[str], pool: str, noun: str = "case") -> None:
        self._total, self._last_line, self._printed = total, "", time.monotonic()
        missing = f"{total - statuses.total():,} of " if statuses.total() else ""
        print(f"Run {run_id}: {missing}{counted(total, noun)} on {pool}", file=sys.stderr, flush=True)
        if sys.stderr.isatty():
            columns = BarColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(self._line(statuses, None), total=total)
            self._bar.start()

    def update(self, statuses: Counter[str], left_s: float | None) -> None:
        if self._bar:
            self._bar.update(self._task, completed=statuses.total(), description=self._line(statuses, left_s))
        elif time.monotonic() - self._printed > _LINE_EVERY_S or statuses.total() == self._total:
            self._printed = time.monotonic()
            line = self._line(statuses, left_s)
            if line != self._last_line or statuses.total() < self._total:  # A triage can outlast the last case.
                print(line, file=sys.stderr, flush=True)
            self._last_line = line

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _line(self, statuses: Counter[str], left_s: float | None) -> str:
        done = statuses.total()
        line = f"{done:,}/{self._total:,} done, {sum(statuses[status] for status in FAILURES):,} failed"
        if left_s is not None:
            line += f", about {timedelta(seconds=round(left_s))} left"
        return line
