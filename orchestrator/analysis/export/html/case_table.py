"""The table of cases, which static/cases.js filters, opens and saves. Every page has one, and its plots link to it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.analysis.commands import debug_command
from orchestrator.analysis.export.html import table
from orchestrator.analysis.export.html.plot import rounded
from orchestrator.analysis.export.html.table import Column, Fields
from orchestrator.analysis.formatting import case_args, printable, short_op
from orchestrator.analysis.scope import flag_meaning
from orchestrator.analysis.tensors import tensors_of
from orchestrator.lake.reader import Reader
from orchestrator.lake.runs import Run

_DETAILS = ["case_id", "reference_samples_us", "candidate_samples_us", "traceback", "printed"]


@dataclass(frozen=True)
class Facet:
    """Something of which each case has any number, such as models."""

    names: list[str]
    of_case: list[list[int]]  # Indices into `names`.


@dataclass(frozen=True)
class CaseTable:
    columns: list[Column]
    page_size: int
    ids: list[str]
    args: list[str]
    notes: list[str]
    facets: dict[str, Facet]  # By the filter's name.
    groups: Mapping[str, list[int]]  # Rows that the status filter can name beside the labels, such as `failed`.
    flag_meanings: dict[str, str]


@dataclass(frozen=True)
class Detail:
    """What one run adds to an open case."""

    title: str
    debug: str
    samples: dict[str, list[float]]
    traceback: str
    printed: str


def case_table(
    rows: Sequence[Fields], label: Column, numbers: Sequence[Column], groups: Mapping[str, Iterable[object]]
) -> CaseTable | None:
    """A row has `case_id`, `op`, `args`, `models`, `flags` and `note`. A group says of each row whether it is in."""
    if not rows:
        return None
    tensors = [tensors_of(row["args"]) for row in rows]
    facets = {
        "model": _facet(row["models"] or () for row in rows),
        "dtype": _facet((tensor.dtype for tensor in found) for found in tensors),
        "shape": _facet((",".join(map(str, tensor.shape)) for tensor in found) for found in tensors),
        "flag": _facet(row["flags"] or () for row in rows),
    }
    case = Column("case", "case", table.texts(short_op(row["op"]) for row in rows), "op")
    return CaseTable(
        [label, case, *(column for column in numbers if not column.is_blank)],
        page_size=25,
        ids=table.texts(row["case_id"] for row in rows),
        args=table.texts(case_args(row["op"], row["args"]) for row in rows),
        notes=table.texts(row["note"] for row in rows),
        facets=facets,
        groups={name: [at for at, inside in enumerate(members) if inside] for name, members in groups.items()},
        flag_meanings={flag: flag_meaning(flag) for flag in facets["flag"].names},
    )


def details(reader: Reader, runs: Mapping[str, Run], rows: Sequence[Fields]) -> list[list[Detail]]:
    """For each row, what each of some titled runs has of its case."""
    found: dict[str, list[Detail]] = {row["case_id"]: [] for row in rows}
    for title, run in runs.items():
        for row in reader.read("measurements", [run.id], _DETAILS).to_pylist():
            if row["case_id"] in found:
                sides = {"eager": row["reference_samples_us"], "candidate": row["candidate_samples_us"]}
                samples = {side: rounded(values) for side, values in sides.items() if values}
                debug = printable(debug_command(run, row["case_id"], reader.store))
                traceback, printed = table.texts((row["traceback"], row["printed"]))
                found[row["case_id"]].append(Detail(printable(title), debug, samples, traceback, printed))
    return list(found.values())


def _facet(names_of_cases: Iterable[Iterable[str]]) -> Facet:
    indices: dict[str, int] = {}
    of_case = [[indices.setdefault(name, len(indices)) for name in dict.fromkeys(names)] for names in names_of_cases]
    return Facet(table.texts(indices), of_case)
