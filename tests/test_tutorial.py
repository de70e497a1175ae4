"""The tutorial, typed into a shell block by block."""

import os
import re
import subprocess

from harness import warm
from harness.helpers import ROOT, rows

# What `pip install` makes of the entry point in pyproject.toml, so that the test needs no installed package.
COMMAND = "#!{python}\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n"


def test_each_command_gives_the_exit_code_and_the_output_shown(tmp_path, triton_device):
    module, function = re.search(r'(?m)^orchestrator = "(.*):(.*)"', (ROOT / "pyproject.toml").read_text()).groups()
    command, work = tmp_path / "orchestrator", tmp_path / "work"
    command.write_text(COMMAND.format(python=warm.python(), module=module, function=function))
    command.chmod(0o755), work.mkdir()
    paths = {"PATH": tmp_path, "PYTHONPATH": ROOT}
    env = os.environ | {name: f"{first}:{os.environ.get(name, '')}" for name, first in paths.items()}

    blocks = re.findall(r"```(sh|text)\n(.*?)```", (ROOT / "docs/first-kernel.md").read_text(), re.DOTALL)
    for kind, block in blocks:
        if kind == "sh":
            done = subprocess.run(["bash", "-ec", block], cwd=work, env=env, capture_output=True, text=True)
            assert done.returncode == (5 if "# exits 5" in block else 0), done.stdout + done.stderr
        else:
            assert block.strip() in done.stdout
    last = sorted(rows(work), key=lambda row: row["measured_at"])[-2:]
    assert [(row["status"], bool(row["speedup"])) for row in last] == [("passed", triton_device == "cuda")] * 2
