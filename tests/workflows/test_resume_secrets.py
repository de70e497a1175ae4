"""A run whose settings held a secret is resumed with that secret, or not at all."""

import json
import shlex
from dataclasses import asdict

import pytest

from harness.lakes import Synthetic, cases
from orchestrator.cli import composition, resuming
from orchestrator.cli.commands import how_to_finish
from orchestrator.errors import UserError
from orchestrator.lake.store import Store

URL = "https://ci:hunter2@git.example/x.git"


def stopped(tmp_path, *overrides):
    lake, config = Synthetic(tmp_path), composition.resolve(["backend=eager", *overrides], None)
    return f"resume={lake.add(cases(2), written=1, config=json.dumps(asdict(config)))}", lake.uri


@pytest.mark.parametrize(
    ("key", "typed", "value"), [("url", URL, URL), ("mirrors", f"[a,{URL}]", ["a", URL]), ("api_key", "abc", "abc")]
)
def test_a_secret_has_to_be_given_again(tmp_path, key, typed, value):
    override = f"+backend.{key}={typed}"
    resume = stopped(tmp_path, override)
    with pytest.raises(UserError, match=f"had a secret in backend.{key}, which the lake does not keep"):
        resuming.load([*resume], None)
    assert resuming.load([*resume, override], None)[0].backend[key] == value


def test_the_password_may_change_but_not_the_address(tmp_path):
    resume = stopped(tmp_path, f"+backend.url={URL}")
    renewed = URL.replace("hunter2", "renewed")
    assert resuming.load([*resume, f"backend.url={renewed}"], None)[0].backend["url"] == renewed
    with pytest.raises(UserError, match="other settings: backend"):
        resuming.load([*resume, f"backend.url={URL.replace('x.git', 'y.git')}"], None)


def test_what_a_resumed_run_does_not_need_is_not_asked_for(tmp_path):
    resume = stopped(tmp_path, f"tags.repo={URL}", "+backend.url=https://git.example/x.git@main")
    assert resuming.load([*resume], None)[0].backend["url"] == "https://git.example/x.git@main"


def test_the_resume_line_names_the_lake_as_it_was_given(tmp_path):
    uri = f"file://{tmp_path}/me@corp/l"
    assert shlex.split(how_to_finish("r1", Store(uri)))[-1] == f"lake.uri={uri}"


def test_a_case_that_lost_a_secret_is_not_measured_without_it(tmp_path):
    lake = Synthetic(tmp_path)
    config = json.dumps(asdict(composition.resolve(["backend=eager"], None)))
    run_id = lake.add(cases(2), lambda row: {"args": f"(('{URL}',), {{}})"}, written=1, config=config)
    with pytest.raises(UserError, match="had a secret in its arguments"):
        resuming.load([f"resume={run_id}", lake.uri], None)
