"""Commands that a message offers, ready to copy."""

from orchestrator.analysis.commands import command, plain_id
from orchestrator.lake.runs import Run
from orchestrator.lake.store import Store
from orchestrator.lake.trust import repeatable_command

# Overrides that a command to rerun one case leaves out.
_NOT_RERUN: tuple[str, ...] = ("operators.cases=", "operators.top=", "operators.changed_since=")
_NOT_RERUN += ("resume=", "baseline=", "lake.uri=", "cluster.gpus=")


def how_to_finish(run_id: str, store: Store) -> str:
    reminder = "\nPut the lake's credentials back into lake.uri, or in the AWS variables." * store.hides_credentials
    return f"To finish it: {command([f'resume={run_id}'], store)}{reminder}"


def rerun_command(run: Run, case_id: str, store: Store) -> str:
    kept = [word for word in repeatable_command(run) if not word.lstrip("+").startswith(_NOT_RERUN)]
    one_gpu = ["cluster.gpus=1"] if run.config["cluster"]["gpus"] else []
    return command([*kept, *one_gpu, f"operators.cases={plain_id(case_id)}"], store)
