"""One case, run as a worker would run it, but in this process and from the user's own files."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path

from orchestrator.backends.loading.source_bundle import SourceBundle
from orchestrator.config import Config
from orchestrator.debugging.crash_handler import on_death
from orchestrator.engine.checking.guard import Hooks
from orchestrator.engine.checking.verdict import Evidence, ProcessDamaged, Verdict
from orchestrator.engine.pipeline import Result
from orchestrator.engine.runner import CaseRunner
from orchestrator.records import Case, Side, Status


class DebugSession:
    def __init__(self, case: Case, config: Config, code: SourceBundle, device: str, repro: Path | None = None) -> None:
        self.case, self._config, self.code, self._repro = case, config, code, repro
        self._side = Side.REFERENCE
        self._write_repro: Callable[[Verdict], None] | None = None
        hooks = Hooks(self._announce, keep_evidence=True, before_round=self._save_inputs)
        self.runner = CaseRunner(code.load_in_place, device, config.measure, config.seed, hooks=hooks)

    def run(self, finish: Callable[[Result], int]) -> Result:
        """If the process is about to die, `finish` gets the result instead, and gives the exit code."""

        def report(number: signal.Signals) -> int:
            if number is signal.SIGALRM:
                return finish(self._ended(Status.TIMEOUT, f"did not finish within measure.timeout_s={timeout_s:g}"))
            return finish(self._ended(Status.CRASHED, f"killed the process with {number.name}"))

        # A person at a terminal may be sitting at a breakpoint, and can press Ctrl-C.
        timeout_s = None if sys.stdin and sys.stdin.isatty() else self._config.measure.timeout_s
        try:
            with on_death(report, timeout_s):
                return self.runner.run(self.case)
        except ProcessDamaged as error:
            return self._ended(Status.CRASHED, str(error))

    def write_repro(self, verdict: Verdict) -> bool:
        """False if the case never got as far as its inputs."""
        if self._write_repro:
            self._write_repro(verdict)
        return bool(self._write_repro)

    def _ended(self, status: Status, what: str) -> Result:
        blamed = status if self._side is Side.CANDIDATE else Status.REFERENCE_FAILED
        return Result(Verdict(blamed, f"the {self._side} {what}"))

    def _announce(self, side: Side) -> None:
        self._side = side

    def _save_inputs(self, evidence: Evidence) -> None:
        if not (file := self._repro):
            return
        from orchestrator.debugging import repro

        inputs = repro.SavedInputs.of(evidence)
        self._write_repro = lambda verdict: repro.write(
            file, self.case, inputs, verdict, self.code, self.runner.backend
        )
