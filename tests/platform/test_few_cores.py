"""A node with fewer cores than workers, as `srun --gpus=8` gives."""

import os

from harness.helpers import kernels, rows, suite, vectors
from orchestrator.actors import pool


def test_rows_timed_with_too_few_cores_are_flagged_and_the_summary_says_so(tmp_path, sweep, monkeypatch):
    class OnOneCore(pool.Worker):
        def place(self, *arguments):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            return super().place(*arguments)

    monkeypatch.setattr(pool, "Worker", OnOneCore)
    job = *kernels(tmp_path, neg="return -x"), *suite(tmp_path, vectors("neg", [100, 200, 300]))
    result = sweep(*job, "cluster=cpu", "cluster.cpu_workers=3", "measure=quick")
    assert result.returncode == 0, result.stderr
    assert [("few_cores" in row["flags"]) for row in rows(tmp_path)] == [True] * 3
    assert "too few cores" in result.stdout
