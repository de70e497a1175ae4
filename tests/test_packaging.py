"""The package as users get it."""

import subprocess
import sys

from harness import service
from harness.helpers import ONE_CPU, ROOT, rows, run, suite, vectors
from tests.backends.folders import write


def test_the_wheel_runs_a_sweep_evaluate_and_tune_from_any_folder(tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    install = "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site, *tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", *install], check=True)
    env = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "from orchestrator.cli.composition import CONF; print(CONF)"]
    assert subprocess.check_output(where, cwd=elsewhere, env=env, text=True).strip() == str(site / "orchestrator/conf")

    assert run(elsewhere, "operators.include=_log_softmax", *ONE_CPU, env=env).returncode == 0
    assert {row["status"] for row in rows(elsewhere)} == {"passed", "skipped"}
    assert run(elsewhere, "report", "--html", "report.html", env=env).returncode == 0
    assert "309 cases" in run(elsewhere, "plan", "suite=modern", env=env).stdout

    write(elsewhere, {"problems/1_Double.py": service.PROBLEM, "solutions/1_Double_v1.py": service.SOLUTION})
    assert "1 passed" in run(elsewhere, "evaluate", "problems", "solutions", *ONE_CPU, env=env).stdout
    write(elsewhere, {"kernels/neg/neg_implementation_v1.py": "def neg_kernel_impl(x, *, block=1):\n    return -x\n"})
    tune = "tune", "--out", "tuned.py", "backend=directory", "backend.path=kernels", "tune.space.block=1,2"
    assert "Tuned 1 of 1" in run(elsewhere, *tune, *suite(elsewhere, vectors("neg", [8])), *ONE_CPU, env=env).stdout
