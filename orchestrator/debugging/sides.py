"""Both sides of a problem's case, or of a tuned one, as plain functions. A script from `--repro` starts with this."""

from pathlib import Path
from typing import Any

import torch

from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.backends.loading.tuning.table import read_table
from orchestrator.debugging.script_secrets import settings_source
from orchestrator.engine.checking import settings
from orchestrator.engine.inputs.prepare import prepare, subject_of
from orchestrator.notation import mapped
from orchestrator.operators.operator import Kernel
from orchestrator.records import Case


def source(code: SourceBundle, case: Case, device: str) -> str:
    """Lines of Python that bind the names `reference` and `kernel`."""
    origins = {name: str(path) for name, path in code.origins.items()}
    arguments = [*map(repr, (case.op, case.args, device)), settings_source(code.backend)]
    arguments += map(repr, (code.plugins, origins, code.problems))
    lines = [f"from {__name__} import load", "", "reference, kernel = load(", *(f"    {one}," for one in arguments)]
    return "\n".join([*lines, ")"])


def load(
    op: str,
    args: str,
    device: str,
    backend: dict[str, Any],
    plugins: list[str],
    origins: dict[str, str],
    problems: list[str],
) -> tuple[Kernel, Kernel]:
    """From the user's own files, as they are now."""
    code = SourceBundle(backend, plugins, origins=mapped(origins, str, Path), problems=problems)
    code.tuned = read_table(backend["tuned"]) if backend.get("tuned") else None
    with settings.pinned():
        kernel: Any = code.load_in_place().kernel(subject_of(op))
        prepared = prepare(Case("", op, args, ""), torch.empty(0, device=device).device)
        prepared = prepared.completed() if prepared.call.operator.is_pending else prepared
        return prepared.call.op, prepared.call.operator.adopt(kernel)
