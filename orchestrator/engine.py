"""Measures cases on one device: prepare, check, time, check again."""

import hashlib
import platform
import socket
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import psutil
import torch

import orchestrator
from orchestrator.backends import Backend, runs_triton
from orchestrator.checking import tampering
from orchestrator.checking.checker import CandidateError, CandidateGuard, CaseChecker, Kernel
from orchestrator.checking.structure import Incorrect
from orchestrator.compat import OpOverload
from orchestrator.config import MeasureConfig
from orchestrator.errors import Unsupported, UserError, describe
from orchestrator.inputs.operands import Operands, seed_of
from orchestrator.inputs.prepare import PreparedCall, prepare
from orchestrator.operators.draw import Round
from orchestrator.operators.migration import current_name
from orchestrator.operators.operator import find_operator
from orchestrator.operators.sequence import NeedsGpu
from orchestrator.records import Case, Environment, Flag, Measurement, Side, Status
from orchestrator.timing.cupti import CuptiError
from orchestrator.timing.gpu import Gpu
from orchestrator.timing.sampling import Sampler
from orchestrator.timing.timers import Timer, make_timer

INTERPRETER_ELEMENTS = 2**18  # about a second for each case's rounds
# Host memory is not guarded by an exception, so a case needs room for both sides, their outputs and a wide reference.
_CPU_COPIES = 10
# With only a few elements a wrong kernel can be right by luck, so such cases get more rounds.
_FEW_ELEMENTS, _EXTRA_ROUNDS = 64, 8


class Skipped(Exception):
    pass


