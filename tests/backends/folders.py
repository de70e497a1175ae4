"""Kernel folders to test with. Their kernels take no arguments, and return whatever shows which code ran."""

import subprocess
import sys
import textwrap

from orchestrator.backends.directory import DirectoryBackend
from orchestrator.backends.loading.source_bundle import collect_sources

TARGET = "orchestrator.backends.directory.DirectoryBackend"
RELU, RELU_ = "aten.relu.default", "aten.relu_.default"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))
    return root


def kernel_file(name, head="", body="return impl.answer()"):
    text = f"{textwrap.dedent(head)}\ndef {name}_kernel_impl():\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    return {f"{name}/{name}_implementation_v1.py": text}


def code_of(root, plugins=()):
    return collect_sources({"_target_": TARGET, "path": str(root)}, [str(plugin) for plugin in plugins])


def standalone(root, op):
    script = DirectoryBackend(str(root)).standalone_source(op) + "print(kernel())"
    result = subprocess.run([sys.executable, "-I", "-c", script], capture_output=True, text=True, cwd="/")
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
