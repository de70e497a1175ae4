"""What a sweep's exit code, terminal and exports make of the checker's failures, of noisy times and of secrets."""

import base64
import gzip
import json
import re
import sys
import threading

import pyarrow.parquet as pq
import pytest

from harness.helpers import ONE_CPU, kernels, rows, suite, vectors
from harness.lakes import Synthetic, cases
from orchestrator import benchmark, check
from orchestrator.actors import pool
from orchestrator.analysis.summary import summarise
from orchestrator.engine.checking import settings
from orchestrator.engine.checking.verdict import Verdict
from orchestrator.engine.pipeline import Result
from orchestrator.engine.timing.methods import Timing
from orchestrator.engine.timing.sampling import Samples
from orchestrator.lake.writer import as_parquet

SECRET = "Zq8vXw3kLp0madeUp7Rt"
FILES = ("--html", "page.html", "--markdown", "note.md", "--junit", "tests.xml")
# A bug for one operator: in the engine, and in the code around it. The fork server imports it, since a plugin may not.
BUGS = {
    "engine": "from orchestrator.operators import cost\nreal = cost.bytes_moved\n"
    "cost.bytes_moved = lambda call, *rest: 1 / 0 if 'abs' in str(call.op) else real(call, *rest)",
    "runner": "from orchestrator.engine import runner\nreal = runner.as_row\n"
    "runner.as_row = lambda case, result: 1 / 0 if 'abs' in case.op else real(case, result)",
}


def exported(folder):
    """The text of every export, with the data that a page holds compressed."""
    text = "".join((folder / name).read_text() for name in FILES[1::2] if (folder / name).exists())
    return text + "".join(gzip.decompress(base64.b64decode(one)).decode() for one in re.findall(r"H4sI[\w+/=]+", text))


@pytest.mark.parametrize("bug", BUGS)
def test_a_failure_of_the_checker_ends_a_sweep_with_exit_1(bug, tmp_path, sweep, monkeypatch):
    class Planting(pool.Worker):
        def place(self, *arguments):
            sys.path.append(str(tmp_path))
            sys.modules["orchestrator.actors.fork_server"].ENGINE = "planted"
            return super().place(*arguments)

    monkeypatch.setattr(pool, "Worker", Planting)
    (tmp_path / "planted.py").write_text(f"from orchestrator.actors.engine_process import preload, serve\n{BUGS[bug]}")
    listed = suite(tmp_path, [*vectors("neg", [8]), *vectors("abs", [8])])
    done = sweep(*listed, *ONE_CPU, "backend=eager", "measure.timing=false", *FILES[2:])
    passed, broken = sorted(rows(tmp_path), key=lambda row: row["op"], reverse=True)
    assert (done.returncode, passed["status"], broken["status"]) == (1, "passed", "check_failed")
    assert "ZeroDivisionError" in broken["traceback"] and "such as: the checker" in done.stdout
    assert '<error message="check_failed' in exported(tmp_path) and "### The checker failed" in exported(tmp_path)


def test_a_comparison_with_a_failure_of_the_checker_exits_1(tmp_path, in_process):
    lake, listed = Synthetic(tmp_path / "lake"), cases(40)
    base = lake.add(listed[1:])
    new = lake.add(listed, lambda row: {"status": "check_failed"} if row["case_id"] == listed[0]["case_id"] else {})
    code, out, _ = in_process("compare", base, new, lake.uri)
    assert (code, "The checker failed" in out) == (1, True)


@pytest.mark.parametrize("which", ["device", "call"])
def test_either_speedup_with_too_wide_an_interval_is_flagged(which):
    steady, noisy = Samples((9.0, 9.2, 9.1), (3.0, 3.2, 3.1)), Samples((9.0, 900.0, 9.1), (3.0, 3.2, 3.1))
    times = {"device": steady, "call": steady}
    assert Result(Verdict(), timing=Timing("burst", "budget", **times)).flags == []
    assert Result(Verdict(), timing=Timing("burst", "budget", **times | {which: noisy})).flags == ["noisy"]


