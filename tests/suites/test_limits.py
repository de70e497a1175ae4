"""Oversized suites are refused before they can exhaust the memory."""

import contextlib
import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.helpers import ROOT
from orchestrator import UserError
from orchestrator.suites import files, readers
from orchestrator.suites.formats import limits
from orchestrator.suites.formats.child import ChildParser
from orchestrator.suites.formats.columns import FormatError

LONG = "((T([2], f32),), {})".ljust(100_000)
ROW = 'relu,"((T([2], f32),), {})"\n'
UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
from orchestrator.cli import main
print([int(main(["plan", "suite=file", f"suite.path={path}"])) for path in sys.argv[1:]])
"""


def repeated(value, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int8), [value])


def rows(args, **more):
    return pa.table({"op": repeated("relu", len(args)), "args": args, **more})


def save_arrow(table, path, **options):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)


def save_oversized(folder):
    """Returns each file with what its refusal says."""
    pq.write_table(rows(repeated(LONG, 40_000)), folder / "dictionary", compression="zstd", store_schema=False)
    pq.write_table(rows(repeated("((), {})", 1_000_001)), folder / "rows")
    models = pa.ListArray.from_arrays([0, 40_000], repeated(LONG, 40_000))
    pq.write_table(rows(["((), {})"], models=models), folder / "list", store_schema=False)
    plain = rows(pa.chunked_array([pa.array([LONG] * 100)] * 14))
    pq.write_table(plain, folder / "zstd", use_dictionary=False, compression="zstd")
    pq.write_table(plain, folder / "delta", use_dictionary=False, column_encoding={"args": "DELTA_BYTE_ARRAY"})
    save_arrow(plain, folder / "arrow-lz4", compression="lz4")
    save_arrow(rows(repeated(LONG, 40_000)), folder / "arrow-dictionary")
    view = pa.array([LONG], pa.string_view()).buffers()
    views = pa.Array.from_buffers(pa.string_view(), 40_000, [None, pa.py_buffer(bytes(view[1]) * 40_000), view[2]])
    save_arrow(rows(views), folder / "arrow-views")
    with (folder / "gigabyte").open("wb") as file:
        file.truncate(1 << 30)
    said = dict.fromkeys((file.name for file in folder.iterdir()), "128 MB") | {"rows": "1,000,000 rows"}
    texts = {
        "line": ("op,args\nrelu," + "x" * (2 << 20), "line 2: it is past the limit of 1 MB"),
        "lines": ("op,args\n" + "a,b\n" * 1_000_000, "1,000,000 rows"),
        "objects": ("{}\n" * 1_000_001, "1,000,000 rows"),
        "blank": ("\n" * 30_000 + "x", "no header"),
        "spaces": ("cnt:" + " " * 500_000 + "((", "expected"),
        "values": ("[" + "[]," * 20_000_000 + "[]]", "1 GB of memory"),
        "string": (json.dumps({"op": "relu", "args": "x" * (3 << 20)}), "characters; the limit is 200,000"),
    }
    for name, (text, _) in texts.items():
        (folder / name).write_text(text)
    return said | {name: words for name, (_, words) in texts.items()} | {"/dev/zero": "128 MB"}


def test_the_command_refuses_each_kind_of_oversized_file_within_a_gigabyte(tmp_path):
    said = save_oversized(tmp_path)
    environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, *said], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == str([2] * len(said)), done.stderr
    for (name, words), line in zip(said.items(), done.stderr.splitlines(), strict=True):
        assert line.startswith(f"error: {name}")
        assert words in line


def test_the_limits_hold_for_all_the_files_of_a_suite_together(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text("op,args\n" + ROW * 3)
    monkeypatch.setattr(limits, "MAX_ROWS", 10)
    with pytest.raises(UserError, match=r"c\.csv: it takes the suite past the limit of 10 rows"):
        readers.read(str(tmp_path))
    monkeypatch.setattr(files, "MAX_FILES", 2)
    for path in (tmp_path, tmp_path / "*"):
        with pytest.raises(UserError, match="limit of 2 files"):
            readers.read(str(path))


def test_the_child_has_a_memory_limit_of_its_own_and_does_not_outlive_the_reading(tmp_path):
    pq.write_table(rows(repeated(LONG, 40_000)), tmp_path / "rows.parquet", store_schema=False)
    before = psutil.Process().children()
    with pytest.raises(UserError, match="more than 1 GB of memory"):
        readers.read(str(tmp_path))
    assert set(psutil.Process().children()) <= set(before)


def test_a_child_that_dies_is_reported_and_replaced():
    with contextlib.closing(ChildParser()) as child:
        with pytest.raises(FormatError, match="the process that read it died: exit code 7"):
            child.records(partial(os._exit, 7), limits.Budget())
        assert list(child.records(partial(iter, ()), limits.Budget())) == []


def test_reading_stops_after_twenty_bad_rows(tmp_path):
    (tmp_path / "rows.csv").write_text("op,args\n" + "relu,oops\n" * 1000)
    with pytest.raises(UserError, match="and at least 15 more"):
        readers.read(str(tmp_path / "rows.csv"))
