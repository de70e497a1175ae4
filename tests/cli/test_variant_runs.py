"""A command's variants become runs: their names, their checks, and their processes."""

import json
import shlex

import pytest

from harness.helpers import case, rows, suite
from orchestrator.backends.loading.source_bundle import backend_name
from orchestrator.cli import composition
from orchestrator.cli.preparing import prepare
from orchestrator.cli.variants import separate_runs
from orchestrator.errors import UserError
from tests.backends.test_variants import write

NEG = case("neg", "T([8], f32)")
FOLDER = "backend=directory", "backend.path=kernels"
KERNEL = """
import os
import helper

def neg_kernel_impl(x, *, block=1):
    helper.seen.add(("{name}", block))
    with open({log!r}, "a") as log:
        print(os.getpid(), *sorted(helper.seen), file=log)
    return {result}
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Four variants of neg, of which v10 is wrong, and another of abs."""
    monkeypatch.chdir(tmp_path)
    files = {"helper.py": "seen = set()", "abs/abs_implementation_other.py": "def abs_kernel_impl(x): ..."}
    for name in ("v1", "v2", "v3", "v10"):
        result = "x + 1" if name == "v10" else "0 - x"
        text = KERNEL.format(name=name, result=result, log=str(tmp_path / "log"))
        files[f"neg/neg_implementation_{name}.py"] = text
    write(tmp_path / "kernels", files)
    write(tmp_path / "copy", files)
    return suite(tmp_path, [NEG])


def runs_of(*overrides):
    return separate_runs(prepare(one, None) for one in composition.expand(list(overrides), multirun=True))


def names_of(*overrides):
    return [backend_name(request.config.backend) for request in runs_of(*overrides)]


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ((*FOLDER, "backend.variant=all", "backend.name=a"), ["a/v1", "a/v2", "a/v3", "a/v10"]),
        ((*FOLDER, "backend.variant=v2", "+backend.block=2,4"), ["directory/v2/block=2", "directory/v2/block=4"]),
        ((FOLDER[0], "backend.path=kernels,copy"), ["directory/path=kernels", "directory/path=copy"]),
        (("backend=inductor", "backend.mode=a,b"), ["inductor/mode=a", "inductor/mode=b"]),
        (("backend=inductor", "backend.mode=a", "seed=1,2"), ["inductor", "inductor"]),
        (("backend=eager,triton",), ["eager", "triton"]),
    ],
)
def test_runs_are_named_by_what_differs_and_their_commands_repeat_them(job, overrides, names):
    requests = runs_of(*job, *overrides)
    assert [backend_name(request.config.backend) for request in requests] == names
    assert names_of(*requests[-1].command) == names[-1:]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("backend.variant=other", "for the chosen operators. There are v1, v2, v3, v10"),
        ("+backend.blokc=2", "has an argument blokc.* Did you mean block"),
        ("+backend.password=2", "looks like a secret"),
    ],
)
def test_what_would_run_nothing_new_is_refused(job, override, message):
    with pytest.raises(UserError, match=message):
        runs_of(*job, *FOLDER, override)


def test_a_parameter_that_only_other_kernels_take_is_a_warning(job, tmp_path, caplog):
    """The command that reruns a failing case has the parameters of its run, whichever kernels took them."""
    only_abs = suite(tmp_path, [case("abs", "T([8], f32)")])
    assert names_of(*only_abs, *FOLDER, "backend.variant=all", "+backend.block=2") == ["directory/other/block=2"]
    assert "No kernel of directory/other/block=2 takes block" in caplog.text


def test_bisect_takes_one_variant(job, in_process):
    code, _, err = in_process("bisect", "a", "b", *job, *FOLDER, "backend.variant=all")
    assert (code, "bisect takes one variant" in err) == (2, True)


def test_each_variant_is_a_run_in_a_process_of_its_own(job, here, tmp_path):
    pool = "cluster=cpu", "cluster.cpu_workers=1", "measure.timing=false"
    done = here(*job, *FOLDER, *pool, "backend.variant=all", "+backend.block=2", "--json")
    ids = [outcome["run_id"] for outcome in json.loads(done.stdout)]
    stored = {row["run_id"]: (row["backend"], row["status"]) for row in rows(tmp_path)}
    statuses = {"v1": "passed", "v2": "passed", "v3": "passed", "v10": "incorrect"}
    assert [stored[one] for one in ids] == [(f"directory/{name}/block=2", found) for name, found in statuses.items()]
    assert done.returncode == 5 and f"debug {NEG.id} --run {ids[3]}" in done.stderr
    assert shlex.split(done.stderr.rpartition("Side by side: ")[2].splitlines()[0])[3:] == ["report", *ids]

    calls = [line.split(" ", 1) for line in dict.fromkeys((tmp_path / "log").read_text().splitlines())]
    assert [seen for _, seen in calls] == [f"('{name}', 2)" for name in statuses]  # No helper kept its state.
    assert len({pid for pid, _ in calls}) == 4
