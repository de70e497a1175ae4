"""Answers a user's SQL about a lake."""

import logging
import re

import duckdb
import pyarrow as pa

from orchestrator.analysis.formatting import short_op
from orchestrator.analysis.sql import connection
from orchestrator.analysis.sql.tables import ResultsView, RunsView, StoredTable
from orchestrator.errors import UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import redact
from orchestrator.lake.runs import Run
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.trials import with_parameters

log = logging.getLogger(__name__)

_TEXTS_AND_COMMENTS = re.compile(r"'[^']*'|--[^\n]*|/\*.*?\*/", re.DOTALL)
_OPERATOR_SOUGHT = re.compile(r"(?i)\bop\"?\s*(?:==?|in\s*[(\[])\s*'([^']+)'")
_EVENTS_HINT = "`runs` has one row for each run, and no column `event`. The table `events` has that. "


def answer(reader: Reader, text: str, only: Run | None = None) -> pa.Table:
    """The result of a query. With `only`, every table has that run's rows alone."""
    if not reader.ids_without_events():
        reader.require_runs()
    tables = {table: StoredTable(reader, table, only) for table in SCHEMAS if table != "runs"}
    tables["events"] = StoredTable(reader, "runs", only)
    tables["runs"] = RunsView(reader, "runs", only)
    tables["results"] = ResultsView(reader, "measurements", only)
    words = set(re.findall(r"\w+", _TEXTS_AND_COMMENTS.sub(" ", text).lower()))
    _mention_misspelt_operator(text, words & set(tables))
    trials = {"trials": with_parameters(tables["trials"].scanner().to_reader().read_all())} if "trials" in words else {}
    try:
        relation = connection.connect(**tables | trials).sql(text)  # A statement, such as COPY, gives None.
        rows = pa.table({}) if relation is None else relation.to_arrow_table()
        if not reader.pruned_since:
            return rows
    except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
        if not reader.pruned_since:
            failures = (table.failure for table in tables.values() if table.failure)
            hint = _EVENTS_HINT if isinstance(error, duckdb.BinderException) and {"runs", "event"} <= words else ""
            raise next(failures, UserError(f"The query failed: {hint}{redact(str(error))}")) from None
    # `prune` has removed a run that some of the tables were read with.
    reader = Reader(reader.store)
    return answer(reader, text, only and reader.find(only.id))


def _mention_misspelt_operator(text: str, tables: set[str]) -> None:
    """The wrong kind of name matches nothing, which looks like an operator that was never measured."""
    for op in _OPERATOR_SOUGHT.findall(text):
        if tables & {"measurements", "cases"} and "results" not in tables and op.count(".") < 2:
            log.warning("Here `op` is the recorded name, such as aten.mm.default. In `results` it can be '%s'.", op)
        elif "results" in tables and not tables & {"measurements", "cases"} and op.startswith("aten."):
            log.warning("In `results`, `op` is the short name, '%s'. '%s' is its `recorded_op`.", short_op(op), op)
