"""Rows on their way from the workers to the lake. A few wait here, for as long as a triage could overrule them."""

from collections import Counter
from collections.abc import Callable, Set

import pyarrow as pa


class RowBuffer:
    def __init__(self, store: Callable[[pa.Table], None], statuses: Counter[str]) -> None:
        self.statuses = statuses  # Of the run's rows, stored or waiting.
        self._store = store
        self._waiting: dict[str, pa.Table] = {}  # One row each, by case id.

    def add(self, table: pa.Table, withheld: Set[str]) -> None:
        """A row takes the place of one that waits for the same case."""
        self.statuses.update(table["status"].to_pylist())
        start = 0
        for at, case_id in enumerate(table["case_id"].to_pylist()):
            self._forget(case_id)
            if case_id in withheld:
                self._waiting[case_id] = table.slice(at, 1)
                self._store(table.slice(start, at - start))
                start = at + 1
        self._store(table.slice(start))

    def release(self, withheld: Set[str]) -> None:
        for case_id in self._waiting.keys() - withheld:
            self._store(self._waiting.pop(case_id))

    def close(self, undecided: Set[str]) -> None:
        """Stores all that waits, but for the cases that a resumed run has to take up again."""
        for case_id in undecided:
            self._forget(case_id)
        self.release(set())

    def _forget(self, case_id: str) -> None:
        if case_id in self._waiting:
            self.statuses -= Counter(self._waiting.pop(case_id)["status"].to_pylist())
