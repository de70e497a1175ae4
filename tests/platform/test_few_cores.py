"""A node with fewer cores than workers, as `srun --gpus=8` gives."""

from harness.helpers import kernels, rows, suite, vectors


def test_rows_timed_with_too_few_cores_are_flagged_and_the_summary_says_so(tmp_path, sweep):
    plugin = tmp_path / "one_core.py"
    plugin.write_text("import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    job = *kernels(tmp_path, neg="return -x"), *suite(tmp_path, vectors("neg", [100, 200, 300])), f"plugins=[{plugin}]"
    result = sweep(*job, "cluster=cpu", "cluster.cpu_workers=3", "measure=quick")
    assert result.returncode == 0, result.stderr
    assert [("few_cores" in row["flags"]) for row in rows(tmp_path)] == [True] * 3
    assert "too few cores" in result.stdout
