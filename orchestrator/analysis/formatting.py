"""How names and figures are written, the same in every output."""

import re

from orchestrator.notation import NotationError
from orchestrator.operators.problems.naming import axes_of
from orchestrator.redaction import redact_structured

# Terminal controls, what XML cannot hold, and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_TENSOR = re.compile(r"\bT\(\[([\d, ]*)\], ?'?(\w+)'?((?:, ?\w+=(?:\([^()]*\)|[^,()]*))*)\)")
_ARGUMENTS = re.compile(r"\(\((.*?),?\), ?\{(.*)\}\)")
TWO_SPEEDUPS = (
    "On the device is what a CUDA graph gets. Called from Python includes each launch, and is what eager code gets."
)


def printable(text: object) -> str:
    """Without secrets or control characters. All text passes through here on its way to a terminal or an export."""
    shown = redact_structured(str(text))
    return shown if shown.isprintable() else _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], shown)


def short_op(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")


def short_args(args: str) -> str:
    return args if len(args) <= 200 else redact_structured(args)[:200] + "..."


def case_axes(op: str, args: str) -> dict[str, object]:
    """A problem's point of its grid. Any other case has none, and nor has one that a later version wrote."""
    try:
        return axes_of(op, args)
    except NotationError:
        return {}


def spell_axes(axes: dict[str, object]) -> str:
    return " ".join(f"{axis}={value}" for axis, value in axes.items())


def spell_setting(setting: dict[str, object]) -> str:
    """The parameters of several kernels read `forward: BLOCK=64; backward: BLOCK=32`."""
    kernels: dict[str, dict[str, object]] = {}
    for name, value in setting.items():
        kernels.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = value
    return "; ".join(f"{kernel}: {spell_axes(own)}".removeprefix(": ") for kernel, own in kernels.items())


def case_args(op: str, args: str) -> str:
    """A problem's case reads better as its point of the grid."""
    return spell_axes(case_axes(op, args)) or args


def signature(op: str, args: str) -> str:
    """Writes a case's arguments compactly, as in `f16[64,128] stride=(1,64), [0,1], alpha=2`."""
    if (spelled := case_args(op, args)) != args or not (parts := _ARGUMENTS.fullmatch(args)):
        return spelled

    def tensor(found: re.Match[str]) -> str:
        layout = re.findall(r"(?:stride|offset)=(?:\([^()]*\)|\d+)", found[3])
        return " ".join([f"{found[2]}[{found[1]}]", *layout])

    keywords = re.sub(r"'(\w+)': ", r"\1=", parts[2])
    text = _TENSOR.sub(tensor, ", ".join(filter(None, (parts[1], keywords))))
    return re.sub(r"[\[(][-\d, ]+[\])]", lambda sizes: sizes[0].replace(" ", ""), text)


def times(speedup: float | None) -> str:
    return "" if speedup is None else f"{speedup:.1g}x" if speedup < 0.01 else f"{speedup:.2f}x"


def speedup_columns(has_call_times: bool) -> dict[str, str]:
    """The title of each speedup that a table shows, and its key."""
    return {"on device": "speedup", "from Python": "call_speedup"} if has_call_times else {"speedup": "speedup"}


def percent(change: float | None) -> str:
    return "" if change is None else f"{change:+.1%}"


def share(part: float | None) -> str:
    """Never rounds up to all, or down to none."""
    if part is None:
        return ""
    return ">99.9%" if 0.999 < part < 1 else "<0.1%" if 0 < part < 0.001 else f"{part:.1%}"


def of_roofline(part: float | None, cases_above: int) -> str:
    return share(part) or ("above" if cases_above else "")


def amount(value: float | None) -> str:
    """At least three significant digits."""
    return "" if value is None else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
