"""Runs that are stopped, in each way, and finished later."""

import os
import signal
import threading

import psutil
import pytest

from harness.helpers import ONE_CPU, finish, kernels, rows, start, suite, vectors, wait_until
from orchestrator.actors import cluster


def slow_sweep(folder, count=150):
    """Slow for as long as the file `slow` exists."""
    (folder / "slow").touch()
    backend = kernels(folder, neg=f"time.sleep(0.05 * os.path.exists('{folder}/slow'))\nreturn -x")
    return *backend, *suite(folder, vectors("neg", range(100, 100 + count))), *ONE_CPU, "measure=check"


def once_more_rows(folder, process):
    before = len(rows(folder))
    wait_until(lambda: len(rows(folder)) > before or process.poll() is not None)
    return psutil.Process(process.pid).children(recursive=True)


def running(processes):
    return [found for found in processes if found.is_running() and found.status() != psutil.STATUS_ZOMBIE]


def test_a_run_survives_ctrl_c_sigterm_and_sigkill(tmp_path, here, sweep, shared_ray, monkeypatch):
    attached = f"cluster.address={shared_ray[0]}"
    process = start(tmp_path, *slow_sweep(tmp_path), "tags.night=1", light=True, start_new_session=True)
    family = once_more_rows(tmp_path, process)
    run_id = rows(tmp_path)[0]["run_id"]
    result = here("resume=latest")
    assert (result.returncode, f"still being written, by process {process.pid}" in result.stderr) == (2, True)

    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    result = finish(process)
    assert result.returncode == 130
    assert f"python -m orchestrator resume={run_id}\n" in result.stderr
    assert f"{len(rows(tmp_path))} of 150 cases" in result.stdout
    wait_until(lambda: not running(family), timeout=10)

    for change, named in [
        ("seed=1", "seed (0 against 1)"),
        ("measure=quick", "measure.timing"),
        ("backend=eager", "backend"),
    ]:
        result = here("resume=latest", change)
        assert (result.returncode, named in result.stderr) == (2, True)
    (tmp_path / "rows.csv").unlink()  # the plan is in the lake

    process = start(tmp_path, f"resume={run_id}", attached, light=True)
    once_more_rows(tmp_path, process)
    process.stdout.close(), process.stderr.close()  # The same Ctrl-C ends `tee`.
    process.terminate()
    assert process.wait() == 130

    process = start(tmp_path, f"resume={run_id[:12]}", attached, light=True)
    once_more_rows(tmp_path, process)
    process.kill()
    process.wait()
    kept = {row["case_id"]: row["measured_at"] for row in rows(tmp_path)}
    assert 0 < len(kept) < 150

    (helper := tmp_path / "kernels/helper.py").touch()
    result = sweep("resume=latest", light=True)
    assert (result.returncode, "the kernels' digest" in result.stderr) == (2, True)
    helper.unlink()

    (tmp_path / "slow").unlink()
    (tmp_path / "kernels").rename(tmp_path / "moved")
    result = sweep("resume=latest", "cluster.cpu_workers=2", "backend.path=moved", light=True)
    assert result.returncode == 0, result.stderr
    found = rows(tmp_path)
    assert len({row["case_id"] for row in found}) == len(found) == 150
    assert {(row["run_id"], row["status"]) for row in found} == {(run_id, "passed")}
    assert kept.items() <= {row["case_id"]: row["measured_at"] for row in found}.items()
    events = sorted(rows(tmp_path, "runs"), key=lambda event: event["occurred_at"])
    story = ["start", "interrupted", "resume", "interrupted", "resume", "resume", "complete"]
    assert [event["outcome"] or event["event"] for event in events] == story
    assert events[-1]["tags"] == [("night", "1")]

    monkeypatch.setattr(cluster, "connect", lambda *_: pytest.fail("Ray was started"))
    result = here("resume=latest", "backend.path=moved")
    assert (result.returncode, "already complete" in result.stderr, len(rows(tmp_path))) == (0, True, 150)


def test_a_failing_store_is_retried_and_then_ends_the_run_with_exit_3(tmp_path, sweep):
    staging = tmp_path / "results/.staging"

    def break_the_store():
        wait_until(lambda: rows(tmp_path))
        staging.rename(tmp_path / "aside")
        staging.touch()  # no file can be made under it now, even by root

    threading.Thread(target=break_the_store, daemon=True).start()
    result = sweep(*slow_sweep(tmp_path), light=True)
    assert result.returncode == 3
    assert "trying again" in result.stderr
    assert "The run stopped: cannot write to the lake at results" in result.stderr

    staging.unlink(), (tmp_path / "slow").unlink()
    assert sweep("resume=latest", light=True).returncode == 0
    assert len({row["case_id"] for row in rows(tmp_path)}) == len(rows(tmp_path)) == 150


def test_a_run_whose_lake_and_log_lie_among_its_kernels_is_resumed(tmp_path, sweep, monkeypatch):
    monkeypatch.setattr("orchestrator.workflows.sweep._DRAIN_S", 0.1)
    (tmp_path / "progress.txt").touch()
    stop = f"if x.numel() == 101 and os.path.exists('{tmp_path}/.stop'):\n    os.remove('{tmp_path}/.stop')\n"
    backend = kernels(
        tmp_path, root=".", neg=f"{stop}    os.kill({os.getpid()}, signal.SIGINT)\n    time.sleep(60)\nreturn -x"
    )
    (tmp_path / ".stop").touch()
    result = sweep(*backend, *suite(tmp_path, vectors("neg", [100, 101])), *ONE_CPU, light=True)
    assert result.returncode == 130
    (tmp_path / "progress.txt").write_text(result.stderr)
    assert sweep("resume=latest", light=True).returncode == 0
    assert [row["status"] for row in rows(tmp_path)] == ["passed"] * 2
