"""Removes runs, in steps that need no room on the disk and can stop at any point.

Guards go beside the runs' parts, so that other tools fail and do not read part of a run. Then one empty file removes
all the guarded runs at once, for our readers. Then the parts are deleted, then the guards, and then that file.
"""

from collections.abc import Collection

from orchestrator.lake.event_index import INDEX, read_index, write_index
from orchestrator.lake.lease import Lease, claims
from orchestrator.lake.parts import GUARD_BYTES, PRUNE_GUARD, PRUNED, Catalog, Guard
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store

# A reader that finds a run's events still there knows that none of its other parts has been deleted.
_EVENTS_FIRST = sorted(SCHEMAS, key=lambda table: table != "runs")


def remove_runs(store: Store, run_ids: Collection[str], lease: Lease) -> None:
    """Also finishes what an earlier call left when it was killed. `lease` is the lake's lease for upkeep."""
    _finish(store, lease)
    if run_ids:
        try:
            _write_guards(store, Catalog(store), run_ids, lease)
            store.write(PRUNED, b"")
        finally:
            _finish(store, lease)
    store.tidy()


def _write_guards(store: Store, catalog: Catalog, run_ids: Collection[str], lease: Lease) -> list[Guard]:
    """Guard each table in which one of the runs has parts."""
    guards = [
        Guard(table, run_id, PRUNE_GUARD)
        for table in _EVENTS_FIRST
        for run_id in sorted(catalog.of_table(table).keys() & run_ids)
    ]
    for guard in guards:
        if not catalog.has_prune_guard(guard.table, guard.run_id):
            lease.renew()
            store.write_zeros(guard.path, GUARD_BYTES)
    return guards


def _finish(store: Store, lease: Lease) -> None:
    """Delete the files of the runs that are removed. A run that was guarded and not yet removed loses its guards."""
    catalog = Catalog(store)
    if not catalog.prune_is_unfinished:
        return
    removed = catalog.pruned
    guards = _write_guards(store, catalog, removed, lease)
    store.wait_until_listed([guard.path for guard in guards])
    paths = [part.path for guard in guards for part in catalog.of_run(guard.table, guard.run_id)]
    paths += [claim.path for claim in claims(store) if claim.name in removed]  # of writers that were killed
    _delete(store, paths, lease)
    _remove_from_index(store, removed)
    spent = [guard.path for guard in Catalog(store).guards() if guard.kind == PRUNE_GUARD or guard.run_id in removed]
    _delete(store, [*spent, PRUNED], lease)


def _delete(store: Store, paths: list[str], lease: Lease) -> None:
    for path in paths:
        lease.renew()
        store.delete(path)


def _remove_from_index(store: Store, run_ids: Collection[str]) -> None:
    kept = {part: events for part, events in read_index(store).items() if part.run_id not in run_ids}
    try:
        write_index(store, kept)
    except OSError:  # The disk may still be full, and the index is only a copy.
        store.delete(INDEX)
