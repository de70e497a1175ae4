"""Bad kernels, in real Ray workers."""

import signal

import psutil
import pytest

from harness.helpers import ONE_CPU, kernels, rows, run, suite, vectors
from orchestrator.actors import pool
from orchestrator.scheduling import scheduler

ONCE = "def once(file):\n    return not os.path.exists(file) and not open(file, 'w').close()\n"


def guilty(action, honest):
    """A kernel that does `action` on the case of 13 elements only."""
    return f"if x.numel() == 13:\n    {action}\nreturn {honest}"


def outcomes(folder):
    found = rows(folder)
    assert len({row["case_id"] for row in found}) == len(found)
    return {(row["op"].split(".")[1], int(row["args"].split("[")[1].split("]")[0])): row for row in found}


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def assert_only_13_fails(found, expected):
    assert {row["status"] for (_, size), row in found.items() if size != 13} == {"passed"}
    for op, status, reason in expected:
        assert (found[op, 13]["status"], reason in found[op, 13]["reason"]) == (status, True), found[op, 13]["reason"]


def test_each_fault_costs_its_own_case_only(tmp_path, sweep):
    child = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    orphan = f"open('{tmp_path}/children', 'a').write('%d ' % {child}.pid)"
    backend = kernels(
        tmp_path,
        neg=guilty(f"{orphan}; ctypes.string_at(0)", "-x"),
        cos=guilty("sys.exit(0)", "x.cos()"),
        sin=guilty("raise KeyboardInterrupt", "x.sin()"),
        exp=guilty("torch.empty(2**50)", "x.exp()"),
        tanh=guilty(orphan, "x.tanh()"),
    )
    (tmp_path / "fragile.py").write_text(
        "import os, torch\n"
        "library = torch.library.Library('test', 'DEF')\n"
        "library.define('fragile(Tensor x) -> Tensor')\n"
        "library.impl('fragile', lambda x: os.abort() if x.numel() == 13 else -x, 'CPU')\n"
    )
    kernels(tmp_path, test__fragile__default="return -x")
    ops = ["neg", "cos", "sin", "exp", "tanh", "test.fragile.default"]
    cases = suite(tmp_path, [found for op in ops for found in vectors(op, [100, 13, 101])])
    result = sweep(*backend, *cases, *ONE_CPU, "measure=check", "plugins=fragile.py")

    assert result.returncode == 5
    found = outcomes(tmp_path)
    assert len(found) == 18
    expected = [
        ("neg", "crashed", "the candidate killed the worker with SIGSEGV (Segmentation fault) at neg__default/"),
        ("cos", "error", "raised SystemExit"),
        ("sin", "error", "raised KeyboardInterrupt at /"),
        ("exp", "error", "can't allocate memory"),
        ("fragile", "reference_failed", "the reference killed the worker with SIGABRT"),
    ]
    assert_only_13_fails(found, expected)
    assert (found["neg", 13]["attempts"], found["tanh", 13]["status"]) == (2, "passed")
    children = [int(pid) for pid in (tmp_path / "children").read_text().split()]
    assert len(children) > 2
    assert all(map(is_gone, children))


def test_so_do_an_exit_and_a_hang_and_ray_says_nothing_of_them(tmp_path, sweep):
    hang = "ctypes.PyDLL(None).sleep(600)"  # holds the GIL
    leave = f"os._exit(3) if once('{tmp_path}/left') else ctypes.CDLL(None).exit(3)"
    backend = kernels(tmp_path, ONCE, abs=guilty(leave, "x.abs()"), neg=guilty(hang, "-x"))
    cases = suite(tmp_path, [found for op in ("abs", "neg") for found in vectors(op, [100, 13, 101])])
    result = sweep(*backend, *cases, *ONE_CPU, "measure.timeout_s=1.5", light=True)

    assert result.returncode == 5
    found = outcomes(tmp_path)
    assert len(found) == 6
    expected = [("neg", "timeout", "the candidate did not finish within measure.timeout_s=1.5")]
    assert_only_13_fails(found, expected)
    exited = [found["abs", 13][column] for column in ("status", "reason", "attempts")]
    assert exited == ["crashed", "the candidate ended the worker: it exited", 2]
    assert "raylet" not in result.stderr + result.stdout


def test_an_operator_that_always_crashes_is_given_up_on(tmp_path, sweep, monkeypatch):
    monkeypatch.setattr(scheduler, "GIVE_UP_AFTER", 1)
    backend = kernels(tmp_path, neg="os.abort()", abs="return x.abs()")
    cases = suite(tmp_path, vectors("neg", range(1, 301)) + vectors("abs", [100, 101]))
    assert sweep(*backend, *cases, *ONE_CPU, light=True).returncode == 5
    assert sorted(row["status"] for row in rows(tmp_path)) == ["crashed"] + ["passed"] * 2 + ["skipped"] * 299


def test_a_kernel_that_segfaults_on_every_50th_call_fails(tmp_path, sweep):
    backend = kernels(
        tmp_path, "CALLS = []", neg="CALLS.append(1)\nif len(CALLS) == 50:\n    ctypes.string_at(0)\nreturn -x"
    )
    result = sweep(*backend, *suite(tmp_path, vectors("neg", range(100, 114))), *ONE_CPU, light=True)
    assert (result.returncode, "14 cases: 13 passed, 1 crashed" in result.stdout) == (5, True)
    (row,) = (row for row in outcomes(tmp_path).values() if row["status"] != "passed")
    assert (row["flags"], row["attempts"], "SIGSEGV" in row["reason"]) == (["intermittent"], 2, True)
    assert "only now and then: this case passes alone" in result.stdout


