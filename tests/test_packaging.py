"""The package as users get it, and the manual that describes it."""

import re
import subprocess
import sys
from dataclasses import asdict

import orchestrator
from harness.helpers import ONE_CPU, ROOT, rows, run
from orchestrator.cli import composition
from orchestrator.config import Config, flattened
from orchestrator.records import Flag, Status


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


def test_the_manual_names_every_setting_option_status_flag_and_public_name():
    settings, checking = ((ROOT / "docs" / page).read_text() for page in ("configuration.md", "checking.md"))
    options = [option for group in composition.GROUPS for option in composition.options(group)]
    named = [*flattened(asdict(Config())), *options, *orchestrator.__all__]
    assert [name for name in named if f"`{name}`" not in settings] == []
    assert [name for name in (*Status, *Flag) if f"`{name}`" not in checking] == []
    assert all(getattr(orchestrator, name) for name in orchestrator.__all__)


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "results/README.md", *(ROOT / "docs").glob("*.md")):
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], (
                    page,
                    anchor,
                )
