"""Tells when eager is slower because cuDNN, cuBLAS or PyTorch has chosen other CUDA kernels for a case."""

from orchestrator.analysis.formatting import counted, short_op
from orchestrator.analysis.regression.judging import Judgement
from orchestrator.analysis.regression.verdicts import ChangeKind
from orchestrator.lake.reader import Reader

_MAX_NAME = 100


def changed_kernel_notes(reader: Reader, judgement: Judgement) -> list[str]:
    """One sentence with an example, if any case whose eager side is slower launches other kernels than before."""
    pairs = [
        (case.base, case.latest)
        for case in judgement.cases.values()
        if case.finding.verdict is ChangeKind.SLOWER and case.finding.side != "candidate" and case.base and case.latest
    ]
    if not pairs:
        return []
    run_ids = filter(reader.get, sorted({result.run_id for pair in pairs for result in pair}))
    rows = reader.read("measurements", run_ids, ["run_id", "case_id", "reference_kernels"]).to_pylist()
    kernels = {(row["run_id"], row["case_id"]): set(row["reference_kernels"] or ()) for row in rows}
    changed = []
    for base, latest in pairs:
        before, after = (kernels.get((result.run_id, result.case_id)) for result in (base, latest))
        if before and after and before != after:
            changed.append((latest, before - after, after - before))
    if not changed:
        return []
    example, gone, new = changed[0]
    return [
        f"Eager launches other kernels than before in {counted(len(changed), 'slower case')}. In {example.case_id} of "
        f"{short_op(example.op)}, {_named(new)} took the place of {_named(gone)}. The column reference_kernels has all."
    ]


def _named(kernels: set[str]) -> str:
    return " and ".join(name[:_MAX_NAME] for name in sorted(kernels)) or "nothing"
