"""Removes runs. One file that lists them is published first: from that moment readers see none of their rows."""

import json
from collections.abc import Collection

from orchestrator.lake.event_index import read_index, write_index
from orchestrator.lake.lease import Lease
from orchestrator.lake.parts import PRUNED, Catalog
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store


def remove_runs(store: Store, run_ids: Collection[str], lease: Lease) -> None:
    """Also deletes what an earlier call left when it was killed. `lease` is the lake's lease for upkeep."""
    catalog = Catalog(store)
    if not (removed := sorted({*run_ids, *catalog.pruned})):
        return
    lease.renew()
    store.write(PRUNED, json.dumps(removed).encode())
    # Events go first, so that a tool that knows nothing of the list stops offering a run before it loses rows.
    tables = sorted(SCHEMAS, key=lambda table: table != "runs")
    for run_id in removed:
        lease.renew()
        for table in tables:
            for part in catalog.of_table(table).get(run_id, []):
                store.delete(part.path)
        Lease(store, run_id).discard()
    write_index(store, {part: events for part, events in read_index(store).items() if part.run_id not in removed})
    store.delete(PRUNED)
    store.tidy()
