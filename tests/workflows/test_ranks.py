"""Problems with ranks, swept on real processes over gloo."""

import re

import pytest

from harness import ranks
from harness.helpers import ONE_CPU, rows, run
from harness.nodes import nodes
from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig
from orchestrator.operators.problems.naming import ranks_of

DELAYED = r".* \(in call {}, made back to back on new values with rank \d delayed\. Look for a missing barrier"
FOUND = {
    "missing_reduction": ("incorrect", "on ranks 0 and 1 of 2; on rank 0: output: [^(]*$"),
    "wrong_shard_order": ("incorrect", "on ranks 0 and 1 of 2; on rank 0: output: [^(]*$"),
    "wrong_on_one_rank": ("incorrect", "on rank 1 of 2: output: [^(]*$"),
    "missing_barrier": ("incorrect", DELAYED.format(r"\d+")),
    "missing_wait": ("incorrect", "on rank"),
    "stale_flag": ("incorrect", "on rank 1 of 2: " + DELAYED.format(2)),
    "segfaults": ("crashed", "on rank 1 of 2: the candidate killed the worker with SIGSEGV .* at segfaults/"),
    "raises": ("error", "on rank 1 of 2: raised ValueError: no luck"),
    "one_shot": ("passed", ""),
}


def by_name(folder):
    return {row["op"].split(".")[1]: row for row in rows(folder)}


def test_each_fault_is_found_with_its_cause_and_its_rank(tmp_path):
    overrides = ranks.write(tmp_path, {name: (ranks.HONEST | ranks.FAULTY)[name] for name in FOUND})

    done = run(tmp_path, *overrides, "cluster=cpu", "cluster.cpu_workers=2", "measure=check")

    assert done.returncode == 5 and len(rows(tmp_path)) == len(FOUND)
    assert "rerun:" in done.stdout and "debug:" not in done.stdout
    for name, row in by_name(tmp_path).items():
        assert (row["status"], row["ranks"]) == (FOUND[name][0], 2), row["reason"]
        assert re.match(FOUND[name][1], row["reason"] or ""), row["reason"]


def test_another_order_of_summation_passes_on_four_ranks(tmp_path):
    overrides = ranks.write(tmp_path, {"ring_order": ranks.HONEST["ring_order"]}, ranks=4)

    done = run(tmp_path, *overrides, *ONE_CPU, "measure=quick")

    (row,) = rows(tmp_path)
    assert (row["status"], row["ranks"], len(row["rank_us"]), row["interconnect"]) == ("passed", 4, 4, "gloo")
    assert row["max_abs_error"] > 0 and "bus GB/s" in done.stdout
    assert row["bus_gb_per_s"] * row["candidate_us"] * 1e3 == pytest.approx(3 / 4 * 64 * 128 * 2)


def test_a_rank_that_hangs_is_named_across_two_nodes(tmp_path):
    overrides = ranks.write(tmp_path, {"hangs": ranks.FAULTY["hangs"]})
    with nodes() as cluster:
        cluster.add(1), cluster.add(1)
        pool = f"cluster.address={cluster.address}", "cluster.gpus=2", "cluster.simulate=true"
        run(tmp_path, *overrides, *pool, "measure.timeout_s=4")

    (row,) = rows(tmp_path)
    assert row["reason"] == "on rank 1 of 2: the candidate did not finish within measure.timeout_s=4"
    assert row["status"] == "timeout" and "in hangs_kernel_impl" in row["traceback"]


def test_a_delay_in_one_rank_is_a_regression(tmp_path):
    overrides = ranks.write(tmp_path, {"one": ranks.FAULTY["raises"]})
    (kernel,), problems = tmp_path.glob("kernels/*/*.py"), tmp_path / "problems.py"
    # On a busy machine gloo's own time varies manyfold, so each side also takes a steady 10 ms.
    problems.write_text(problems.read_text().replace("return total", "time.sleep(0.01)\n    return total"))
    steady = kernel.read_text().replace("raise ValueError('no luck')", "time.sleep(0.01)")
    kernel.write_text(steady)
    assert run(tmp_path, *overrides, *ONE_CPU).returncode == 0
    kernel.write_text(steady.replace("return total", "time.sleep(0.03 * rank)\n    return total"))

    done = run(tmp_path, *overrides, *ONE_CPU, "baseline=latest")

    assert done.returncode == 6, done.stdout
    last = max(rows(tmp_path), key=lambda row: row["measured_at"])
    assert min(last["candidate_us"], last["rank_us"][1]) >= 40_000 > last["rank_us"][0]


def test_ranks_are_planned_and_mistakes_are_named(tmp_path):
    shipped = suites.load(SuiteConfig("collectives"), OperatorsConfig()).cases
    assert sorted(ranks_of(case.op, case.args) for case in shipped) == [2] * 6 + [4] * 6 + [8] * 6
    mistakes = {
        "ranks=0": "a whole number of ranks",
        "replicated=['x']": "a whole number of ranks",
        "ranks=2, grid={'ranks': 4}": "gives ranks twice",
        "ranks=2, replicated=['y']": "replicated names",
    }
    declared = (f"orchestrator.problem(name='p{at}', args='T([4], f32)', {how})(f)" for at, how in enumerate(mistakes))
    (tmp_path / "problems.py").write_text("import orchestrator\nf = lambda x: x\n" + "\n".join(declared))

    broken = suites.load(SuiteConfig("problems", str(tmp_path / "problems.py")), OperatorsConfig()).cases

    for case, message in zip(broken, mistakes.values(), strict=True):
        assert message in case.args and not ranks_of(case.op, case.args)
