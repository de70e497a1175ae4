"""Real git repositories, with scripted workers. benchmarks/nightly/bisecting.py runs real kernels."""

import json
from collections import Counter

import pytest

from harness.repositories import commit, contents, git
from orchestrator.analysis.regression.symptoms import State
from orchestrator.workflows.bisect import search
from orchestrator.workflows.checkout import Checkout

NO_IMPORT = "error would not import SyntaxError: bad"


def history(scripted, scripts):
    git(scripted.folder, "init")
    return [scripted.write(**script) or commit(scripted.folder, f"step {at}") for at, script in enumerate(scripts)]


def bisect(scripted, *argv):
    code, out, err = scripted.command("bisect", *argv, *scripted.job, "--json")
    return code, json.loads(out) if out else err


def test_it_names_the_slow_commit_of_32_and_touches_nothing_of_the_users(scripted):
    def script(at):
        broken = at in (15, 16)  # Either is the middle, and git chooses between them by their hashes.
        return {"neg": NO_IMPORT if broken else 2.0 if at >= 21 else 1.1 if at >= 5 else 1.0, "abs": 1 + (at > 27)}

    commits = history(scripted, map(script, range(32)))
    scripted.write(neg="crashed")  # work in progress
    before = contents(scripted.folder)
    code, found = bisect(scripted, "HEAD~31", "HEAD")
    assert (code, found["commit"], contents(scripted.folder)) == (0, commits[21], before)
    states = Counter((one["id"], one["state"]) for one in found["tested"])
    assert (states[commits[15], "skipped"], states[commits[20], "good"], states[commits[21], "bad"]) == (1, 2, 2)
    assert [{case["op"] for case in found[name]} for name in ("explained", "unexplained")] == [
        {"aten.neg.default"},
        {"aten.abs.default"},
    ]


def test_it_finds_the_commit_of_a_failure_that_needs_other_cases(scripted):
    commits = history(scripted, ({"neg": "incorrect after abs" if at >= 2 else 1.0} for at in range(6)))
    assert bisect(scripted, commits[0], commits[-1])[1]["commit"] == commits[2]


def test_a_failure_is_told_from_another_and_doubt_is_reported(scripted):
    fates = [1.0, 1.0, NO_IMPORT, 1.0, "incorrect", "incorrect", 1.0, NO_IMPORT, 2.0]
    commits = history(scripted, ({"neg": fate} for fate in fates))
    assert bisect(scripted, commits[0], commits[5])[1]["commit"] == commits[4]
    assert bisect(scripted, commits[0], commits[2])[1]["commit"] == commits[2]
    code, found = bisect(scripted, commits[6], commits[8])
    assert (code, found["commit"], [one["id"] for one in found["candidates"]]) == (4, None, commits[7:])
    for argv, wanted, message in [
        ((commits[0], commits[3]), 4, "BAD is no worse than GOOD"),
        ((commits[4], commits[5], "operators.include=neg"), 4, "GOOD is not good"),
        ((commits[5], commits[0]), 2, "must be an ancestor"),
        (("nowhere", "HEAD"), 2, "has no commit 'nowhere'"),
    ]:
        code, err = bisect(scripted, *argv)
        assert (code, message in err) == (wanted, True)


def test_a_backend_class_is_taken_from_each_commit(scripted, monkeypatch):
    package = scripted.folder / "kernels"
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(scripted.folder)
    commits = history(scripted, [{}, {"neg": 2.0}, {"neg": 2.0}])
    scripted.job = "backend._target_=kernels.Mine", *scripted.job[2:]
    assert bisect(scripted, commits[0], commits[2])[1]["commit"] == commits[1]


@pytest.mark.parametrize("liar", [None, 0, 1])
def test_the_search_crosses_merges_and_survives_one_wrong_measurement(tmp_path, liar):
    repo = tmp_path / "repo"
    git(tmp_path, "init", "-b", "main", "repo")
    good = commit(repo)
    git(repo, "checkout", "-b", "side")
    side = [commit(repo, f"side {at}") for at in range(4)]
    git(repo, "checkout", "main")
    commit(repo, "a"), commit(repo, "b"), git(repo, "merge", "--no-edit", "side")
    (tmp_path / "clone").mkdir()
    bad, checkout, asked = commit(repo), Checkout(repo, tmp_path / "clone"), []

    def test(one):
        asked.append(one)
        is_bad = one == side[2] or checkout.is_ancestor(side[2], one)
        return State.BAD if is_bad != (len(asked) - 1 == liar) else State.GOOD

    assert search(checkout, good, bad, test) == [side[2]]
