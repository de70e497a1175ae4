import sys
from pathlib import Path

from orchestrator.cli import main
from orchestrator.workflows.stopping import run_as_process


def console_script() -> int:
    """The `orchestrator` command. As under `python -m`, a backend or plugin in the current folder can be imported."""
    sys.path.insert(0, str(Path.cwd()))
    return run_as_process(lambda: main(sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(run_as_process(lambda: main(sys.argv[1:])))
