"""The package as users get it."""

import subprocess
import sys

from harness.helpers import ONE_CPU, ROOT, rows, run


def test_the_wheel_runs_the_main_job_from_any_folder(tmp_path):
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
