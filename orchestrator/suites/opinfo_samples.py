"""Writes the rows of `suite=opinfo`: `python -m orchestrator.suites.opinfo_samples FILE`."""

import contextlib
import itertools
import random
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.operators.families import ALLOCATORS, family
from orchestrator.platform.torch_compat import OperatorObserver, OpOverload, base_name, opinfo_database, tree_leaves
from orchestrator.suites.capture import write_rows
from orchestrator.suites.recorder import CallRecorder, RecordedCall

_MAX_SAMPLES = 24  # of one OpInfo and dtype; a few have thousands
# Functions that go by another name than the aten operators under them.
_ALSO = {"conv1d", "conv2d", "conv_transpose2d", "interpolate", "pad", "cross_entropy", "fft", "fft2", "__getitem__"}
_FILLER = 3  # Neither 0 nor 1, which a fill that does nothing would get right.


class _FilledAllocations(OperatorObserver):
    """The target of a `copy_` or `fill_` is often new memory, whose leftovers would become part of the case's id."""

    def handle(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if base_name(op) in ALLOCATORS and result.layout == torch.strided:
            result.as_strided([result.untyped_storage().nbytes() // result.itemsize], [1]).fill_(_FILLER)
        return result


def _calls(info: Any, dtype: torch.dtype) -> list[RecordedCall]:
    # Seeded for each entry, so that a case's values, and with them its id, do not depend on the other entries.
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    backward = dtype is torch.float32 and info.supports_autograd
    found: list[RecordedCall] = []
    for sample in list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=backward), _MAX_SAMPLES)):
        attempt = CallRecorder(values=True)
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # some samples are meant to fail
            with _FilledAllocations(), attempt:
                result = info.op(sample.input, *sample.args, **sample.kwargs)
            for output in tree_leaves(result)[:1] if backward else ():
                if isinstance(output, torch.Tensor) and output.requires_grad:
                    grad = torch.randn(output.shape, dtype=output.dtype)
                    with _FilledAllocations(), attempt:
                        output.backward(grad)
            found += attempt.calls
    return list(dict.fromkeys(found))


def main(path: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = []
    for info in opinfo_database():
        name = info.name.rpartition(".")[2]
        if (family(f"aten.{name}.default") == "other" and name not in _ALSO) or info.name.startswith(
            ("masked.", "sparse.")
        ):
            continue
        if "empty" in name or "attention" in name:  # uninitialised values, and kernels that exist on one device only
            continue
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            if dtype in info.supported_dtypes("cpu"):
                calls = _calls(info, dtype)
                rows += [(op, f"opinfo/{info.name}", args, 1) for op, args in calls if family(op) != "other"]
    write_rows(Path(path), rows)


if __name__ == "__main__":
    main(sys.argv[1])
