"""`capture`: run a script, and record its operator calls as a suite."""

import argparse
import os
import runpy
import sys
import traceback

from orchestrator.cli.arguments import Parser, storable
from orchestrator.errors import Exit, UserError
from orchestrator.platform.paths import user_path


def main(argv: list[str]) -> Exit:
    parser = Parser("capture", "Run a Python script, and record its operator calls for suite=file.")
    parser.add_argument("--out", required=True, metavar="FILE", help="the CSV file to write")
    parser.add_argument("--model", metavar="NAME", help="the rows' model; by default the script's name")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARG", help="passed to the script")
    args = parser.parse_args(argv)
    script = user_path(args.script)
    if not script.is_file():
        raise UserError(f"There is no script {script}.")
    from orchestrator.suites.capture import capture

    sys.argv = [args.script, *args.arguments]
    sys.path.insert(0, str(script.resolve().parent))
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiled code would hide its operators.
    with capture(args.out, storable(args.model or script.stem)):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise UserError(f"{script} exited with {stop.code}, so the capture may be incomplete.") from None
        except Exception:
            traceback.print_exc()  # the script's own, which its author needs
            raise UserError(f"{script} raised, so the capture may be incomplete.") from None
    return Exit.CLEAN
