"""What a run means for whole models: operator time weighted by calls, and where the rest of it goes."""

from dataclasses import dataclass
from typing import Any

from orchestrator.analysis import sql
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run, eager_beside
from orchestrator.records import FAILURES

_JOINED = f"""CREATE TEMP TABLE t AS
    SELECT c.model, c.op, coalesce(c.calls, 1) AS calls, c.calls IS NOT NULL AS counted, m.speedup,
        m.status IN {tuple(map(str, FAILURES))} AS failed, m.status != 'passed' AS lacking,
        coalesce(c.calls, 1) * coalesce(m.reference_us, e.reference_us) AS eager_us,
        coalesce(c.calls, 1) * m.candidate_us AS candidate_us,
        m.timer IS NULL AND e.timer IS NULL AS unknown
    FROM c LEFT JOIN m USING (case_id) LEFT JOIN e USING (case_id)"""
# Where the backend has no kernel a model would keep eager. Where its kernel is wrong, the model has no speedup at all.
_MODELS = """SELECT model, sum(calls)::BIGINT AS calls,
        coalesce(sum(calls) FILTER (unknown), 0) / nullif(sum(calls), 0) AS untimed,
        count(*) FILTER (failed) AS failed, sum(eager_us) / 1e3 AS eager_ms,
        coalesce(sum(eager_us) FILTER (speedup IS NOT NULL), 0) / sum(eager_us) AS covered,
        CASE WHEN NOT coalesce(bool_or(failed), false) AND count(speedup) > 0
            THEN sum(eager_us) / sum(CASE WHEN speedup IS NULL THEN eager_us ELSE candidate_us END) END AS speedup
    FROM t WHERE model IS NOT NULL GROUP BY model ORDER BY speedup DESC NULLS LAST, model"""
_NEXT = """SELECT op, coalesce(sum(calls) FILTER (counted), 0)::BIGINT AS calls, count(DISTINCT model) AS models,
        sum(eager_us) FILTER (counted) / 1e3 AS eager_ms,
        sum(eager_us) FILTER (counted) / (SELECT sum(eager_us) FROM t WHERE counted) AS share
    FROM t WHERE lacking AND (eager_us IS NOT NULL OR unknown)
    GROUP BY op ORDER BY eager_ms DESC NULLS LAST, calls DESC, op"""


@dataclass(frozen=True)
class Workload:
    models: list[dict[str, Any]]
    next_kernels: list[dict[str, Any]]  # operators by the eager time that no passing kernel covers
    eager_run: str | None  # lends eager's time for the cases that this run did not time


def weigh(reader: Reader, run: Run) -> Workload:
    eager = eager_beside(reader, run)
    db = sql.connect(
        c=reader.read("cases", [run.id], ["case_id", "op", "model", "calls"]),
        m=reader.read(
            "measurements", [run.id], ["case_id", "status", "speedup", "reference_us", "candidate_us", "timer"]
        ),
        e=reader.read("measurements", [eager.id] if eager else [], ["case_id", "reference_us", "timer"]),
    )
    db.execute(_JOINED)
    return Workload(sql.rows(db, _MODELS), sql.rows(db, _NEXT), eager.id if eager else None)