class Engine:
    def __init__(
        self,
        load_backend: Callable[[], Backend],
        device: str,
        config: MeasureConfig,
        seed: int = 0,
        memory_share: float = 1.0,
        announce: Callable[[Side], None] = lambda side: None,
    ) -> None:
        """`announce` hears whose code is about to run. `memory_share` is this process's part of the host's memory."""
        self.device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._config, self._seed, self._memory_share = config, seed, memory_share
        self._flags = tampering.pin()
        self._gpu = Gpu(self.device, timing=config.timing) if device == "cuda" else None
        self._timer = make_timer(self.device, config.timer) if config.timing else None
        self._guard = CandidateGuard(self.device, announce)
        self._process = psutil.Process()
        try:
            with self._guard.candidate(importing=True):
                self._backend = load_backend()
                self._digest = str(self._backend.digest())
        except (CandidateError, Incorrect, Unsupported, tampering.ProcessDamaged) as error:
            raise UserError(f"The backend or a plugin cannot be used: it {error}") from None
        self._kernels: dict[OpOverload, Kernel | Exception] = {}

    def environment(self) -> Environment:
        gpu = self._gpu
        versions = {
            "orchestrator": f"{orchestrator.__version__}+{_source_digest()}",
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": _installed("triton") or _installed("pytorch-triton"),
            "cudnn": str(torch.backends.cudnn.version()) if gpu else None,
            "driver": gpu.driver if gpu else None,
        }
        card = (gpu.name, gpu.uuid, gpu.memory_bytes, gpu.copy_gb_per_s, gpu.matmul_tflops) if gpu else ()
        return Environment(socket.gethostname(), self.device.type, self._digest, versions, self._flags, *card)

    def measure(self, case: Case) -> Measurement:
        """Raises `tampering.ProcessDamaged` when the process cannot go on."""
        row, started = Measurement(case), time.perf_counter()
        self._guard.announce(Side.REFERENCE)
        prepared = None
        try:
            kernel = self._kernel(find_operator(current_name(case.op)).overload)
            prepared = prepare(case, self.device)
            self._run(kernel, prepared, row)
        except tampering.ProcessDamaged:
            raise
        except (Skipped, NeedsGpu) as error:
            row.status, row.reason = Status.SKIPPED, str(error)
        except Unsupported as error:
            row.status, row.reason = Status.UNSUPPORTED, str(error) or "the kernel declined the case"
        except Incorrect as error:
            row.status, row.reason = Status.INCORRECT, str(error)
        except CandidateError as error:
            row.status, row.reason = Status.ERROR, str(error)
        except torch.OutOfMemoryError:
            row.status, row.reason = Status.SKIPPED, self._too_large(prepared)
        except Exception as error:
            self._guard.require_context()
            row.status, row.reason = Status.REFERENCE_FAILED, describe(error)
        if row.status is not Status.PASSED:
            row.speedup = row.speedup_low = row.speedup_high = None
        row.worker_rss_bytes = self._process.memory_info().rss
        row.wall_s = time.perf_counter() - started
        return row

    def held_bytes(self) -> int:
        """Between cases: the GPU and host memory that has not been given back."""
        return (_allocated("current") if self._gpu else 0) + self._process.memory_info().rss

    def _run(self, kernel: Kernel, prepared: PreparedCall, row: Measurement) -> None:
        if prepared.adaptation:
            row.adaptation = prepared.adaptation
            row.flags.append(Flag.ADAPTED)
        interpreted = not self._gpu and runs_triton(self._backend, kernel)
        self._require_room(prepared, interpreted)
        if interpreted:
            row.flags.append(Flag.INTERPRETED)
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        key = self._seed, row.case.id
        operands = Operands.allocate(prepared, self.device)
        checker = CaseChecker(self._guard, operands, kernel, row)

        operands.fill(Round.ORDINARY, *key)
        checker.first()
        if self._timer and not interpreted:
            try:
                self._time(checker, self._timer, seed_of(*key))
            except CuptiError:  # say, because the candidate runs a profiler of its own
                checker.restore()
                self._time(checker, make_timer(self.device, "events"), seed_of(*key))
        rounds = [Round.LARGE, Round.SMALL, *([Round.SPECIAL] if prepared.rule.specials else [])]
        if prepared.rule.more_rounds or (0 < checker.output_elements < _FEW_ELEMENTS and prepared.elements < 2**16):
            rounds += [Round.ORDINARY] * _EXTRA_ROUNDS
        for number, round in enumerate([Round.ORDINARY] if prepared.has_values else rounds):
            operands.fill(round, *key, number)
            _in_round(f"on {'new' if round is Round.ORDINARY else round} values", checker.again)
        if self._gpu:
            row.peak_memory_bytes = _allocated("peak")

    def _time(self, checker: CaseChecker, timer: Timer, seed: int) -> None:
        sampler = Sampler(checker, timer, self._config, seed)
        _in_round("in a timed call", checker.around, sampler.run)
        sampler.record(checker.row)
        if self._gpu:
            self._gpu.annotate(checker.row)

    def _kernel(self, op: OpOverload) -> Kernel:
        if op not in self._kernels:
            try:
                with self._guard.candidate(importing=True):
                    kernel = self._backend.kernel(op)
                self._kernels[op] = (
                    Unsupported("the backend has no kernel for this operator") if kernel is None else kernel
                )
            except (Unsupported, CandidateError, Incorrect) as error:
                self._kernels[op] = type(error)(*error.args)  # without its traceback
        found = self._kernels[op]
        if isinstance(found, Exception):
            raise type(found)(*found.args)
        return found

    def _require_room(self, prepared: PreparedCall, interpreted: bool) -> None:
        if interpreted and prepared.visits > INTERPRETER_ELEMENTS:
            sizes = f"{prepared.visits:,} elements; the limit is {INTERPRETER_ELEMENTS:,}"
            raise Skipped(f"too large for Triton's interpreter ({sizes}), so it needs a GPU")
        if self._gpu:
            if 2 * prepared.input_bytes > self._gpu.memory_bytes:
                raise Skipped(self._too_large(prepared))
            return
        needed = _CPU_COPIES * max(prepared.input_bytes, 4 * prepared.elements)
        if needed > 2**28 and needed > (room := self._memory_share * psutil.virtual_memory().available):
            raise Skipped(f"too large for this host: checking it needs {_gb(needed)}, and a worker has {_gb(room)}")

    def _too_large(self, prepared: PreparedCall | None) -> str:
        if not (prepared and self._gpu):
            return "ran out of memory"
        sizes = f"its inputs take {_gb(prepared.input_bytes)} and its largest tensor has {prepared.elements:,} elements"
        return f"too large for the GPU's {_gb(self._gpu.memory_bytes)}: {sizes}, and the check holds several copies"


def _in_round(when: str, step: Callable[..., None], *args: object) -> None:
    try:
        step(*args)
    except Incorrect as error:
        raise Incorrect(f"{error} ({when})") from None


def _allocated(statistic: str) -> int:
    """`torch.cuda.memory_allocated` flattens and sorts every statistic to return this one."""
    return torch.cuda.memory_stats_as_nested_dict(0)["allocated_bytes"]["all"][statistic]


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _source_digest() -> str:
    """Of the code that makes a measurement, so that two nodes cannot differ under one version number."""
    root = Path(orchestrator.__file__).parent
    packages = "operators", "inputs", "checking", "timing"
    files = sorted([root / "engine.py", *(file for package in packages for file in (root / package).glob("*.py"))])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
