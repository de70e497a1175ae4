"""Answers a user's SQL about a lake."""

import logging
import re

import duckdb
import pyarrow as pa

from orchestrator.analysis import sql
from orchestrator.analysis.tables import ResultsView, RunsToJoin, StoredTable
from orchestrator.analysis.words import short_op
from orchestrator.errors import UserError
from orchestrator.lake.reader import Reader
from orchestrator.lake.redaction import redact
from orchestrator.lake.runs import Run
from orchestrator.lake.schema import SCHEMAS

log = logging.getLogger(__name__)

_TEXTS_AND_COMMENTS = re.compile(r"'[^']*'|--[^\n]*|/\*.*?\*/", re.DOTALL)
_OPERATOR_SOUGHT = re.compile(r"(?i)\bop\"?\s*(?:==?|in\s*[(\[])\s*'([^']+)'")


def answer(reader: Reader, text: str, only: Run | None = None) -> pa.Table:
    """With `only`, every table has that run's rows alone."""
    reader.require_runs()
    words = set(re.findall(r"\w+", _TEXTS_AND_COMMENTS.sub(" ", text).lower()))
    tables = {table: StoredTable(reader, table, only) for table in SCHEMAS}
    tables["results"] = ResultsView(reader, "measurements", only)
    try:
        # A run has a row for each event, so a join that does not tell them apart would count everything twice.
        if "runs" in words and "event" not in words and len(words & set(tables)) > 1 and _has_join(text, words):
            tables["runs"] = RunsToJoin(reader, "runs", only)
        _mention_misspelt_operator(text, words & set(tables))
        return sql.arrow(sql.connect(**tables), text)
    except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
        failures = (table.failure for table in tables.values() if table.failure)
        raise next(failures, UserError(f"The query failed: {redact(str(error))}")) from None


def _has_join(text: str, words: set[str]) -> bool:
    """Only DuckDB's parser can tell a join that is written with a comma."""
    if "join" in words:
        return True
    (tree,) = sql.rows(sql.connect_to_read(), "SELECT json_serialize_sql($text::VARCHAR)::VARCHAR AS json", text=text)
    return '"type":"JOIN"' in tree["json"]


def _mention_misspelt_operator(text: str, tables: set[str]) -> None:
    """The wrong kind of name matches nothing, which looks like an operator that was never measured."""
    for op in _OPERATOR_SOUGHT.findall(text):
        if tables & {"measurements", "cases"} and "results" not in tables and op.count(".") < 2:
            log.warning("Here `op` is the recorded name, such as aten.mm.default. In `results` it can be '%s'.", op)
        elif "results" in tables and not tables & {"measurements", "cases"} and op.startswith("aten."):
            log.warning("In `results`, `op` is the short name, '%s'. '%s' is its `recorded_op`.", short_op(op), op)
