"""Keeps speedups that are flagged `noisy` out of summaries. The lake has them, with their intervals."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.lake.reader import Reader
from orchestrator.records import Flag


def read_usable(reader: Reader, run_ids: list[str], columns: Sequence[str]) -> pa.Table:
    """These columns of the runs' measurements, and `flags`. A noisy row has no speedups, as if it was not timed."""
    table = reader.read("measurements", run_ids, list(dict.fromkeys([*columns, "flags"])))
    is_noisy = noisy_rows(table)
    for at, name in enumerate(table.column_names):
        if "speedup" in name:
            table = table.set_column(at, name, pc.if_else(is_noisy, None, table[name]))
    return table


def noisy_rows(table: pa.Table) -> pa.Array:
    """Says of each row whether it is flagged `noisy`."""
    flags = table["flags"].combine_chunks()
    flagged = pc.list_parent_indices(flags).filter(pc.equal(pc.list_flatten(flags), str(Flag.NOISY)))
    return pc.is_in(pa.array(np.arange(len(table))), flagged)
