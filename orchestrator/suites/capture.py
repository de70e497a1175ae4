"""Records the operator calls of a running model, as a suite."""

import contextlib
import csv
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orchestrator import notation
from orchestrator.compat import OperatorObserver, OpOverload, base_name
from orchestrator.errors import Exit, UserError
from orchestrator.notation import TensorSpec
from orchestrator.operators.permitted import refusal
from orchestrator.operators.specs import described, spec_of

log = logging.getLogger(__name__)

_MAX_DATA_BYTES = 8192
_NO_WORK = {"_local_scalar_dense", "set_", "resize_", "record_stream", "is_pinned", "is_same_size", "_unsafe_view"}


class Recorder(OperatorObserver):
    def __init__(self, values: bool = False) -> None:
        super().__init__()
        self._describe = partial(described, describe_tensor=_with_values if values else spec_of)
        self.calls: Counter[tuple[str, str]] = Counter()
        self.left_out: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False  # A compiled model then runs eagerly, so that its operators are seen.

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (op.is_view or base_name(op) in _NO_WORK or op.namespace in ("profiler", "prim")):
            try:
                if why := refusal(str(op)):
                    raise ValueError(why)
                keywords = {key: self._describe(value) for key, value in kwargs.items()}
                self.calls[str(op), notation.spell((self._describe(args), keywords))] += 1
            except ValueError as error:
                self.left_out[f"{op}: {error}"] += 1
        return op(*args, **kwargs)


def _with_values(tensor: torch.Tensor) -> TensorSpec:
    spec = spec_of(tensor)
    if spec.span * spec.itemsize > _MAX_DATA_BYTES or tensor.is_conj() or tensor.is_neg():
        raise ValueError("its values do not fit in a row")
    storage = tensor.new_zeros(spec.span)  # so that the gaps hold nothing that varies
    first = tuple(slice(None if step else 1) for step in spec.strides)
    storage.as_strided(spec.shape, spec.strides)[first].copy_(tensor.detach()[first])
    return replace(spec, data=storage.view(torch.uint8).numpy().tobytes() if spec.span else b"")


def write_rows(path: Path, rows: Iterable[tuple[str, str, str, int]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
        writer.writerows([("operator name", "used in model", "args", "count"), *rows])


@contextlib.contextmanager
def capture(out: str | os.PathLike[str], model: str | None = None) -> Iterator[None]:
    """Write every operator call made inside the block, backward passes included, to a CSV file for `suite=file`.

    Views are left out, since they run nothing. What was recorded is written even if the block raises.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise UserError(f"A capture is written as CSV, so {out} has to end in .csv or .tsv.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):  # now, and not after the model has run
        raise UserError(f"Cannot write {out}: its folder is missing or read-only, or it is a folder itself.")
    recorder = Recorder()
    try:
        with recorder:
            yield
    finally:
        for what, count in recorder.left_out.items():
            log.warning("left out %d calls of %s", count, what)
        if recorder.calls:
            write_rows(path, ((op, model or path.stem, args, n) for (op, args), n in sorted(recorder.calls.items())))
            log.info("wrote %d cases, from %d calls, to %s", len(recorder.calls), recorder.calls.total(), out)
    if not recorder.calls:
        raise UserError(f"No operator was called, so {out} was not written.", Exit.NOTHING)