def test_a_kernel_that_damages_its_process_is_blamed_when_eager_dies_of_it(tmp_path, sweep):
    damage = "REFERENCES['aten.neg.default'] = lambda x: os.abort()\nreturn x.abs()"
    backend = kernels(tmp_path, "from harness.light_workers import REFERENCES", abs=damage, neg="return -x")
    result = sweep(*backend, *suite(tmp_path, vectors("abs", [5]) + vectors("neg", [6, 7])), *ONE_CPU, light=True)
    found = outcomes(tmp_path)
    assert (result.returncode, "retired" in result.stderr) == (5, False)
    assert {op: row["status"] for op, row in found.items()} == {
        ("abs", 5): "crashed",
        ("neg", 6): "passed",
        ("neg", 7): "passed",
    }
    assert "damages its process" in found["abs", 5]["reason"]


def test_a_signal_a_freeze_and_a_hoard_each_cost_a_worker_and_blame_nobody(tmp_path, sweep):
    preamble = ONCE + "HOARD = []\nsys.modules['orchestrator.actors.engine_process']._LEAK_BYTES = 30 << 20"
    body = f"""
        open('{tmp_path}/pids', 'a').write(f'{{os.getpid()}} ')
        if x.numel() in (signal.SIGTERM, signal.SIGSTOP) and once(f'{tmp_path}/{{x}}'):
            os.kill(os.getpid(), x.numel())
            time.sleep(60)
        if x.numel() == 100 and not HOARD:
            HOARD.append(b'x' * (40 << 20))
        return -x
    """
    cases = suite(tmp_path, vectors("neg", [int(signal.SIGTERM), int(signal.SIGSTOP), 100, 101]))
    result = sweep(*kernels(tmp_path, preamble, neg=body), *cases, *ONE_CPU, "measure.timeout_s=1.5", light=True)
    assert (result.returncode, [row["status"] for row in rows(tmp_path)]) == (0, ["passed"] * 4)
    pids = set((tmp_path / "pids").read_text().split())
    assert len(pids) == 4
    assert all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()[:2])


BAD_GPUS = """
import os, pathlib, time
from harness.light_workers import HERE, REFERENCES

gpu, notes = HERE.place.gpu, pathlib.Path("{folder}")
if gpu == "0":
    raise RuntimeError("CUDA out of memory. Tried to allocate 512.00 MiB")
if gpu == "1":
    os.abort()

def eager(x):
    if gpu == "2":
        (notes / "died").touch()
        os.abort()
    time.sleep(0.02 * (not (notes / "died").exists()))  # This leaves work for GPU 2.
    return -x

REFERENCES["aten.neg.default"] = eager
"""


def test_gpus_that_fail_with_eager_or_have_no_memory_left_are_retired_and_named(tmp_path, sweep, monkeypatch):
    monkeypatch.setattr(scheduler, "RETIRE_AFTER", 1)
    monkeypatch.setattr(pool, "_FAILED_STARTS", 1)
    (tmp_path / "gpus.py").write_text(BAD_GPUS.format(folder=tmp_path))
    backend = kernels(tmp_path, neg="return -x")
    cases = suite(tmp_path, vectors("neg", range(100, 130)))
    result = sweep(*backend, "plugins=gpus.py", *cases, "cluster.gpus=8", "cluster.simulate=true", light=True)
    assert result.returncode == 0, result.stderr
    assert [row["status"] for row in rows(tmp_path)] == ["passed"] * 30
    (notes,) = (event["notes"] for event in rows(tmp_path, "runs") if event["event"] == "finish")
    assert sorted(note.split(" of ")[0] for note in notes) == ["retired GPU 0", "retired GPU 1", "retired GPU 2"]
    assert ("out of memory" in min(notes), "retired GPU 2" in result.stderr) == (True, True)


def test_a_backend_that_crashes_as_it_loads_is_refused_and_retires_no_gpu(tmp_path, sweep, monkeypatch):
    monkeypatch.setattr(pool, "_FAILED_STARTS", 1)
    (tmp_path / "broken.py").write_text("import ctypes\nctypes.string_at(0)")
    result = sweep(*kernels(tmp_path, neg="return -x"), "plugins=broken.py", *ONE_CPU, light=True)
    assert (result.returncode, "retired" in result.stderr) == (2, False)
    assert "cannot be used: as it was loaded, it killed the worker with SIGSEGV" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("engines", [1, 3])
def test_faults_on_the_gpu_are_each_blamed_alone(tmp_path, engines):
    preamble = """
        import triton, triton.language as tl

        @triton.jit
        def stray(x, far):
            tl.store(x + far, 1.0)

        @triton.jit
        def endless(flag):
            while tl.load(flag, volatile=True) == 0:
                pass
    """
    backend = kernels(
        tmp_path,
        preamble,
        neg=guilty("stray[(1,)](x, 2**40)", "-x"),
        sin=guilty("endless[(1,)](x.new_zeros(1))", "x.sin()"),
        exp=guilty("x.new_empty(2**40)", "x.exp()"),
    )
    cases = [found for op in ("neg", "sin", "exp") for found in vectors(op, [100, 13, 101])]
    settings = "cluster.gpus=1", f"cluster.engines={engines}", "measure.timeout_s=9"
    assert run(tmp_path, *backend, *suite(tmp_path, cases), *settings).returncode == 5
    found = outcomes(tmp_path)
    assert [row["status"] for (_, size), row in found.items() if size != 13] == ["passed"] * 6
    assert [found[op, 13]["status"] for op in ("neg", "sin", "exp")] == ["crashed", "timeout", "error"]
    assert "the candidate faulted on the GPU (CUDA error: an illegal memory access" in found["neg", 13]["reason"]
    assert "OutOfMemoryError" in found["exp", 13]["reason"]
