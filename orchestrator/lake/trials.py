"""The table `trials`: a row for each setting that `tune` has screened or checked on a case."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.backends.loading.tuning.lookup import plain
from orchestrator.lake import schema
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store
from orchestrator.lake.writer import Writer, new_run_id
from orchestrator.records import VERDICTS, Case, Measurement, Stage, Status, StoredTrials

_TABLE = "trials"


class TrialWriter(Writer):
    def __init__(self, store: Store) -> None:
        super().__init__(store, new_run_id(), resuming=False, table=_TABLE)

    def add_trials(self, trials: list[tuple[Stage, str, Measurement]], shared: dict[str, Any]) -> None:
        """Each is a stage, a setting as JSON, and a result."""
        rows = [
            {name: getattr(row, name) for name in schema.TRIAL_RESULTS}
            | {"case_id": row.case.id, "op": row.case.op, "args": row.case.args, "stage": stage, "setting": setting}
            | shared
            for stage, setting, row in trials
        ]
        if rows:
            self.add(schema.build(_TABLE, rows))

    def _publish(self, table: str, rows: pa.Table | None) -> None:
        super()._publish(table, rows and with_parameters(rows))


def with_parameters(rows: pa.Table) -> pa.Table:
    """Adds a column for each parameter. One whose values are of several types holds them as JSON."""
    texts = rows["setting"].unique()
    settings, places = [plain(json.loads(text)) for text in texts.to_pylist()], pc.index_in(rows["setting"], texts)
    for name in sorted({name for setting in settings for name in setting}):
        values = [setting.get(name) for setting in settings]
        try:
            column = pa.array(values)
        except (pa.ArrowException, OverflowError):
            column = pa.array([None if value is None else json.dumps(value) for value in values])
        rows = rows.append_column(f"param_{name.replace('.', '_')}", column.take(places))
    return rows


def stored_trials(store: Store, key: str, cases: list[Case]) -> StoredTrials:
    """The latest verdict on each trial with this key."""
    reader, by_id, found = Reader(store), {case.id: case for case in cases}, StoredTrials()
    rows = reader.read_stored(
        _TABLE, reader.run_ids(_TABLE), ["key", "case_id", "stage", "setting", *schema.TRIAL_RESULTS]
    )
    for row in rows.filter(pc.field("key") == key).sort_by("measured_at").to_pylist():
        if row["case_id"] in by_id and row["status"] in (*VERDICTS, Status.UNSUPPORTED):
            results = {name: row[name] for name in schema.TRIAL_RESULTS}
            results["status"] = Status(row["status"])
            trial = Stage(row["stage"]), row["setting"]
            found.setdefault(row["case_id"], {})[trial] = Measurement(by_id[row["case_id"]], **results)
    return found
