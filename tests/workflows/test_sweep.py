"""The main job, through real Ray."""

import ipaddress
import os
import pty
from collections import Counter

import duckdb
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest

from harness.helpers import ONE_CPU, ROOT, case, finish, kernels, rows, run, start, suite, vectors, wait_until

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# Every process of the command imports this. Interpreting the cases up to the usual limit would take half a minute.
SMALL_CASES_ONLY = """
from orchestrator.backends.loading.after_import import after_import
after_import("orchestrator.engine.checking.interpreter", lambda module: setattr(module, "MAX_ELEMENTS", 2**14))
"""


@pytest.fixture
def attached(sweep, shared_ray):
    """The override with which a process of its own joins the shared Ray. `sweep` has set its token."""
    return f"cluster.address={shared_ray[0]}"


def test_the_bare_command_does_real_work_on_loopback_and_any_tool_reads_it(tmp_path):
    home = tmp_path / "home"
    work = tmp_path / "work"
    home.mkdir(), work.mkdir()
    (tmp_path / "sitecustomize.py").write_text(SMALL_CASES_ONLY)
    path = os.pathsep.join(map(str, [tmp_path, ROOT]))
    process = start(work, env=NO_GPU | {"HOME": str(home), "PYTHONPATH": path}, cold=True)
    wait_until(lambda: rows(work, "runs") or process.poll() is not None)
    assert process.poll() is None, finish(process).stderr
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    sockets = [connection for member in family for connection in member.net_connections()]
    commands = [" ".join(member.cmdline()) for member in family]
    priorities = {member.nice() for member in family}
    result = finish(process)

    assert result.returncode == 0, result.stderr
    addresses = {ipaddress.ip_address(end.ip) for found in sockets for end in (found.laddr, found.raddr) if end}
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses), addresses
    assert not [command for command in commands if "dashboard/dashboard.py" in command]  # it probes cloud metadata
    assert priorities == {psutil.Process().nice()}
    assert [path.name for path in work.iterdir()] == ["results"]
    assert not list(home.iterdir())

    found = rows(work)
    assert len({row["case_id"] for row in found}) == len(found) == 380
    passed = [row for row in found if row["status"] == "passed"]
    assert {row["op"].split(".")[1] for row in passed} >= {
        "_softmax",
        "_log_softmax",
        "_log_softmax_backward_data",
        "threshold_backward",
    }
    assert all("interpreted" in row["flags"] and row["candidate_us"] is None for row in passed)
    (large,) = (row for row in found if "[8192, 50265]" in row["args"])
    assert (large["status"], "interpreter" in large["reason"]) == ("skipped", True)
    assert {row["status"] for row in found if "_embedding_bag" in row["op"]} == {"skipped"}  # ten million reads each
    assert all((row["status"] == "passed") == (row["reason"] is None) for row in found)
    assert "380/380 done, 0 failed" in result.stderr
    assert f"{len(passed)} passed" in result.stdout

    import polars as pl

    lake = work / "results/measurements"
    assert pq.read_table(lake).num_rows == 380
    assert len(pd.read_parquet(lake)) == 380
    assert duckdb.read_parquet(f"{lake}/*/*.parquet").to_arrow_table().num_rows == 380
    assert pl.read_parquet(lake).height == 380
    assert len(rows(work, "cases")) == 500
    assert sorted(event["event"] for event in rows(work, "runs")) == ["finish", "start"]


def test_a_simulated_pool_has_eight_workers(tmp_path, sweep):
    backend = kernels(tmp_path, neg="time.sleep(0.002)\nreturn -x")
    cases = suite(tmp_path, vectors("neg", range(100, 480)))
    result = sweep(*backend, *cases, "cluster=8xA100", "cluster.simulate=true", light=True)
    assert result.returncode == 0, result.stderr
    found = rows(tmp_path)
    assert len(found) == 380
    assert {row["worker"] for row in found} == set(range(8))
    assert all("simulated" in row["flags"] for row in found)


def test_a_pool_that_is_not_there_is_refused(tmp_path):
    result = run(tmp_path, "cluster=8xA100", env=NO_GPU)
    assert (result.returncode, rows(tmp_path, "runs")) == (2, [])
    assert "needs 8 x A100. This machine has no GPU. Use cluster=local" in result.stderr


