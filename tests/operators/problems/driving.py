"""Plans and measures problems in this process, from copies of their files as a worker has them."""

import json
import tempfile
import textwrap
from pathlib import Path

from harness.helpers import Only
from orchestrator import notation
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.config import MeasureConfig, SuiteConfig
from orchestrator.engine.runner import CaseRunner
from orchestrator.operators.problems import catalog, files, planning
from orchestrator.records import Case

HEAD = "import torch\nimport orchestrator\n"
EAGER = {"_target_": "orchestrator.backends.eager.EagerBackend"}


def write(folder, contents):
    for name, content in contents.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(textwrap.dedent(content) if isinstance(content, str) else json.dumps(content))
    return folder


def problem_file(folder, source):
    return write(folder, {"problems.py": HEAD + textwrap.dedent(source)}) / "problems.py"


def cases(path, precision="fp32"):
    planned = [one for file in files.under(str(path)) for one in planning.plan_file(file, precision=precision)]
    return [Case(notation.case_id(one.op, notation.parse(one.args)), one.op, one.args, "other") for one in planned]


def folder_backend(path):
    return {"_target_": "orchestrator.backends.directory.DirectoryBackend", "path": str(path)}


def measured(path, kernel=None, backend=EAGER, device="cpu", precision="fp32", **settings):
    """A row for each case, against `kernel` if there is one, and else against `backend`."""
    code = collect_sources(backend, [], SuiteConfig("problems", str(path)))
    with tempfile.TemporaryDirectory() as folder:

        def load():
            loaded = code.load(Path(folder))
            return Only(kernel) if kernel else loaded

        runner = CaseRunner(load, device, MeasureConfig(**{"timing": False} | settings))
        try:
            return [runner.measure(case) for case in cases(path, precision)]
        finally:
            catalog.use([])


def statuses(rows):
    return [row.status for row in rows]
