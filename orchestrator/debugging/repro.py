"""`--repro`: a script that fails as a case did, with only PyTorch and the user's kernel."""

import base64
import io
import os
import re
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from orchestrator.backends import Backend
from orchestrator.backends.directory import DirectoryBackend
from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.debugging import script_secrets, sides
from orchestrator.engine.checking.verdict import Evidence, Verdict, WrongOutput
from orchestrator.engine.inputs.operands import Operands, OperandSlot
from orchestrator.engine.inputs.prepared_call import PreparedCall
from orchestrator.errors import UserError
from orchestrator.notation import TensorSpec
from orchestrator.operators.specs import torch_value
from orchestrator.records import Case, Status
from orchestrator.redaction import shorten

_MAX_EMBEDDED_BYTES = 1 << 20  # Larger inputs go in a file beside the script.


@dataclass(frozen=True)
class SavedInputs:
    """A round's inputs on the host, where they outlive a fault on the GPU."""

    prepared: PreparedCall
    slots: list[OperandSlot]
    device: str
    rounds: list[tuple[torch.Tensor, torch.Tensor]]

    @classmethod
    def of(cls, evidence: Evidence) -> "SavedInputs":
        def on_host(operands: Operands) -> tuple[torch.Tensor, torch.Tensor]:
            return operands.frozen.cpu(), operands.writable.cpu()

        inputs = evidence.inputs
        rounds = [on_host(operands) for operands in (*evidence.earlier_inputs, inputs)]
        return cls(inputs.prepared, inputs.slots, inputs.frozen.device.type, rounds)


def write(file: Path, case: Case, inputs: SavedInputs, verdict: Verdict, code: SourceBundle, backend: Backend) -> None:
    prepared, operator = inputs.prepared, inputs.prepared.call.operator
    if operator.reference_source and not code.tuned:
        needs = "PyTorch"
        both_sides = f"{_kernel_source(code, backend, operator.name)}\nreference = {operator.reference_source}"
    else:
        needs = "PyTorch, the orchestrator" + ("" if operator.reference_source else ", the problem")
        both_sides = sides.source(code, case, inputs.device)
    wrong = verdict.failure.wrong_outputs if verdict.failure else ()
    located = () if prepared.rule.observe else wrong  # What such a rule compares is derived, and is in no output.
    saved = io.BytesIO()
    torch.save({"rounds": inputs.rounds, "wanted": [(_own(one.truth), _own(one.eager)) for one in located]}, saved)
    data_file = file.with_name(f"{file.name}.pt") if saved.tell() > _MAX_EMBEDDED_BYTES else None
    numbers = iter(range(len(inputs.slots)))
    call = prepared.call.map(TensorSpec, lambda _: _Source(f"inputs[{next(numbers)}]"))
    template = jinja2.Template(
        Path(__file__).with_name("repro.py.jinja").read_text(), trim_blocks=True, keep_trailing_newline=True
    )
    script = template.render(
        case=_one_line(f"{case.op} {case.args}"),
        reason=_one_line(f"{verdict.status}: {verdict.reason}"),
        device=inputs.device,
        needs=needs,
        both_sides=both_sides,
        tensors=map(_tensor_source, inputs.slots),
        args=_source(call.args),
        kwargs=_source(call.kwargs),
        compares=verdict.status is Status.INCORRECT,
        equal_values=bool(wrong),
        wrong_outputs=[_comparison(one, inputs.slots) for one in located],
        data_file=data_file and repr(data_file.name),
        data=None if data_file else base64.encodebytes(zlib.compress(saved.getvalue())).decode(),
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(script, encoding="utf-8")
        if data_file:
            data_file.write_bytes(saved.getbuffer())
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None


def outcome(file: Path, timeout_s: float, backend: dict[str, Any]) -> str | None:
    """Runs the script. Gives the last thing that it said as it failed, or None if it did not fail."""
    try:
        done = subprocess.run(
            [sys.executable, file],
            env=os.environ | script_secrets.variables(backend),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {timeout_s:g} s"
    if done.returncode < 0:
        return f"it was killed by signal {-done.returncode}"
    return (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1] if done.returncode else None


class _Source(str):
    """Text that goes into the script as it is."""


def _source(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_source(item)}' for key, item in value.items())}}}"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and repr(value).lstrip("-") in ("inf", "nan"):
        return f"float('{value}')"
    return value if isinstance(value, _Source) else repr(value)


def _tensor_source(slot: OperandSlot) -> str:
    spec, buffer = slot.spec, "writable" if slot.writable else "read_only"
    layout = f"{torch_value(spec.dtype)}, {spec.shape}, {spec.strides}, {spec.offset}"
    return f"tensor({buffer}, {slot.start}, {slot.stop}, {layout})"


def _comparison(wrong: WrongOutput, slots: list[OperandSlot]) -> dict[str, str]:
    """Labels are `output`, `output 2.1` and `input 'name' after the call`, the last with its place if in a list."""
    if written := re.fullmatch(r"input '(.*)' after the call(?: \((\d+)\))?", wrong.label):
        expression = f"inputs[{written[2] or [slot.name for slot in slots].index(written[1])}]"
    else:
        expression = "got" + "".join(f"[{index}]" for index in re.findall(r"\d+", wrong.label))
    bound = wrong.difference.bound
    return {
        "label": repr(wrong.label),
        "expression": f"torch.as_tensor({expression})",
        "bound": f"{bound.relative!r}, {bound.absolute!r}",
    }


def _kernel_source(code: SourceBundle, backend: Backend, op: str) -> str:
    folders = {str(origin.parent) for name, origin in code.origins.items() if name.startswith("modules/")}
    lines = [f"sys.path[:0] = {sorted(folders)!r}"] if folders else []
    lines += [f"__import__({plugin!r})" for plugin in code.plugins]
    if isinstance(backend, DirectoryBackend):
        return "\n".join([*lines, backend.standalone_source(op)])
    module, _, name = code.backend["_target_"].rpartition(".")
    settings = {key: value for key, value in code.backend.items() if key not in ("_target_", "name")}
    built = f"{name}(**{script_secrets.settings_source(settings)})"
    return "\n".join([*lines, f"from {module} import {name}\n", f"kernel = {built}.kernel(torch.ops.{op})"])


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """A view would be saved with all of its storage."""
    return tensor.to("cpu", copy=True)


def _one_line(text: str) -> str:
    return ascii(" ".join(shorten(text, head=1000).split()))[1:-1].replace("\\'", "'")
