"""Judges an operator whose output is random, by its distribution over many calls."""

import math
from collections.abc import Callable

from torch import Tensor

from orchestrator.engine.checking.verdict import Incorrect

_SAMPLES = 2**15  # a side: enough to tell a probability of 0.9956 from 1
_MAX_CALLS = 512
_CALLS_IF_CORRELATED = 32  # Enough to learn how much whole calls vary.
_MAX_Z = 7.0  # a chance of about 1e-11 for each statistic, which leaves room for those whose terms are correlated


def calls_and_step(elements: int, correlated: bool) -> tuple[int, int]:
    """How often to call each side, and how to thin a large output so that every region of it still counts."""
    least = _CALLS_IF_CORRELATED if correlated else 2
    return min(_MAX_CALLS, max(least, math.ceil(_SAMPLES / elements))), max(1, elements // (8 * _SAMPLES)) | 1


def require_same_distribution(wanted: Tensor, got: Tensor, correlated: bool) -> None:
    """Both are [calls, elements], from calls on the same inputs.

    A problem's elements may be `correlated`, as those of a softmax after dropout are. Then only calls are independent.
    """
    calls = len(wanted)
    if wanted.isfinite().all() and not got.isfinite().all():
        raise Incorrect("output: holds NaN or infinity, which eager never draws")
    if ((wanted == 0) | (wanted == 1)).all() and (strays := got[(got != 0) & (got != 1)]).numel():
        raise Incorrect(f"output: holds {strays[0].item():.7g}, where eager draws only 0 and 1")
    if correlated and calls < _CALLS_IF_CORRELATED:
        return
    ordered = wanted.flatten().sort().values
    cuts = ordered[[int(share * (len(ordered) - 1)) for share in (0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)]].unique()
    events: dict[str, Callable[[Tensor], Tensor]] = {
        "equal to the previous call's": lambda draws: draws[1:] == draws[:-1],
        "equal to their neighbour": lambda draws: draws[:, 1:] == draws[:, :-1],
    }
    for cut in cuts.tolist():
        events[f"at most {cut:.4g}"] = lambda draws, cut=cut: draws <= cut  # type: ignore[misc]
    findings = []
    for name, event in events.items():
        if count := event(wanted).numel():
            expected, actual = (event(draws).double().mean().item() for draws in (wanted, got))
            pooled = (expected + actual) / 2
            variance = pooled * (1 - pooled) / count
            if correlated:
                variance = max(variance, event(wanted).double().mean(1).var().item() / calls)
            z = abs(expected - actual) / math.sqrt(2 * variance) if expected != actual else 0.0
            findings.append((z, f"{actual:.2%} of elements are {name}; expected {expected:.2%}"))
    z, worst = max(findings)
    if z > _MAX_Z:
        raise Incorrect(f"output: over {calls} calls, {worst}")