def test_multirun_times_on_cpu_and_gives_each_kind_of_failure_its_status(tmp_path, sweep):
    ops = ("relu", "neg", "abs", "sin", "cos", "tanh", "exp")
    cases = [found for op in ops for found in vectors(op, [1000])] + [case("relu", "T([8], f32), 1, 2")]
    backend = kernels(
        tmp_path,
        "from orchestrator import Unsupported",
        relu="return x.clamp(min=0)",
        neg="return x.clone()",
        abs="raise ValueError('[red]\\x1b[2Jno')",
        sin="raise Unsupported('only even sizes')",
        cos="return (",
        exp="return torch.exp(x)",
    )
    result = sweep("--multirun", *backend, *suite(tmp_path, cases), *ONE_CPU, "seed=0,1")
    assert result.returncode == 5
    found = rows(tmp_path)
    assert set(Counter(row["run_id"] for row in found).values()) == {8} and len(found) == 16
    by_case = {row["case_id"]: row for row in found}
    relu, neg, abs_, sin, cos, tanh, exp, malformed = (by_case[found.id] for found in cases)
    assert (relu["status"], relu["timer"], relu["flags"]) == ("passed", "wall", ["uses_torch"])
    assert relu["speedup"] == pytest.approx(relu["reference_us"] / relu["candidate_us"])
    assert (neg["status"], neg["speedup"]) == ("incorrect", None)
    assert (abs_["status"], cos["status"]) == ("error", "error")
    assert cos["reason"].startswith("would not import SyntaxError")
    assert (sin["status"], sin["reason"], tanh["status"]) == ("unsupported", "only even sizes", "unsupported")
    assert exp["flags"] == ["calls_reference"]
    assert malformed["status"] == "reference_failed"
    assert "[red]\\x1b[2Jno" in result.stdout

    rerun = next(line for line in result.stdout.splitlines() if "rerun:" in line and neg["case_id"] in line)
    again = sweep(*rerun.split()[4:])
    assert again.returncode == 5
    assert "1 case: 1 incorrect" in again.stdout


def test_a_backend_class_and_a_plugin_come_from_the_users_folder_and_a_simulation_claims_no_time(
    tmp_path, sweep, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    (tmp_path / "mine.py").write_text(
        "class Scaled:\n"
        "    def __init__(self, factor): self.factor = factor\n"
        "    def kernel(self, op): return lambda table, index: table[index] * self.factor\n"
        "    def digest(self): return 'v1'\n"
    )
    (tmp_path / "ops.py").write_text(
        "import torch, orchestrator\n"
        "@torch.library.custom_op('mylib::pick', mutates_args=())\n"
        "def pick(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:\n"
        "    assert index.min() >= 200\n"
        "    return table[index] * 2\n"
        "@orchestrator.recipe('mylib.pick')\n"
        "def fill(draw): draw.integers('index', 200, len(draw['table']))\n"
    )
    cases = suite(tmp_path, [case("mylib.pick.default", "T([300], f32), T([64], i64)")])
    pool = "cluster=8xA100", "cluster.gpus=1", "cluster.simulate=true"
    result = sweep("backend._target_=mine.Scaled", "+backend.factor=2", "plugins=ops.py", *cases, *pool)
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = rows(tmp_path)
    assert (row["status"], row["backend"], "simulated" in row["flags"]) == ("passed", "Scaled", True)
    assert (row["gpu_name"], row["gpu_uuid"], row["timer"], row["speedup"]) == (None,) * 4


def test_a_terminal_gets_a_live_bar_and_a_run_with_no_verdict_exits_4(tmp_path, attached):
    ours, theirs = pty.openpty()
    job = *kernels(tmp_path, relu="return x"), *ONE_CPU, attached
    process = start(tmp_path, *job, env={"TERM": "xterm"}, light=True, stderr=theirs)
    stdout, _ = process.communicate()
    os.close(theirs)
    assert process.returncode == 4
    assert "━" in os.read(ours, 1 << 16).decode(errors="replace")
    assert "380 unsupported" in stdout


@pytest.mark.gpu
def test_the_built_in_kernels_pass_the_largest_cases_on_a_gpu(tmp_path):
    result = run(tmp_path, "backend=triton", "operators=softmax", "operators.top=1", "cluster.gpus=1")
    assert result.returncode == 0, result.stdout + result.stderr
    found = rows(tmp_path)
    assert all(row["status"] == "passed" and row["speedup"] and row["gpu_uuid"] for row in found)
    (large,) = (row for row in found if "[8192, 50265]" in row["args"])
    assert large["peak_memory_bytes"] < 10e9
