"""A copy of the compacted runs' events in one file, which saves opening a file for each run.

It is never the truth. A run is taken from it only while that run's one part still has the name and size that it noted.
"""

from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.lake.parts import Part
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store
from orchestrator.lake.writer import as_parquet

INDEX = ".index/runs"
Events = list[dict[str, Any]]  # one run's rows of the table `runs`, oldest first

_SCHEMA = SCHEMAS["runs"].append(pa.field("part", pa.string())).append(pa.field("part_bytes", pa.int64()))


def sized(store: Store, part: Part) -> Part:
    """The part as the index knows it. The listing of a disk has no sizes."""
    return part._replace(size=part.size or store.size(part.path))


def read_index(store: Store) -> dict[Part, Events]:
    """Empty if it is missing or damaged, or lacks a column that has been added since it was written."""
    try:
        rows = pq.ParquetFile(store.read(INDEX), page_checksum_verification=True).read().select(_SCHEMA.names)
    except (pa.ArrowException, OSError, KeyError):
        return {}
    found = defaultdict(list)
    for row in rows.to_pylist():
        found[Part(row.pop("part"), row["run_id"], row.pop("part_bytes"))].append(row)
    return dict(found)


def write_index(store: Store, events: dict[Part, Events]) -> None:
    rows = [
        event | {"part": part.path, "part_bytes": sized(store, part).size}
        for part, found in events.items()
        for event in found
    ]
    if rows:
        store.write(INDEX, as_parquet(pa.Table.from_pylist(rows, _SCHEMA)))
    else:
        store.delete(INDEX)
