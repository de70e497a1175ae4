"""Several runs side by side."""

import csv
import io
import json

import pytest

from harness.lakes import Synthetic, cases, problem_cases
from orchestrator.analysis.export.html import variants
from orchestrator.analysis.leaderboard.standings import build_leaderboard


@pytest.fixture
def lake(tmp_path):
    return Synthetic(tmp_path / "lake")


def add(lake, backend, candidate_us, reference_us=100.0, **more):
    start = {name: more.pop(name) for name in ("gpu_name", "cache") if name in more}
    times = {"reference_us": reference_us, "candidate_us": candidate_us, "bytes": 60_000_000, "flops": 10**9}
    return lake.add([cases(1)[0] | times | more], noise=0, backend=backend, **start)


@pytest.mark.parametrize(
    ("second", "winners"),
    [
        ({"candidate_us": 60.0}, ["a"]),
        ({"candidate_us": 49.5}, ["b", "a"]),
        ({"candidate_us": 40.0, "reference_us": 80.0}, ["b", "a"]),
        ({"candidate_us": 1.0, "status": "incorrect"}, ["a"]),
        ({"candidate_us": 40.0}, ["b"]),
    ],
    ids=["slower", "within noise", "on a faster GPU", "wrong", "faster"],
)
def test_only_a_clear_lead_of_a_right_kernel_wins(lake, in_process, second, winners):
    found = json.loads(in_process("report", add(lake, "a", 50.0), add(lake, "b", **second), "--json", lake.uri)[1])
    (case,), (operator,) = found["cases"], found["operators"]
    assert case["winners"] == winners
    assert sorted(operator["tied"] or [operator["best"]]) == sorted(winners)
    assert [case["entries"]["a"][name] for name in ("time_us", "gb_per_s", "tflop_per_s")] == [50, 1200, 20]


def test_a_lead_inside_wide_intervals_is_a_tie(lake):
    wide = {"speedup_low": 1.8, "speedup_high": 2.2}
    ids = [
        lake.add([cases(1)[0] | {"reference_us": 100.0, "candidate_us": us} | wide], noise=0, backend=f"{us}")
        for us in (50.0, 53.0)
    ]
    found = build_leaderboard(lake.reader(), lake.reader().load(ids))
    assert (found.wins(), found.operators[0]["tied"]) == ({"tie": 1}, ["50.0", "53.0"])


def test_eager_competes_and_python_has_its_own_winner(lake, in_process):
    def calls(time_us):
        return {"reference_call_us": 100.0, "candidate_call_us": time_us, "call_speedup": 100 / time_us}

    runs = add(lake, "a", 50.0, **calls(300.0)), add(lake, "b", 50.5, **calls(200.0))
    out = " ".join(in_process("report", *runs, lake.uri)[1].split())
    assert "a * 50.0 1,200 20.0 300 b * 50.5 1,188 19.8 200 eager 100 600 10.0 * 100" in out
    assert "Cases won from Python: eager (1)." in out
    rows = csv.DictReader(io.StringIO(in_process("report", *runs, "--csv", lake.uri)[1]))
    assert [(row["entrant"], row["result"], row["call_result"]) for row in rows] == [
        ("a", "tied", ""),
        ("b", "tied", ""),
        ("eager", "", "won"),
    ]


def test_the_last_runs_need_no_ids_and_more_of_them_make_no_table_wider(lake, in_process):
    args = "((T([128, 36, 14, 14], f16), T([36, 36, 3, 3], f16), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1), {})"
    calls = {"reference_call_us": 100.0, "candidate_call_us": 50.0, "call_speedup": 2.0}
    ids = [add(lake, f"directory/v{at}", 50.0 + 10 * at, args=args, **calls) for at in range(8)]
    add(lake, "other", 1.0, gpu_name="A100")
    shown = {count: in_process("report", "--last", str(count), "@gpu:H100", lake.uri)[1] for count in (2, 6)}
    assert shown[6] == in_process("report", *ids[2:], lake.uri)[1]
    widths = [max(len(line) for line in out.splitlines() if line.startswith("─")) for out in shown.values()]
    assert widths[1] - widths[0] < 3 and widths[1] <= 100  # A figure may have one more digit.
    for words, code, said in (
        (["0"], 2, "above 0"),
        (["2", ids[0]], 2, "only filters"),
        (["2", "@gpu:B200"], 4, "B200"),
    ):
        found, _, error = in_process("report", "--last", *words, lake.uri)
        assert (found, said in error) == (code, True)


def test_two_gpu_models_are_compared_only_when_asked_and_then_by_time(lake, in_process):
    runs = add(lake, "triton", 50.0), add(lake, "triton", 80.0, reference_us=400.0, gpu_name="A100")
    code, _, error = in_process("report", *runs, lake.uri)
    assert (code, "--across-gpus" in error) == (4, True)
    found = json.loads(in_process("report", *runs, "--across-gpus", "--json", lake.uri)[1])
    assert (found["wins"], found["operators"][0]["best"]) == ({"triton on H100": 1}, "triton on H100")
    warm = add(lake, "triton", 1.0, gpu_name="A100", cache="warm")
    code, _, error = in_process("report", runs[0], warm, "--across-gpus", lake.uri)
    assert (code, "cold against warm" in error) == (4, True)


def plotted(lake, points):
    ids = [lake.add(problem_cases(points), noise=0, backend=name) for name in ("v1", "v2")]
    return {plot.x.label: plot for plot in variants.plots(build_leaderboard(lake.reader(), lake.reader().load(ids)))}


def test_a_line_along_one_axis_holds_the_others_still(lake):
    grid = [{"tokens": tokens, "hidden": hidden, "dtype": "bf16"} for tokens in (4096, 512, 64) for hidden in (8, 16)]
    plots = plotted(lake, grid)
    assert list(plots) == ["tokens", "hidden"]
    lines = plots["tokens"].views["hidden=16 dtype=bf16"]
    assert {line.name: (line.x, line.y) for line in lines} == {
        "eager": ([64, 512, 4096], [2.048, 16.38, 131.1]),
        **dict.fromkeys(("v1", "v2"), ([64, 512, 4096], [1.024, 8.192, 65.54])),
    }


def test_axes_that_move_together_are_not_joined_and_names_can_be_an_axis(lake):
    together = plotted(lake, [{"tokens": size, "hidden": size} for size in (8, 16)])
    assert {marks.kind for view in together["tokens"].views.values() for marks in view} == {"dots"}
    named = plotted(lake, [{"tokens": 8, "hidden": 8, "dtype": dtype} for dtype in ("bf16", "f32")])
    assert named["dtype"].x.names == {0: "bf16", 1: "f32"}
