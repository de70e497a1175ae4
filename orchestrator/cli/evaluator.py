"""`orchestrator.Evaluator`: the evaluation service, set up by a sweep's overrides."""

from orchestrator.cli import composition
from orchestrator.workflows.evaluation.service import EvaluationService

GROUPS = ("cluster", "suite", "operators", "measure", "lake", "sandbox", "plugins", "seed")


class Evaluator(EvaluationService):
    """Judges generated solutions, each in a process of its own, on a pool that stays up until `close`.

    A problem or a solution is its source text, a `Path`, or a dict from file names to texts. A problem can also be an
    operator's name, which stands for its cases in the suite.
    """

    def __init__(self, *overrides: str, config_dir: str | None = None) -> None:
        super().__init__(composition.resolve_only(list(overrides), config_dir, GROUPS))
