"""The command line: a module for each verb, and the one place where errors become messages and exit codes."""

import gc
import logging
import sys
from importlib import import_module

from orchestrator.analysis.formatting import printable
from orchestrator.cli import streams
from orchestrator.errors import Exit, UserError, suggestion

VERBS = (
    "plan",
    "runs",
    "report",
    "compare",
    "accept",
    "history",
    "bisect",
    "debug",
    "evaluate",
    "tune",
    "query",
    "capture",
    "serve",
    "doctor",
    "lake",
)


def main(argv: list[str]) -> int:
    _log_to_stderr()
    with streams.guarded() as stdout:
        try:
            code = _run_verb(argv)
        except SystemExit as stop:  # This is how --help and --version end.
            if not _report_lost_output(stdout) or stop.code:
                raise
            return Exit.USAGE
        lost = _report_lost_output(stdout)
        return Exit.USAGE if lost and code == Exit.CLEAN else code  # Any other code says more than this one.


def _run_verb(argv: list[str]) -> int:
    try:
        verb, rest = (argv[0], argv[1:]) if argv and argv[0] in VERBS else ("run", argv)
        if verb == "run" and argv and argv[0].isidentifier():
            hint = suggestion(argv[0], VERBS) or f" The commands are {', '.join(VERBS)}; settings are KEY=VALUE."
            raise UserError(f"'{argv[0]}' is not a command.{hint}")
        # A verb that runs no sweep and no script makes many small objects and no cycles, so collecting only slows it.
        if verb not in ("run", "bisect", "capture", "evaluate", "serve", "tune"):
            gc.disable()
        return import_module(f"orchestrator.cli.{verb}").main(rest)
    except UserError as error:
        from orchestrator.cli.terminal import complain

        complain(error)
        return error.code
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    finally:
        gc.enable()


def _report_lost_output(stdout: streams.Stream) -> bool:
    stdout.flush()
    if stdout.failure:
        print(f"error: Cannot write to standard output: {stdout.failure}.", file=sys.stderr)
    return bool(stdout.failure)


class _Stderr(logging.Handler):
    """Looks stderr up each time, since the live display swaps it to keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {printable(record.getMessage())}", file=sys.stderr)


def _log_to_stderr() -> None:
    logger = logging.getLogger("orchestrator")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO)
