"""The manual: its examples, typed into a shell block by block, its links, and its generated pages."""

import os
import re
import subprocess

import pytest

import orchestrator
from harness import reference, warm
from harness.helpers import ROOT, rows
from orchestrator.platform import sandbox
from orchestrator.records import Flag, Status

# What `pip install` makes of the entry point in pyproject.toml, so that the test needs no installed package.
COMMAND = "#!{python}\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n"
COMMITTER = {f"GIT_{role}_{part}": "reader" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}


def page(name):
    return (ROOT / f"docs/{name}.md").read_text()


@pytest.fixture
def follow(tmp_path):
    """Runs a page's `sh` and `python` blocks. A `text` block is part of the last output, where `...` is any text."""
    module, function = re.search(r'(?m)^orchestrator = "(.*):(.*)"', (ROOT / "pyproject.toml").read_text()).groups()
    scripts = {
        "orchestrator": COMMAND.format(python=warm.python(), module=module, function=function),
        "python": f'#!/bin/sh\nexec {warm.python()} "$@"\n',
    }
    (tmp_path / "bin").mkdir()
    for name, script in scripts.items():
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    paths = {"PATH": tmp_path / "bin", "PYTHONPATH": ROOT}
    env = os.environ | COMMITTER | {name: f"{first}:{os.environ.get(name, '')}" for name, first in paths.items()}

    def run(name):
        blocks, variables = re.findall(r"(?s)```(sh|python|text)\n(.*?)```", page(name)), ""
        assert blocks
        for kind, block in blocks:
            if kind == "text":
                parts = (re.escape(" ".join(part.split())) for part in block.split("..."))
                assert re.search(".*".join(parts), " ".join(done.stdout.split())), (block, done.stdout)  # noqa: F821
                continue
            command = ["bash", "-ec", variables + block] if kind == "sh" else [warm.python(), "-c", block]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            code = re.search(r"# exits (\d)", block)
            assert done.returncode == (int(code[1]) if code else 0), block + done.stdout + done.stderr
            variables += "".join(re.findall(r'(?m)^\w+=".*"\n', block))

    return run


def test_a_first_kernel_and_then_a_nightly_job(follow, tmp_path, triton_device):
    follow("first-kernel")
    last = sorted(rows(tmp_path), key=lambda row: row["measured_at"])[-2:]
    assert [(row["status"], bool(row["speedup"])) for row in last] == [("passed", triton_device == "cuda")] * 2
    follow("nightly")


@pytest.mark.parametrize(
    "name", ["faster-model", "collectives", "tune", "evaluate", "analysis", "regressions", "configuration", "python"]
)
def test_each_command_gives_the_exit_code_and_the_output_shown(follow, name):
    if name == "evaluate" and sandbox.why_unsupported():
        pytest.skip("this machine cannot confine a process")
    follow(name)


def test_the_generated_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run python -m harness.reference"


def test_the_manual_names_every_status_flag_and_public_name():
    assert [name for name in orchestrator.__all__ if f"`{name}`" not in page("configuration")] == []
    assert [name for name in (*Status, *Flag) if f"`{name}`" not in page("checking")] == []
    assert all(getattr(orchestrator, name) for name in orchestrator.__all__)


def test_links_and_the_pages_that_the_code_names_lead_somewhere():
    links = []
    for file in (*ROOT.glob("*.md"), ROOT / "results/README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", file.read_text())
        found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
        links += [(file, file.parent / path if path else file, anchor) for path, anchor in found]
    for file in (*ROOT.glob("orchestrator/**/*.py"), *ROOT.glob("conf/**/*.yaml")):
        found = re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())
        links += [(file, ROOT / path, anchor) for path, anchor in found]
    for file, target, anchor in links:
        assert target.exists(), (file, target)
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", one.lower().replace(" ", "-")) for one in headings], (file, anchor)
