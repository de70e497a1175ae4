"""An engine process that starts with no candidate, and is sent one when it is ready.

It then plays one part: it plans a problem, builds a solution, measures one, or judges the solutions of one problem.
"""

import contextlib
import importlib
import os
from dataclasses import astuple, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.actors import engine_process, readiness, untrusted
from orchestrator.actors.engine_process import RELEASE_MEMORY, EngineProcess, EngineStart
from orchestrator.actors.messages import ListCases, LoadCode, Refusal, Request, Task, TaskResult
from orchestrator.backends.loading import extensions
from orchestrator.platform import sandbox, triton_compat
from orchestrator.platform.builds import BUILDS
from orchestrator.platform.environment import set_environment
from orchestrator.platform.gpu_lease import LEASE, lease_files
from orchestrator.platform.source_files import engine_digest
from orchestrator.records import Case, Environment, Measurement

if TYPE_CHECKING:
    from orchestrator.engine.checking.verdict import Verdict

_NO_CASE = Case("", "", "", "")
_BUILDERS_NICENESS = 10  # Compilers fill every core, and must not delay the launches that are being timed.
_KEPT_BYTES = 2 << 30


def preload(device: str) -> None:
    """Each submission has a process of its own, so whatever they all do is done once, here. None of it starts CUDA."""
    set_environment(device)
    from orchestrator.platform import torch_compat

    modules = ["torch.utils.flop_counter", "triton.language", "setuptools.command.build_ext"]
    modules += ["orchestrator.operators.problems.planning", "orchestrator.backends.submission"]
    for module in modules + ([torch_compat.DYNAMO] if device == "cpu" else []):  # The meta device needs that.
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    sandbox.why_unsupported()
    engine_process.preload(device)
    engine_digest()  # It is that of the code that has been imported, whatever becomes of the files.
    if device == "cuda":
        triton_compat.hash_installation()


def serve(worker: Connection) -> None:
    process = SubmissionProcess(worker.recv())
    started = process.start()
    LEASE.release()
    worker.send(started)
    while True:
        answer = process.answer(worker.recv())
        LEASE.release()
        worker.send_bytes(untrusted.encoded(answer))


class SubmissionProcess(EngineProcess):
    def __init__(self, start: EngineStart) -> None:
        super().__init__(start)
        self._is_builder, self._libraries = start.is_builder, dict[str, bytes]()
        self._triton_files = start.triton_files
        os.environ["TORCH_EXTENSIONS_DIR"] = str(start.folder / "builds")
        extensions.manage_builds()
        extensions.keep_libraries(self._libraries)

    def _start(self) -> Environment | Refusal:
        if self._job.sandbox:
            self._confine(self._job.sandbox)
        if not self._is_builder:
            started = super()._start()
            if self._place.device == "cuda" and isinstance(started, Environment):
                readiness.compiler("cuda")  # Triton loads its helper now, and not while a submission waits.
            return started
        set_environment(self._place.device)
        if self._place.device == "cuda":
            os.nice(_BUILDERS_NICENESS)
        self._runner = self._new_runner("cpu")  # It makes no context on the GPU, and takes no part in the lease.
        return self._runner.environment()

    def _confine(self, limits: sandbox.Sandbox) -> None:
        figures, locks = lease_files(self._folder.parent)
        limits.confine(self._folder, read=figures, write=locks, listed=[self._folder.parent])
        for name, content in self._triton_files.items():
            (file := Path(os.environ["TRITON_CACHE_DIR"], name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)

    def answer(self, request: Request | str) -> TaskResult:
        if request == RELEASE_MEMORY:
            return self.release_memory()
        build_s, waited_s = BUILDS.spent_s, LEASE.waited_s
        match request:
            case ListCases():
                result = self._list_cases(request)
            case LoadCode():
                result = self._load_code(request)
            case Task():
                result = self._run_task(request)
        return replace(result, build_s=BUILDS.spent_s - build_s, waited_s=LEASE.waited_s - waited_s)

    def _list_cases(self, request: ListCases) -> TaskResult:
        from orchestrator.operators.problems import files, planning

        request.code.unpack(self._folder)
        found = files.problem_files(self._folder / name for name in request.code.problems)
        planned = [one for file in found for one in planning.plan_file(file, request.edge, request.precision)]
        return TaskResult(Measurement(_NO_CASE), planned=[list(astuple(one)) for one in planned])

    def _load_code(self, request: LoadCode) -> TaskResult:
        from orchestrator.engine.checking.verdict import ProcessDamaged, Verdict

        self._job = replace(self._job, code=request.code)
        self._libraries.update(request.libraries)
        try:
            self._runner.load(lambda: request.code.load(self._folder))
            verdict = self._runner.import_kernel(request.op) if request.op else Verdict()
        except ProcessDamaged as error:
            return TaskResult(fault=self._fault(_NO_CASE, str(error)))
        except Exception as error:
            verdict = Verdict().with_checker_error(error)
        row = self._row(_NO_CASE, verdict)
        row = replace(row, reason=self._readable(row.reason), printed=self._readable(self._recorder.printed()))
        return TaskResult(row, compiled=verdict.passed, files=self._libraries if self._is_builder else {})

    def _run_task(self, task: Task) -> TaskResult:
        result, runner = self.run(task), self._runner
        if result.row and runner.engine.cached_bytes() > _KEPT_BYTES:
            self._memory.release()  # The next case is another process's.
        compiled = not (runner.last.failure and runner.last.failure.in_build)
        return replace(result, compiled=compiled, custom_share=runner.last.custom_share, files=runner.pieces)

    def _measure(self, task: Task) -> Measurement:
        if task.secret is None:
            return super()._measure(task)
        if task.pieces is None:
            return self._runner.measure(task.case, task.secret)
        return self._row(task.case, self._runner.confirm(task.case, task.secret, task.pieces))

    def _row(self, case: Case, verdict: "Verdict") -> Measurement:
        return Measurement(case, verdict.status, verdict.reason)
