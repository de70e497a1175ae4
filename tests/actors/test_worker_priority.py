"""Workers keep their node's priority, on a cluster that was started with Ray's own default too."""

import os

from harness.helpers import ONE_CPU, kernels, rows, run, suite, vectors
from harness.nodes import nodes


def test_workers_on_an_attached_cluster_are_not_niced(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "15")
    backend = kernels(tmp_path, neg="raise OSError(f'nice {os.nice(0)}.')")
    with nodes() as cluster:
        monkeypatch.delenv("RAY_worker_niceness")
        run(tmp_path, *backend, *suite(tmp_path, vectors("neg", [100])), *ONE_CPU, f"cluster.address={cluster.address}")
    (row,) = rows(tmp_path)
    assert f"nice {os.nice(0)}." in row["reason"]
