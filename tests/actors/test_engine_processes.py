"""Several engine processes on one lasting worker. They are real processes, most of them light ones."""

import contextlib
import fcntl
import json
import os
import secrets
import sys
import threading
from itertools import groupby

import psutil
import pytest

from harness.chaos import alive
from harness.helpers import ONE_CPU, kernels, rows, run, suite, vectors, wait_until
from orchestrator.actors import pool, worker

THREE = *ONE_CPU, "cluster.engines=3"
PREAMBLE = """
import json, psutil
from harness.light_workers import HERE, MEMORY
from orchestrator.platform.gpu_lease import LEASE

def note(*values):
    with open('{folder}/log', 'a') as log:
        log.write(json.dumps(values) + '\\n')

def once():
    return not os.path.exists('{folder}/done') and not open('{folder}/done', 'w').close()
"""


def job(folder, body, sizes, preamble=""):
    backend = kernels(folder, PREAMBLE.format(folder=folder) + preamble, neg=f"{body}\nreturn -x")
    return *backend, *suite(folder, vectors("neg", sizes))


def notes(folder):
    return [tuple(json.loads(line)) for line in (folder / "log").read_text().splitlines()]


def assert_each_passed_once(result, folder, count):
    assert result.returncode == 0, result.stdout + result.stderr
    found = rows(folder)
    assert [row["status"] for row in found] == ["passed"] * count == ["passed"] * len({row["case_id"] for row in found})


@pytest.fixture
def on_worker(monkeypatch):
    """Has each worker call a function as it is placed."""

    def install(prepare):
        class Prepared(worker.Worker):
            def place(self, *arguments):
                prepare()
                return super().place(*arguments)

        monkeypatch.setattr(worker, "Worker", Prepared)

    return install


def test_the_actor_lasts_through_runs_that_fail_and_each_run_has_new_engine_processes(tmp_path, sweep, on_worker):
    on_worker(lambda: os.environ.update(ACTOR=str(os.getpid())))
    plugins = {"first": "", "raises": "raise ValueError('no')", "crashes": "import os\nos.abort()", "last": ""}
    for name, text in plugins.items():
        (tmp_path / f"{name}.py").write_text(text)
    body = "note(os.environ['ACTOR'], os.getpid(), LEASE.processes())"
    choices = "plugins=" + ",".join(f"{name}.py" for name in plugins)
    result = sweep("--multirun", *job(tmp_path, body, range(1, 31)), *THREE, choices, "--json", light=True)

    assert [run["exit_code"] for run in json.loads(result.stdout)] == [0, 2, 2, 0], result.stderr
    assert [row["status"] for row in rows(tmp_path)] == ["passed"] * 60
    seen = set(notes(tmp_path))
    actors, engines, folders = map(set, zip(*seen, strict=True))
    assert (len(actors), len(engines), folders) == (1, 6, {3})


def test_a_job_may_be_larger_than_a_sockets_buffer(tmp_path, sweep):
    large = f"DATA = '{secrets.token_hex(2 << 20)}'"
    result = sweep(*job(tmp_path, "assert len(DATA) == 4 << 20", [1, 2, 3], large), *THREE, light=True)
    assert_each_passed_once(result, tmp_path, 3)


def test_processes_take_turns_and_a_timeout_leaves_out_the_wait_for_the_lease(tmp_path, sweep):
    """Each case holds the lease for half of its time limit, so the last of three ends after one and a half."""
    body = """
if not CALLS:
    CALLS.append(note('in', os.getpid()))
    time.sleep(1)
    note('out', os.getpid())"""
    result = sweep(*job(tmp_path, body, [1, 2, 3], "CALLS = []"), *THREE, "measure.timeout_s=2", light=True)
    assert_each_passed_once(result, tmp_path, 3)
    assert {row["attempts"] for row in rows(tmp_path)} == {1}
    seen = notes(tmp_path)
    assert seen == [(word, pid) for pid in dict.fromkeys(pid for _, pid in seen) for word in ("in", "out")]
    assert len(seen) == 6


def test_a_hang_under_the_lease_costs_its_own_case_only(tmp_path, sweep):
    body = "time.sleep(600 * (x.numel() == 13))"
    assert sweep(*job(tmp_path, body, range(1, 41)), *THREE, "measure.timeout_s=1", light=True).returncode == 5
    assert sorted((row["status"], row["attempts"]) for row in rows(tmp_path)) == [("passed", 1)] * 39 + [("timeout", 2)]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_holder_that_is_killed_or_frozen_frees_the_lease_and_nobody_is_blamed(tmp_path, sweep, on_worker, name):
    on_worker(lambda: setattr(sys.modules["orchestrator.actors.engine_handle"], "_FROZEN_S", 1.0))
    body = f"if x.numel() == 13 and once():\n    note(os.getpid())\n    os.kill(os.getpid(), signal.{name})"
    result = sweep(*job(tmp_path, body, range(1, 41)), *THREE, "measure.timeout_s=3000", light=True)
    assert_each_passed_once(result, tmp_path, 40)
    assert sorted(row["attempts"] for row in rows(tmp_path)) == [1] * 39 + [2]
    assert not psutil.pid_exists(*notes(tmp_path)[0])


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("victim", ["os.getppid()", "os.getpgid(os.getppid())", "int(os.environ['ACTOR'])"])
def test_nor_for_a_lost_supervisor_fork_server_or_actor(tmp_path, sweep, on_worker, monkeypatch, name, victim):
    """The engine process then ends too, so that another has to be forked."""
    on_worker(lambda: os.environ.update(ACTOR=str(os.getpid())))
    monkeypatch.setattr(pool, "SILENT_S", 3.0)
    upset = f"note({victim}, os.getpid())\n    os.kill({victim}, signal.{name})\n    signal.raise_signal(15)"
    result = sweep(*job(tmp_path, f"if x.numel() == 3 and once():\n    {upset}", range(1, 7)), *ONE_CPU, light=True)
    assert_each_passed_once(result, tmp_path, 6)
    wait_until(lambda: not alive(psutil.Process(pid) for pid in notes(tmp_path)[0] if psutil.pid_exists(pid)), 30)


