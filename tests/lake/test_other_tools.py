"""At every step of upkeep, which is every state that a kill can leave, other tools read each row once or fail."""

import contextlib
import itertools
from collections import Counter
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

from harness.kills import SECRET, InParts, after_each_change, contents
from harness.lakes import cases
from orchestrator.lake.schema import SCHEMAS
from orchestrator.lake.store import Store

pytestmark = pytest.mark.xdist_group("s3")
FAILURES = (duckdb.Error, pa.ArrowException, pl.exceptions.PolarsError, OSError)
KEYS = {"measurements": ["run_id", "case_id"], "runs": ["run_id", "event"]}
ACTIONS = {"compact": ["compact"], "prune": ["prune", "@branch:pr-1", "--baselines-too", "--delete"]}


class Tools:
    """Real readers of one table."""

    def __init__(self, lake, table):
        self.store, self.table, self.keys = lake.store, table, KEYS[table]
        self.root, self.duckdb, self.options = f"{lake.store.root}/{table}", duckdb.connect(), None
        self.duckdb.execute("SET autoinstall_known_extensions = false")
        self.scheme = "" if lake.store.local else "s3://"
        if self.scheme:
            self.duckdb.register_filesystem(ArrowFSWrapper(lake.store.filesystem))
            (endpoint,) = parse_qs(urlsplit(lake.path).query)["endpoint_override"]
            self.options = {"aws_access_key_id": "key", "aws_secret_access_key": SECRET, "aws_region": "us-east-1"}
            self.options |= {"aws_endpoint_url": f"http://{endpoint}", "aws_allow_http": "true"}

    def listing(self):
        return tuple(f"{self.store.root}/{path}" for path in self.store.files(self.table) if path.endswith(".parquet"))

    def by_duckdb(self, files):
        paths = [self.scheme + file for file in files]
        return self.duckdb.read_parquet(paths, union_by_name=True).select(*self.keys).fetchall()

    def by_polars(self, files):
        paths = [self.scheme + file for file in files]
        scan = pl.scan_parquet(paths, storage_options=self.options, credential_provider=None)
        return scan.select(self.keys).collect().rows()

    def by_pyarrow(self, files, limit=100):
        rows = ds.dataset(list(files), SCHEMAS[self.table], filesystem=self.store.filesystem).head(limit, self.keys)
        return [tuple(row.values()) for row in rows.to_pylist()]

    def by_pandas(self, folder):
        rows = pd.read_parquet(folder, columns=self.keys, filesystem=self.store.filesystem, schema=SCHEMAS[self.table])
        return list(rows.itertuples(index=False, name=None))

    def read_now(self):
        """What each tool reads when it lists for itself. None is a failure."""
        pattern = [f"{self.root}/*/*.parquet"]
        return [attempt(self.by_duckdb, pattern), attempt(self.by_polars, pattern), attempt(self.by_pandas, self.root)]


def attempt(read, *arguments):
    with contextlib.suppress(*FAILURES):
        return Counter(read(*arguments))


def torn_listings(earlier, later, local):
    """What a listing can hold that began in one state and ended in another."""
    if local:  # Each name that has come or gone meanwhile may be missed.
        changed = sorted(set(earlier) ^ set(later))
        for count in range(len(changed) + 1):
            yield from (
                tuple(sorted({*earlier, *later} - set(lost))) for lost in itertools.combinations(changed, count)
            )
    else:  # The first page ends anywhere.
        for end in {*earlier, *later}:
            yield (*(name for name in earlier if name <= end), *(name for name in later if name > end))


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize(("place", "table"), [("disk", "measurements"), ("disk", "runs"), ("s3", "measurements")])
def test_each_row_is_read_once_or_the_tool_fails(place, table, action, tmp_path, request, in_process):
    uri = tmp_path / "lake" if place == "disk" else request.getfixturevalue("server")[0].format(action)
    lake = InParts(uri, parts=1)
    kept = lake.add(cases(2))
    lake.parts = 2
    lake.add(cases(4), tags={"branch": "pr-1"})
    tools, ours = Tools(lake, table), [contents(uri), contents(uri, without=lake.reader().run_ids()[1:])]
    whole = tools.read_now()[0]
    right = [whole] + [Counter(row for row in whole if row[0] == kept)] * (action == "prune")
    assert tools.read_now() == [whole] * 3
    listings, since_waiting, failed = [tools.listing()], [tools.listing()], []

    def check():
        assert contents(uri) in ours[: len(right)]
        if (now := tools.listing()) == listings[-1]:
            return
        found = tools.read_now()
        for files in listings:  # listed earlier, and opened now
            found += [attempt(read, files) for read in (tools.by_duckdb, tools.by_polars, tools.by_pyarrow)]
        torn = {files for earlier in since_waiting for files in torn_listings(earlier, now, lake.store.local)}
        # A listing that holds a guard, or a part that is gone, fails as above.
        for files in (files for files in torn if all(name in now and "-lake-" not in name for name in files)):
            found.append(attempt(tools.by_pyarrow, files))
        assert [rows for rows in found if rows is not None and rows not in right] == []
        assert max((attempt(tools.by_pyarrow, now, whole.total() + 1) or {None: 1}).values()) == 1
        failed.append(found[:3] == [None] * 3)
        listings.append(now), since_waiting.append(now)

    def wait(store, paths):
        if store.local and paths:
            del since_waiting[:-1]

    with after_each_change(check), mock.patch.object(Store, "wait_until_listed", wait):
        assert in_process("lake", *ACTIONS[action], lake.uri)[0] == 0
    assert failed == [True] * (len(failed) - 1) + [False]
    assert tools.read_now() == [right[-1]] * 3
