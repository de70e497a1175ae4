"""Records the operator calls of a running model, as a suite."""

import contextlib
import csv
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from orchestrator import notation
from orchestrator.errors import Exit, UserError
from orchestrator.platform.paths import user_path
from orchestrator.platform.torch_compat import dynamo_is_loaded
from orchestrator.suites.recorder import CallRecorder

log = logging.getLogger(__name__)

_CURE = "only operators can be rows, and torch.library.custom_op makes one of a kernel"


def write_rows(path: Path, rows: Iterable[tuple[str, str, str, int]]) -> None:
    """Writes a suite as CSV. Each row is an operator, a model, arguments and a count."""
    try:
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
            writer.writerows([("operator name", "used in model", "args", "count"), *rows])
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


@contextlib.contextmanager
def capture(out: str | os.PathLike[str], model: str | None = None) -> Iterator[None]:
    """Write every operator call made inside the block, backward passes included, to a CSV file for `suite=file`.

    Views and calls on the meta device are left out, since they run nothing. Any other work that no row can stand for
    gets a warning. What was recorded is written even if the block raises.
    """
    path = user_path(out).absolute()  # The model may change the working folder.
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise UserError(f"A capture is written as CSV, so {out} has to end in .csv or .tsv.")
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not (path.parent.is_dir() and is_writable):  # now, and not after the model has run
        raise UserError(f"Cannot write {out}: its folder is missing, or it is read-only or a folder itself.")
    recorder = CallRecorder()
    recorder.triton.watch_once_imported()
    try:
        with _compiling_switched_off(), recorder:
            yield
    finally:
        recorder.triton.stop()
        _drop_unreadable_rows(recorder)
        _tell_what_is_missing(recorder)
        if calls := recorder.calls:
            write_rows(path, ((op, model or path.stem, args, n) for (op, args), n in sorted(calls.items())))
            log.info("wrote %d cases, from %d calls, to %s", len(calls), calls.total(), out)
    if not calls:
        raise UserError(f"No operator was called that a row can hold, so {out} was not written.", Exit.NOTHING)


def _compiling_switched_off() -> contextlib.AbstractContextManager[object]:
    """Dynamo is not imported just for this: it imports Triton, which a script may have yet to configure."""
    return torch.compiler.set_stance("force_eager") if dynamo_is_loaded() else contextlib.nullcontext()


def _drop_unreadable_rows(recorder: CallRecorder) -> None:
    """One row past the notation's limits would have the whole file refused."""
    calls = recorder.calls
    for call in list(calls):
        try:
            notation.parse(call.args)
        except notation.NotationError as error:
            recorder.left_out[f"{call.op}: {error}"] += calls.pop(call)


def _tell_what_is_missing(recorder: CallRecorder) -> None:
    for what, count in recorder.left_out.items():
        log.warning("left out %d calls of %s", count, what)
    for name, count in recorder.triton.counts.items():
        log.warning("left out %d launches of the Triton kernel %s: %s", count, name, _CURE)
    if readers := recorder.writes.first_readers:
        message = "left out what filled %d tensors outside PyTorch, such as an extension's kernel (%s read one): %s"
        log.warning(message, readers.total(), next(iter(readers)), _CURE)
    if recorder.on_host:
        log.warning("left out %d calls that ran on the CPU or copied from it, and kept the GPU's", recorder.on_host)
    if recorder.without_data:
        log.info("left out %d calls on meta or fake tensors, which run nothing", recorder.without_data)
