"""The time of a call from Python beside the device's, and the cache modes, in verdicts and reports."""

import json
import random
from statistics import geometric_mean

import pytest

from harness.helpers import ROOT
from harness.lakes import Synthetic, cases, config
from orchestrator import Lake
from orchestrator.lake import lookup
from orchestrator.lake.names import RunName
from orchestrator.lake.reader import Reader
from orchestrator.lake.store import Store

RELU = "aten.relu.default"


@pytest.fixture
def lake(tmp_path):
    return Synthetic(tmp_path / "lake")


def add(lake, host=1.0, delay_us=0.0, flags=(), **start):
    """A launch takes eager 9 µs and the candidate 30, times `host`, with 4% of noise. `relu` waits `delay_us` more."""
    draw = random.Random(lake.count)

    def call_times(row):
        reference = max(row["reference_us"], 9 * host * draw.lognormvariate(0, 0.04))
        launch = 30 * host * draw.lognormvariate(0, 0.04) + delay_us * (row["op"] == RELU)
        candidate = max(row["candidate_us"], launch)
        speedups = {"call_speedup": reference / candidate, "call_speedup_high": 1.03 * reference / candidate}
        return speedups | {"reference_call_us": reference, "candidate_call_us": candidate, "flags": list(flags)}

    return lake.add(cases(400), call_times, **{"cache": "steady"} | start)


@pytest.mark.parametrize("base", ["previous", "accepted"])
@pytest.mark.parametrize(
    ("change", "slower"),
    [({}, []), ({"host": 1.7}, []), ({"delay_us": 20}, [RELU]), ({"delay_us": 1000, "host": 1.7}, [RELU])],
    ids=["unchanged", "a slower host", "20 us on the host", "a sleep on a slower host"],
)
def test_time_spent_on_the_host_alarms_unless_the_host_is_slower(lake, in_process, base, change, slower):
    add(lake), add(lake, **change)
    code, out, _ = in_process("compare", base, "latest", "--json", lake.uri)
    assert (code, [row["op"] for row in json.loads(out)["operators"] if row["slower"]]) == (6 * bool(slower), slower)


def test_times_of_two_cache_modes_are_not_compared(lake, in_process):
    add(lake, cache="cold"), add(lake, delay_us=1000)
    code, out, _ = in_process("compare", "previous", "latest", "--json", lake.uri)
    assert (code, json.loads(out)["counts"]["not_comparable"]) == (4, 400)


@pytest.mark.parametrize("name", ["latest", "accepted", "r20261225-054"])
def test_a_baseline_of_format_version_1_asks_for_cold(name):
    reader = Reader(Store(str(ROOT / "examples/lake")))
    needs = lookup.Needs(
        "triton", frozenset(Lake(ROOT / "examples/lake").measurements("latest")["case_id"].to_pylist()), True
    )
    assert lookup.baseline_modes(reader, RunName.parse(name), needs, None) == {"NVIDIA H100 80GB HBM3": "cold"}


def test_a_run_by_hand_moves_latest_on_but_neither_accepted_nor_to_warm(lake):
    add(lake, cache="cold"), add(lake), add(lake, cache="warm")
    needs = lookup.Needs("triton", frozenset(row["case_id"] for row in cases(400)), True)
    found = [lookup.baseline_modes(lake.reader(), RunName(name, {}), needs, None) for name in ("latest", "accepted")]
    assert found == [{"H100": "steady"}, {"H100": "cold"}]


def test_the_summary_and_the_page_show_both_speedups_and_the_caveats(lake, in_process, tmp_path):
    add(lake, flags=["weak", "tolerated"], config=config(tolerance="tf32"))
    rows = Lake(lake.path).measurements("latest")["call_speedup"].to_pylist()
    from_python = f"{geometric_mean(rows):.2f}x"
    _, out, _ = in_process("report", "--html", str(tmp_path / "page.html"), lake.uri)
    assert f"1.25x on the device, {from_python} called from Python" in " ".join(out.split())
    for shown in (out, (tmp_path / "page.html").read_text()):
        assert [word for word in (from_python, "orchestrator.recipe", "tolerance=tf32") if word not in shown] == []


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("measure.cache=stedy", "steady"),
        ("measure.cache=steady measure.timer=cupti", "goes with cold"),
        ("measure.tolerance=loose", "tf32"),
        ("measure.sanitize=-1", "cannot be -1"),
    ],
)
def test_a_bad_setting_is_explained(in_process, overrides, said):
    code, _, err = in_process("plan", *overrides.split())
    assert (code, said in " ".join(err.split())) == (2, True), err