def test_a_worker_whose_lease_is_held_by_a_process_that_it_cannot_end_is_replaced(tmp_path, sweep, monkeypatch):
    def take_the_lease():
        wait_until(lambda: (tmp_path / "log").exists() and notes(tmp_path))
        stack.callback(os.close, lease := os.open(f"{notes(tmp_path)[0][0]}/lease", os.O_RDONLY))
        fcntl.flock(lease, fcntl.LOCK_EX)
        (tmp_path / "taken").touch()

    monkeypatch.setattr(pool, "SILENT_S", 3.0)
    body = f"""
if once():
    note(str(HERE.folder.parent))
    with LEASE.released():
        while not os.path.exists('{tmp_path}/taken'):
            time.sleep(0.05)"""
    with contextlib.ExitStack() as stack:
        threading.Thread(target=take_the_lease, daemon=True).start()
        result = sweep(*job(tmp_path, body, range(1, 7)), *THREE, light=True)
    assert_each_passed_once(result, tmp_path, 6)
    assert "lost worker 0" in result.stderr


@pytest.mark.parametrize(
    ("is_short", "tries"),
    [
        ("not MEMORY.alone", [False, True]),
        ("LEASE.processes() > 1", [False, True, True]),
        ("True", [False, True, True]),
    ],
)
def test_a_case_short_of_memory_runs_again_alone_and_then_with_the_others_ended(tmp_path, sweep, is_short, tries):
    body = f"""
MEMORY.short = x.numel() == 13 and {is_short}
note(x.numel(), MEMORY.alone, LEASE.processes())
time.sleep(0.003)
if MEMORY.short:
    return 0"""
    preamble = "MEMORY.release = lambda: note('released', False, 0)"
    result = sweep(*job(tmp_path, body, range(1, 61), preamble), *THREE, light=True)

    found, seen = rows(tmp_path), notes(tmp_path)
    assert len(found) == len({row["case_id"] for row in found}) == 60 and {row["attempts"] for row in found} == {1}
    failed = [row["args"] for row in found if row["status"] != "passed"]
    assert (result.returncode, failed) == ((5, [vectors("neg", [13])[0].args]) if is_short == "True" else (0, []))
    own = [line for line, _ in groupby(line for line in seen if line[0] == 13)]
    assert own == list(zip([13] * 3, tries, [3, 3, 1], strict=False))
    assert {line[0] for line in seen if line[1]} == {13}
    first = seen.index((13, True, 3))
    assert [line[0] for line in seen[first - 2 : first]] == ["released"] * 2
    assert len([line for line, _ in groupby(seen) if line[1]]) == len(tries) - 1  # Nothing else ran during a try.


@pytest.mark.parametrize(("cases", "processes"), [(100, 5), (20, 2)])
def test_as_many_processes_start_as_fit_and_have_work(tmp_path, sweep, on_worker, cases, processes):
    on_worker(lambda: setattr(sys.modules["orchestrator.actors.capacity"], "engines", lambda *_: 5))
    body = "note(os.getpid())\nwith LEASE.released():\n    time.sleep(0.02)"
    assert_each_passed_once(sweep(*job(tmp_path, body, range(1, cases + 1)), *ONE_CPU, light=True), tmp_path, cases)
    assert len(set(notes(tmp_path))) == processes


def test_a_kernel_cannot_start_ray_by_calling_it(tmp_path):
    backend = kernels(tmp_path, neg="assert os.environ['RAY_ENABLE_AUTO_CONNECT'] == '0'\nreturn -x")
    assert_each_passed_once(run(tmp_path, *backend, *suite(tmp_path, vectors("neg", [4])), *ONE_CPU), tmp_path, 1)


@pytest.mark.gpu
def test_a_case_that_needs_most_of_a_gpu_gets_it(tmp_path):
    most = "int(0.6 * torch.cuda.get_device_properties(0).total_memory)"
    backend = kernels(tmp_path, neg=f"x.new_empty({most} * (x.numel() == 13), dtype=torch.int8)\nreturn -x")
    cases = suite(tmp_path, vectors("neg", range(8, 28)))
    result = run(tmp_path, *backend, *cases, "cluster.gpus=1", "cluster.engines=3", "measure=check")
    assert_each_passed_once(result, tmp_path, 20)
