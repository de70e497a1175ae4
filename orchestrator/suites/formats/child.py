"""Parses files in a child process with a memory limit.

A few kilobytes of Parquet, Arrow or JSON can stand for gigabytes, and pyarrow aborts on some damaged files. In a child,
either ends as an error message, whatever the format. The child is a new interpreter, since a fork would inherit the
threads and the CUDA context of its parent.
"""

import contextlib
import gc
import itertools
import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator

import psutil

from orchestrator.suites.formats.columns import FormatError, Record
from orchestrator.suites.formats.limits import MAX_BYTES, MAX_MEMORY, Budget, TooLarge

_BATCH_ROWS = 256
# Thread pools and Arrow's own allocator reserve address space that they never use, and the limit would count it.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}


class ChildParser:
    """One child for all the files of a suite. It starts with the first file that needs it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def records(self, parse: Callable[[], Iterator[Record]], budget: Budget) -> Iterator[Record]:
        """Runs `parse` in the child, and charges the budget for the records that it makes."""
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((parse, budget), process.stdin)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            cause = self.close() or f"exit code {process.returncode}"
            raise FormatError(f"it is damaged or too large, and the process that read it died: {cause}") from None
        if isinstance(reply, FormatError):
            raise reply
        batches, spent = reply
        budget.size, budget.rows = spent.size, spent.rows
        return (Record(*values) for batch in batches for values in pickle.loads(batch))

    def close(self) -> str:
        """Ends the child, and returns the last line of its standard error."""
        process, self._process = self._process, None
        if process is None:
            return ""
        process.kill()
        return process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2].strip()


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as it; it.serve()"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | _ENVIRONMENT)


def serve() -> None:
    """The child's loop: answers each request with its records, or with the reason why there are none."""
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(ValueError):  # The limit that it inherited is lower still.
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_MEMORY, hard))
    gc.disable()  # Parsed JSON has no cycles, and looking for them takes longer than parsing.
    while True:
        parse, budget = pickle.load(sys.stdin.buffer)
        pickle.dump(_reply(parse, budget), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _reply(parse: Callable[[], Iterator[Record]], budget: Budget) -> tuple[list[bytes], Budget] | FormatError:
    batches = []
    try:
        records = parse()
        while batch := list(itertools.islice(records, _BATCH_ROWS)):
            batches.append(pickle.dumps([tuple(record) for record in batch]))
            listed_models = sum(len(record.model[1:]) for record in batch if isinstance(record.model, list))
            budget.spend(size=len(batches[-1]), rows=len(batch) + listed_models)
    except MemoryError:
        limits = f"{MAX_MEMORY >> 30} GB of memory to read; a suite may expand to {MAX_BYTES >> 20} MB"
        return TooLarge(f"it is too large or damaged: it takes more than {limits}")
    except FormatError as error:
        return error
    except RecursionError:
        return FormatError("it nests too deeply")
    return batches, budget
