"""Bad kernels, in real Ray workers."""

import psutil
import pytest

from tests.helpers import ONE_CPU, kernels, rows, run, suite, vectors

TWO_CPUS = ("cluster=cpu", "cluster.cpu_workers=2", "measure=check")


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
    ops = ["neg", "cos", "exp", "tanh", "test.fragile.default"]
    cases = suite(tmp_path, [found for op in ops for found in vectors(op, [100, 13, 101])])
    result = sweep(*backend, *cases, *ONE_CPU, "measure=check", "plugins=fragile.py")

    assert result.returncode == 5
    found = outcomes(tmp_path)
    assert len(found) == 15
    expected = [
        ("neg", "crashed", "the candidate killed the worker with SIGSEGV (Segmentation fault) at neg__default/"),
        ("cos", "error", "raised SystemExit"),
        ("exp", "error", "can't allocate memory"),
        ("fragile", "reference_failed", "the reference killed the worker with SIGABRT"),
    ]
    assert_only_13_fails(found, expected)
    assert (found["neg", 13]["attempts"], found["tanh", 13]["status"]) == (2, "passed")
    children = [int(pid) for pid in (tmp_path / "children").read_text().split()]
    assert len(children) > 2
    assert all(map(is_gone, children))


def test_so_do_an_exit_and_a_hang_and_ray_says_nothing_of_them(tmp_path):
    hang = "ctypes.PyDLL(None).sleep(600)"  # holds the GIL
    backend = kernels(tmp_path, abs=guilty("os._exit(3)", "x.abs()"), neg=guilty(hang, "-x"))
    cases = suite(tmp_path, [found for op in ("abs", "neg") for found in vectors(op, [100, 13, 101])])
    result = run(tmp_path, *backend, *cases, *TWO_CPUS, "measure.timeout_s=2", light=True)

    assert result.returncode == 5
    found = outcomes(tmp_path)
    assert len(found) == 6
    expected = [
        ("abs", "crashed", "the candidate ended the worker: it exited"),
        ("neg", "timeout", "the candidate did not finish within measure.timeout_s=2"),
    ]
    assert_only_13_fails(found, expected)
    assert "raylet" not in result.stderr + result.stdout


def test_an_operator_that_always_crashes_is_given_up_on(tmp_path, sweep):
    backend = kernels(tmp_path, neg="os.abort()", abs="return x.abs()")
    cases = suite(tmp_path, vectors("neg", range(1, 2001)) + vectors("abs", [100, 101]))
    assert sweep(*backend, *cases, *ONE_CPU, light=True).returncode == 5
    statuses = sorted(row["status"] for row in rows(tmp_path))
    assert statuses == ["crashed"] * 3 + ["passed"] * 2 + ["skipped"] * 1997


def test_a_worker_that_a_kernel_has_filled_with_garbage_is_replaced(tmp_path, sweep):
    note_pid = f"open('{tmp_path}/pids', 'a').write(f'{{os.getpid()}} ')\n"
    preamble = "HOARD = []\nsys.modules['orchestrator.actors.worker']._LEAK_BYTES = 200 << 20"
    backend = kernels(tmp_path, preamble, neg=note_pid + guilty("HOARD or HOARD.append(torch.ones(60 << 20))", "-x"))
    assert sweep(*backend, *suite(tmp_path, vectors("neg", [13, 100])), *ONE_CPU, "measure=check").returncode == 0
    assert len(set((tmp_path / "pids").read_text().split())) == 2


BAD_GPUS = """
import os, pathlib, ray, time
from tests.light_workers import REFERENCES

gpu, notes = str(ray.get_gpu_ids()[0]), pathlib.Path("{folder}")
if gpu == "0":
    os.abort()

def eager(x):
    if gpu == "1":
        (notes / f"died-{{x}}").touch()
        os.abort()
    if (notes / f"died-{{x}}").exists():
        (notes / f"ran-{{x}}").touch()
    time.sleep(0.3 * (len(list(notes.glob("ran-*"))) < 3))  # so that work is left when GPU 1 is found out
    return -x

REFERENCES["aten.neg.default"] = eager
"""


def test_gpus_that_fail_with_eager_are_retired_and_named(tmp_path, sweep):
    (tmp_path / "gpus.py").write_text(BAD_GPUS.format(folder=tmp_path))
    backend = kernels(tmp_path, neg="time.sleep(0.005)\nreturn -x")
    cases = suite(tmp_path, vectors("neg", range(100, 220)))
    result = sweep(*backend, "plugins=gpus.py", *cases, "cluster.gpus=3", "cluster.simulate=true", light=True)
    assert result.returncode == 0, result.stderr
    assert [row["status"] for row in rows(tmp_path)] == ["passed"] * 120
    (notes,) = (event["notes"] for event in rows(tmp_path, "runs") if event["event"] == "finish")
    assert sorted(note.split(" of ")[0] for note in notes) == ["retired GPU 0", "retired GPU 1"]
    assert "retired GPU 1" in result.stderr


@pytest.mark.gpu
def test_faults_on_the_gpu_are_each_blamed_alone(tmp_path):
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
    assert run(tmp_path, *backend, *suite(tmp_path, cases), "cluster.gpus=1", "measure.timeout_s=9").returncode == 5
    found = outcomes(tmp_path)
    assert [row["status"] for (_, size), row in found.items() if size != 13] == ["passed"] * 6
    assert [found[op, 13]["status"] for op in ("neg", "sin", "exp")] == ["crashed", "timeout", "error"]
    assert "the candidate faulted on the GPU (CUDA error: an illegal memory access" in found["neg", 13]["reason"]
    assert "OutOfMemoryError" in found["exp", 13]["reason"]