def test_a_noisy_speedup_is_in_no_summary(tmp_path, in_process):
    lake, listed = Synthetic(tmp_path / "lake"), cases(8)
    noisy = {"flags": ["noisy"], "reference_us": 460.0, "candidate_us": 10.0}
    lake.add(listed, lambda row: noisy if row["case_id"] == listed[5]["case_id"] else {}, noise=0)
    total = summarise(lake.reader(), lake.reader().find("latest")).total
    assert (total["passed"], total["timed"], total["max_speedup"]) == (8, 7, pytest.approx(1.25))
    code, out, _ = in_process("report", lake.uri, *FILES[:2])
    assert (code, "1 case had times too noisy" in out, "46.0" in out) == (0, True, False)
    assert "1 had times too noisy to use" in exported(tmp_path)


def test_no_secret_of_a_sweep_reaches_the_lake_the_terminal_or_an_export(tmp_path, sweep, monkeypatch):
    monkeypatch.setenv("DRIVERS_TOKEN", f"{SECRET}1")  # The workers' Ray is already running, and lacks it.
    body = f"""
        os.environ["WORKERS_TOKEN"] = "{SECRET}" + "2"
        said = " ".join(["{SECRET}" + "1", os.environ["WORKERS_TOKEN"], 'password: {SECRET}'])
        print(said, "HF_TOKEN={SECRET}", "-" * 3990)
        raise ValueError(said)
    """
    backend = kernels(tmp_path, neg=body)
    done = sweep(*suite(tmp_path, vectors("neg", [8])), *ONE_CPU, *backend, f"tags.token={SECRET}", "--json", *FILES)
    stored = str([pq.read_table(file).to_pylist() for file in (tmp_path / "results").rglob("*.parquet")])
    assert "ValueError: *** *** password: ***" in json.loads(done.stdout)["failures"][0]["reason"]
    assert SECRET[-8:] not in stored + done.stdout + done.stderr + exported(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        ("report", *FILES[:2]),
        ("report", "--json"),
        ("compare", *FILES),
        *(("compare", flag) for flag in ("--json", "--csv")),
        *(("query", "select reason from measurements", *flags) for flags in ([], ["--json"], ["--csv"])),
    ],
)
def test_a_secret_that_an_older_lake_holds_is_in_no_output(command, tmp_path, in_process, monkeypatch):
    monkeypatch.setattr("harness.lakes.serialise", as_parquet)
    monkeypatch.setenv("MY_TOKEN", f"{SECRET}1")
    lake, failure = Synthetic(tmp_path / "lake"), {"status": "error", "reason": f"GITHUB_TOKEN={SECRET} {SECRET}1"}
    runs = lake.add(cases(4)), lake.add(cases(4), lambda row: failure)
    _, out, err = in_process(*command, *(runs if command[0] == "compare" else ()), lake.uri)
    shown = out + err + exported(tmp_path)
    assert "GITHUB_TOKEN=*** ***" in shown and SECRET not in shown


def test_results_held_in_memory_have_no_secret():
    from orchestrator import Unsupported

    for kind in (ValueError, Unsupported):

        def kernel(x, kind=kind):
            raise kind(f"CI_JOB_TOKEN={SECRET}")

        shown = repr(check(kernel, "neg", "T([3], f32)")) + str(
            benchmark({"v1": kernel}, "neg", "T([3], f32)").to_pylist()
        )
        assert "CI_JOB_TOKEN=***" in shown and SECRET not in shown


def test_checks_from_two_threads_take_turns_and_leave_the_settings_as_they_were():
    before, entered, release, results = settings.read(), threading.Event(), threading.Event(), []

    def first(x):
        entered.set()
        release.wait(0.05)
        return -x

    def second(x):
        release.set()
        thread.join()
        return -x

    thread = threading.Thread(target=lambda: results.append(check(first, "neg", "T([3], f32)", device="cpu")))
    thread.start()
    entered.wait()
    results.append(check(second, "neg", "T([3], f32)", device="cpu"))
    assert [result.status for result in results] == ["passed", "passed"]
    assert settings.read() == before
