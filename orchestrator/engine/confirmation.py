"""Confirms a pass in a process that never loaded the candidate.

The candidate's process calls it on inputs from a secret seed, and hands over pieces of its results. The other process
draws the same inputs, puts those pieces into a copy of the reference's results, and judges that as any result.
"""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from orchestrator.engine.checking import structure
from orchestrator.engine.checking.checker import CaseChecker
from orchestrator.engine.checking.fused import comparison_for
from orchestrator.engine.checking.reruns import Results, observed
from orchestrator.engine.checking.verdict import BLAME_REFERENCE, Incorrect, ReferenceFailed
from orchestrator.engine.inputs.operands import Operands
from orchestrator.engine.inputs.rounds import InputRound, seed_of
from orchestrator.operators.draw import Round
from orchestrator.operators.operator import Kernel

Pieces = dict[str, bytes]  # By input set and output.

_PIECES, _PIECE_ELEMENTS = 16, 512


def pieces_of(checker: CaseChecker, operands: Operands, candidate: Kernel, secret: int) -> Pieces:
    assert checker.facts
    pieces = {}
    for kind in _fill_in_turn(operands, secret):
        call = operands.bind()
        with checker.candidate_running():
            result = call.run(candidate)
        ignored = structure.ignored_outputs(operands, call)
        outputs = structure.repeated_outputs(result, checker.facts.output_kinds, ignored)
        with structure.reading("the result"):
            for label, tensor in observed(operands, call, outputs).items():
                flat = tensor.reshape(-1)
                taken = torch.cat([flat[span] for span in _spans(tensor, secret)])
                pieces[f"{kind} {label}"] = taken.cpu().view(torch.uint8).numpy().tobytes()
    return pieces


def require_right(pieces: Pieces, operands: Operands, secret: int, tolerance: str) -> None:
    """Raises `Incorrect` unless the pieces are those of right results."""
    for kind in _fill_in_turn(operands, secret):
        used = operands.with_writable(operands.writable.clone())
        call = used.bind()
        try:
            with BLAME_REFERENCE:
                outputs = structure.outputs(call.run(call.op), structure.ignored_outputs(used, call))
        except ReferenceFailed:
            if operands.tentative:
                continue
            raise
        expected = observed(used, call, outputs)
        got: Results = {at: _with_pieces(one, pieces.get(f"{kind} {at}", b""), secret) for at, one in expected.items()}

        def pristine() -> Operands:
            return operands.with_writable(operands.writable.clone())

        comparison_for(expected, operands.prepared.rule, pristine, tolerance).require(got)


def _fill_in_turn(operands: Operands, secret: int) -> Iterator[Round]:
    """A problem's ordinary inputs may all be positive, so it gets signed ones too."""
    prepared = operands.prepared
    signed = [Round.SIGNED] if Round.SIGNED in prepared.rule.rounds(prepared.call) and prepared.rule.fused else []
    for number, kind in enumerate([Round.ORDINARY, *signed]):
        with BLAME_REFERENCE:
            operands.fill(InputRound(kind, number, seed_of(secret, number)))
        yield kind


def _spans(tensor: Tensor, secret: int) -> list[slice]:
    """All of a small tensor. Of a large one, both ends and places between, in whole rows where rows are short."""
    if (count := tensor.numel()) <= _PIECES * _PIECE_ELEMENTS:
        return [slice(0, count)]
    row = tensor.shape[-1] if tensor.shape[-1] <= _PIECE_ELEMENTS else 1
    length, chance = _PIECE_ELEMENTS // row * row, random.Random(secret)
    starts = [0, count - length, *(chance.randrange(0, count - length, row) for _ in range(_PIECES - 2))]
    return [slice(start, start + length) for start in starts]


def _with_pieces(expected: Tensor, data: bytes, secret: int) -> Tensor:
    spans = _spans(expected, secret)
    lengths = [span.stop - span.start for span in spans]
    is_wider = expected.is_floating_point() and len(data) == 4 * sum(lengths)  # As a norm's statistics may be.
    dtype = torch.float32 if is_wider else expected.dtype
    if len(data) != sum(lengths) * dtype.itemsize:
        raise Incorrect("a result is missing, or has another size than eager's")
    got = expected.clone(memory_format=torch.contiguous_format)
    if data:
        for span, values in zip(spans, torch.frombuffer(bytearray(data), dtype=dtype).split(lengths), strict=True):
            got.view(-1)[span] = values
    return got
