"""`debug`, after a real sweep of kernels that fail in each way."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from harness import warm
from harness.helpers import ONE_CPU, case, finish, kernels, rows, run, start, suite

pytestmark = pytest.mark.xdist_group("debug")  # They share one sweep.

X = "T([40, 25], f32)"
BODIES = {
    "neg": "out = torch.empty_like(x)\nout[:, :16] = -x[:, :16]\nreturn out",
    "abs": "first = x[0, 0].item()\nprint('saw', first)\nctypes.CDLL(None).puts(b'in C')\nbreakpoint()\nreturn x[500]",
    "sin": "print('about to crash')\nreturn ctypes.string_at(0)",
    "cos": "return x.cos()",
    "exp": "return x.exp_().clone()",
    "relu_": "return x",
    "tanh": "return CACHE.setdefault(x.shape, x.tanh()).clone()",
}
CASES = {name: case(name, X) for name in BODIES}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    result = run(folder, *kernels(folder, "CACHE = {}", **BODIES), *suite(folder, CASES.values()), *ONE_CPU, "seed=7")
    assert result.returncode == 5, result.stderr
    by_id = {row["case_id"]: row for row in rows(folder)}
    return folder, result.stdout, {name: by_id[found.id] for name, found in CASES.items()}


@pytest.fixture(autouse=True)
def environment():
    """`debug` sets it as a worker does."""
    with mock.patch.dict(os.environ):
        os.environ.pop("PYTHONBREAKPOINT", None)  # The Ray that the tests share leaves its own debugger there.
        yield


@pytest.fixture
def debug(swept, in_process, monkeypatch):
    monkeypatch.chdir(swept[0])
    monkeypatch.setattr(sys, "breakpointhook", lambda: None)
    return lambda name, *argv: in_process("debug", CASES[name].id, *argv)


def test_a_failed_row_keeps_its_traceback_and_prints_and_names_the_users_file(swept):
    folder, summary, found = swept
    raised, crashed = found["abs"], found["sin"]
    file = folder / "kernels/abs__default/abs__default_implementation_v1.py"
    assert f" at {file}:" in raised["reason"]
    assert f'File "{file}"' in raised["traceback"] and "return x[500]" in raised["traceback"]
    assert all(text in raised["printed"] for text in ("saw ", "in C", "breakpoint() was skipped"))
    assert (crashed["printed"], "sin__default_implementation_v1.py" in crashed["traceback"]) == (
        "about to crash\n",
        True,
    )
    assert "checker.py" not in crashed["traceback"]
    assert (found["cos"]["printed"], found["neg"]["printed"], found["neg"]["traceback"]) == (None, None, None)
    assert f"python -m orchestrator debug {raised['case_id']}" in summary


@pytest.mark.parametrize("name", [name for name in BODIES if name != "sin"])
def test_debug_gives_the_sweeps_verdict_and_exit_code(swept, debug, name):
    row = swept[2][name]
    code, out, _ = debug(name)
    assert out.splitlines()[-1] == ": ".join(filter(None, [row["status"], row["reason"]]))
    assert code == (0 if name == "cos" else 5)


def test_debug_shows_prints_on_the_sweeps_inputs_and_takes_overrides(swept, debug):
    saw = swept[2]["abs"]["printed"].splitlines()[0]
    out = debug("abs")[1]
    assert saw in out and "Traceback (most recent call last)" in out
    assert saw not in debug("abs", "seed=8")[1]
    assert debug("abs", "backend=eager")[0] == 0


def test_debug_maps_the_wrong_elements(debug):
    out = debug("neg")[1]
    assert "output [40, 25]: the tail is wrong: columns from 16 on\n  rows: all 40\n  columns: 16-24 (9 of 25)" in out
    assert "." * 16 + "#" * 9 in out


def test_a_case_need_not_have_been_swept(in_process, tmp_path):
    overrides = *kernels(tmp_path, neg="return -x"), *suite(tmp_path, [CASES["neg"], CASES["cos"]]), "cluster=cpu"
    code, _, err = in_process("debug", CASES["neg"].id[:8], *overrides)
    assert code == 0, err
    assert in_process("debug", CASES["cos"].id, *overrides)[0] == 4
    for name, message in [("c", "not a case's id"), ("relu", "not a case's id"), ("c0123", "No run in results has")]:
        code, _, err = in_process("debug", name, *overrides)
        assert (code, message in err) == (2, True)
    assert not (tmp_path / "results").exists()


def test_pdb_stops_at_a_breakpoint_and_then_in_the_frame_that_raised(swept):
    process = start(swept[0], "debug", CASES["abs"].id, "--pdb", stdin=subprocess.PIPE)
    out, err = process.communicate("p 'before', x.shape\nc\np 'after', first\nc\n", timeout=200)
    first = swept[2]["abs"]["printed"].split()[1]
    assert "('before', torch.Size([40, 25]))" in out and f"('after', {first})" in out, (process.returncode, err)
    assert process.returncode == 5


def test_pdb_stops_beside_wrong_results(debug, monkeypatch, tmp_path):
    (tmp_path / "typed").write_text("p int(wrong['output'].sum()), torch.equal(expected, -inputs[0])\nc\n")
    with (tmp_path / "typed").open() as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        assert "(360, True)" in debug("neg", "--pdb")[1]


def test_a_crash_is_reported_with_its_line_and_a_script(swept, tmp_path):
    process = start(swept[0], "debug", CASES["sin"].id, "--repro", tmp_path / "crash.py")
    result = finish(process)
    assert (result.returncode, result.stdout.splitlines()[-1][:40]) == (5, "crashed: the candidate killed the proces")
    assert "sin__default_implementation_v1.py" in result.stderr and "killed by signal 11" in result.stderr


# Runs scripts in turn in one process, in which this package cannot be imported.
EACH_SCRIPT = """
import runpy, sys
sys.modules["orchestrator"] = None
sys.breakpointhook = lambda: None
for script in sys.argv[1:]:
    try:
        runpy.run_path(script)
    except Exception as error:
        print("failed:", type(error).__name__, error)
"""


def test_a_repro_script_fails_likewise_until_the_kernel_is_mended(swept, debug, tmp_path, monkeypatch):
    from orchestrator.debugging import repro

    def outcomes():
        command = [warm.python(), "-c", EACH_SCRIPT, *(tmp_path / f"{name}.py" for name in expected)]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return [line for line in lines if line.startswith(("failed:", "This failure is gone"))]

    expected = {name: swept[2][name]["reason"].partition(";")[0] for name in ("neg", "relu_", "tanh")}
    expected |= {"abs": "IndexError index 500", "exp": "changed a read-only input"}
    monkeypatch.setattr(repro, "outcome", lambda *_: "")  # They are run below, at the cost of one import of torch.
    mine = kernels(tmp_path, "CACHE = {}", **BODIES)[0], f"backend.path={tmp_path}/kernels"
    for name in expected:
        debug(name, *mine, "--repro", tmp_path / f"{name}.py")
    assert [said in line for said, line in zip(expected.values(), outcomes(), strict=True)] == [True] * 5
    kernels(tmp_path, **{name: f"return x.{name}()" for name in expected})
    assert [line[:20] for line in outcomes()] == ["This failure is gone"] * 5
