"""The flags of the main job, which has no verb. It imports little, so that --help and --version answer at once."""

import orchestrator
from orchestrator.cli import VERBS
from orchestrator.cli.arguments import Parser
from orchestrator.cli.groups import GROUPS, options
from orchestrator.errors import Exit

_EXAMPLES = """
examples:
  python -m orchestrator backend=triton cluster=8xA100
  python -m orchestrator backend=directory backend.path=my_kernels operators=softmax
  python -m orchestrator --multirun backend=triton,eager
  python -m orchestrator backend=directory backend.path=my_kernels backend.variant=all
  python -m orchestrator baseline=accepted --junit results.xml
  python -m orchestrator operators.changed_since=latest
  python -m orchestrator resume=latest
"""


def main(argv: list[str]) -> Exit:
    args = _parser().parse_intermixed_args(argv)
    from orchestrator.cli.sweeping import run_sweeps

    return run_sweeps(args)


def _parser() -> Parser:
    groups = "\n".join(f"  {group}: {', '.join(options(group))}" for group in GROUPS)
    epilog = (
        f"config groups (GROUP=OPTION; --cfg job shows every key):\n{groups}\n\nother commands: {', '.join(VERBS)}\n"
    )
    parser = Parser("", "Run a sweep: check and time kernels against PyTorch eager.", epilog + _EXAMPLES)
    parser.add_overrides()
    parser.add_argument("--multirun", "-m", action="store_true", help="run each combination of comma-separated values")
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON; for several runs, a list")
    parser.add_file_flags()
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config instead of running")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg: print one part")
    parser.add_argument("--version", action="version", version=orchestrator.__version__)
    return parser
