"""`lake prune` removes what it lists, all at once, and nothing that a verdict rests on."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from harness.kills import InParts, after_each_change, contents, counts_by_sql
from harness.lakes import Synthetic, cases
from orchestrator import Lake
from orchestrator.analysis.lake import listing
from orchestrator.analysis.regression import accepted
from orchestrator.analysis.regression.retention import choose
from orchestrator.analysis.sql.queries import answer
from orchestrator.errors import UserError
from orchestrator.lake import lookup
from orchestrator.lake.compaction import compact
from orchestrator.lake.lease import Lease
from orchestrator.lake.levels import write_levels
from orchestrator.lake.names import RunName
from orchestrator.lake.parts import PRUNE_GUARD, PRUNED, Guard
from orchestrator.lake.runs import Run

MAIN, PULL = {"branch": "main"}, {"branch": "pr-1"}
PLAN = cases(4)


@pytest.fixture
def lake(tmp_path):
    """A night of main, and two pushes of a pull request, of which the first was measured again."""
    found = InParts(tmp_path / "lake", parts=2)
    found.main, found.first = found.add(PLAN, tags=MAIN), found.add(PLAN, tags=PULL)
    found.again, found.second = found.add(PLAN[:1], tags=PULL, parent_run_id=found.first), found.add(PLAN, tags=PULL)
    return found


@pytest.fixture
def prune(in_process):
    def run(lake, *argv):
        code, out, err = in_process("lake", "prune", *argv, "--json", lake.uri)
        assert (code, err) == (0, "")
        return {row["run_id"]: row["kept_because"] for row in json.loads(out)}

    return run


def test_it_lists_first_and_deletes_only_when_told_to(lake, in_process):
    before, files = contents(lake.path, without=[lake.first, lake.again, lake.second]), set(lake.path.rglob("*"))
    code, out, _ = in_process("lake", "prune", "@branch:pr-1", lake.uri)
    assert (code, lake.again in out, set(lake.path.rglob("*"))) == (0, True, files)
    assert "Nothing was deleted. --delete would remove 3 runs, and keep 0." in out
    assert "Removed 3 runs" in in_process("lake", "prune", "@branch:pr-1", "--delete", lake.uri)[1]
    assert contents(lake.path) == before
    assert {file.name[:23] for file in lake.path.rglob("*") if file.is_file()} == {lake.main}


def test_conditions_narrow_each_other_and_a_second_measurement_follows_its_sweep(lake, prune):
    first = dict.fromkeys([lake.first, lake.again])
    assert prune(lake, "--older-than", "2026-01-03", "@branch:pr-1") == first
    assert prune(lake, "--older-than", "2026-01-03", "--keep", "@branch:main") == first
    assert prune(lake, "@branch:pr-1", "--keep", "latest") == first
    assert prune(lake, "latest@branch:pr-1") == {lake.second: None}
    assert prune(lake, "@branch:other") == {}


def test_an_age_counts_back_from_now(tmp_path, prune):
    lake = Synthetic(tmp_path / "lake")
    lake.first_day = datetime.now(UTC) - timedelta(days=7, hours=12)
    older, _ = lake.add(PLAN), lake.add(PLAN)
    assert list(prune(lake, "--older-than", "7d")) == list(prune(lake, "--older-than", "1w")) == [older]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "Say which runs"),
        (["--keep", "@branch:main"], "Say which runs"),
        ([""], "name is empty"),
        (["@branch:"], "Cannot read"),
        (["--older-than", "6m"], "not an age"),
        (["--older-than", "9999999999d"], "not an age"),
        (["--older-than", "1d", "--keep", "@branch:mian"], "fits no run"),
        (["r20260103"], "goes or stays with that run"),
    ],
)
def test_a_doubtful_command_deletes_nothing(lake, in_process, argv, message):
    code, _, err = in_process("lake", "prune", *argv, "--delete", lake.uri)
    assert (code, message in err, len(lake.reader().run_ids())) == (2, True, 4)


def test_baselines_stay_unless_told_otherwise_and_a_run_being_written_always_does(lake, prune):
    lake.accept(lake.first)
    running, later = lake.add(PLAN, written=1), lake.add(PLAN, backend="other", schema_version=99)
    Lease(lake.store, running).claim()
    always = {running: "it is still being written", later: "a later version wrote it"}
    baselines = {lake.main: "accepted levels rest on it"} | dict.fromkeys([lake.first, lake.again], "it was accepted")
    assert prune(lake, "--older-than", "0d") == always | baselines | {lake.second: None}
    prune(lake, "--older-than", "0d", "--baselines-too", "--delete")
    assert lake.reader().run_ids() == [running, later]


def test_wherever_it_stops_the_runs_are_all_there_or_all_gone_and_the_same_command_finishes(lake, tmp_path, prune):
    before, after, states = contents(lake.path), contents(lake.path, without=[lake.first, lake.again]), []
    with after_each_change(lambda: states.append(shutil.copytree(lake.path, tmp_path / f"state{len(states)}"))):
        prune(lake, lake.first, "--delete")
    assert [contents(state) for state in states] == [before] * 6 + [after] * (1 + 9 + 6 + 1)
    assert counts_by_sql(states[10]) == {lake.main: 4, lake.second: 4}
    for state in states[:-1]:
        shutil.rmtree(state / ".leases")  # Its holder is this process, which a kill would have ended.
        prune(Synthetic(state), lake.first, "--delete")
        assert stored_runs(state) == {lake.main, lake.second}


def stored_runs(path):
    return {file.name[:23] for file in path.rglob("*") if file.is_file()}


def test_a_prune_that_was_killed_before_it_removed_anything_does_not_join_the_next(lake, prune):
    lake.store.write_zeros(Guard("runs", lake.main, PRUNE_GUARD).path, 64)
    after = contents(lake.path, without=[lake.second])
    prune(lake, lake.second, "--delete")
    assert (contents(lake.path), lake.reader().catalog.guards()) == (after, [])


def test_a_list_of_pruned_runs_without_guards_is_honoured_and_finished(lake, in_process):
    """A `prune` of the first release leaves this when it is killed."""
    after = contents(lake.path, without=[lake.second])
    lake.store.write(PRUNED, json.dumps([lake.second]).encode())
    lake.store.delete(lake.store.files("runs")[-1])
    assert contents(lake.path) == after
    code, _, err = in_process("lake", "prune", "latest", "--delete", lake.uri)
    assert (code, "'latest' may no longer be the run" in err) == (2, True)
    assert "an earlier prune left of 1 run" in in_process("lake", "prune", "--delete", lake.uri)[1]
    assert stored_runs(lake.path) == {lake.main, lake.first, lake.again}


def test_a_command_that_was_already_reading_a_run_gets_all_of_it_or_none(lake, prune):
    killed = lake.add(PLAN, written=3, tags=PULL)
    readers = [(reader, list(reader.runs.values())) for reader in (lake.reader() for _ in range(3 * 20))]
    whole, outcomes = {lake.main: 4, lake.first: 4, lake.again: 1, lake.second: 4}, set()

    def read():
        reader, runs = readers.pop()
        try:
            outcomes.add(len(reader.results(runs[-1:])))
        except UserError as error:
            outcomes.add(str(error))
        listed = listing(*readers.pop()).to_pylist()
        queried = answer(readers.pop()[0], "SELECT run_id, count(started_at) AS done FROM results GROUP BY ALL")
        for rows in (listed, queried.to_pylist()):
            assert {row["run_id"]: row["done"] for row in rows} in (whole, whole | {killed: 3})

    with after_each_change(read):
        prune(lake, killed, "--delete")
    assert outcomes == {3, f"Run {killed} was pruned while it was being read. Run the command again."}


FULL_DISK = """
mount -t tmpfs -o size=1m none "$1" && cp -r "$2/." "$1" || exit 99
cat /dev/zero > "$1/filler"
"$3" -m orchestrator lake prune "$4" --delete "lake.uri=$1" && head -c 20000 /dev/zero > "$1/room" && cp -r "$1" "$5"
"""


def test_it_makes_room_on_a_full_disk(lake, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs mount namespaces")
    compact(lake.store)  # for its index, which has to be written again
    (disk := tmp_path / "disk").mkdir()
    words = [disk, lake.path, sys.executable, lake.first, tmp_path / "after"]
    done = subprocess.run(["unshare", "-rm", "sh", "-c", FULL_DISK, "sh", *words], capture_output=True, text=True)
    assert (done.returncode, "No space left" in done.stderr) == (0, True), done.stderr
    assert contents(tmp_path / "after") == contents(lake.path, without=[lake.first, lake.again])


@pytest.mark.parametrize("trunk", ["main", None])
def test_choosing_among_twice_the_branches_takes_twice_the_steps(tmp_path, monkeypatch, trunk):
    lake, steps, branch = Synthetic(tmp_path / "lake"), [], Run.branch.fget
    monkeypatch.setattr(lookup, "_RECENT_RUNS", 4)
    monkeypatch.setattr(Run, "branch", property(lambda run: steps.append(None) or branch(run)))
    counts = []
    for _ in range(2):
        for at in range(lake.count, lake.count + 30):
            lake.add(PLAN[:1], tags={"branch": trunk if trunk and at % 3 == 0 else f"pr-{at}"})
        steps.clear()
        choose(lake.store, lambda run: True)
        counts.append(len(steps))
    assert counts[1] < 2.3 * counts[0]


def scaled(factors):
    return lambda row: {"candidate_us": row["candidate_us"] * factors.get(row["op"].split(".")[1], 1)}


@pytest.mark.parametrize("history", ["judged", "never judged", "changing size"])
def test_verdicts_are_the_same_after_pruning_all_that_can_go(tmp_path, prune, history):
    lake, plan = Synthetic(tmp_path / "lake"), cases(8)
    for night in range(18):
        factors = {"relu": 0.6 if night >= 4 else 1, "mm": 1.5 if night >= 6 else 1, "add": 1.1 ** (night % 2)}
        size = {3: 6, 4: 5, 5: 4, 6: 4, 7: 5}.get(night, 8) if history == "changing size" else 8
        run_id = lake.add(plan[:size], scaled(factors), tags=MAIN if night > 1 else {})
        if night == 6 and history != "changing size":
            lake.add(plan[2:3], scaled({"mm": 1.7}), parent_run_id=run_id, tags=MAIN)
            InParts(lake.path).accept(run_id)
        if history == "judged" and night in (5, 9, 14):
            reader = lake.reader()
            held = accepted.levels_for(reader, RunName("accepted", {}), reader.find(run_id))
            write_levels(lake.store, reader.find(run_id), held.levels)
    pruned = Synthetic(shutil.copytree(lake.path, tmp_path / "pruned"))
    pruned.count = lake.count
    listed = prune(pruned, "--older-than", "0d", "--delete")
    assert None in listed.values()

    def verdicts(one):
        found = [Lake(one.path).compare("accepted", "latest").to_pylist()]
        for tags in (PULL, MAIN):
            one.add(plan, scaled({"mm": 1.6, "add": 1.17}), tags=tags)
            found.append(Lake(one.path).compare("accepted", "latest").to_pylist())
        return found

    expected = verdicts(lake)
    assert verdicts(pruned) == expected
    assert {"slower", "same"} <= {case["verdict"] for case in expected[-1]}
