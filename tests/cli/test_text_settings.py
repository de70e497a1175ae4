"""Text and paths reach the config as they were typed, or are refused with the cause."""

from dataclasses import FrozenInstanceError, asdict, replace

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from orchestrator import UserError
from orchestrator.cli import composition, text_settings
from orchestrator.platform.paths import user_path

TEXTS = [
    *("use ${HOME}", "${HOME}", "${HOME:-x}", "${", "${seed", "fix ${seed} and ${oc.env:HOME} too", r"\${x} \\${y}\\"),
    *('"Revert" x', '"a" and "b"', "it's", "'", "a, b", "a,b", "[a", "{a: b}", "range(3)", "a=b", "~x", "# c", "C:\\"),
    *("???", r"\???", "null", "true", "1.10", "007", "1e3", "", " padded ", "two\nlines\t\x1b", "naïve 🙂"),
]


def config(*overrides, stored=None):
    (job,) = composition.expand(list(overrides), multirun=False)
    return composition.resolve(job, None, stored)


def test_any_text_is_a_tag_and_survives_being_stored_and_resumed():
    tags = {f"t{at}": text for at, text in enumerate(TEXTS)}
    tags |= dict.fromkeys(("git.sha", "git", "a b", "a/b@c", "é", "1", "a[0]", "items", "${k}"), "1")
    overrides = [f"tags.{key}={text}" for key, text in tags.items()]
    first = config(*overrides)
    assert first.tags == tags
    assert config("tags.git.ref=${x}", stored=asdict(first)).tags == tags | {"git.ref": "${x}"}
    assert config(*overrides, stored=asdict(config())).tags == tags


@pytest.mark.parametrize("name", ["1.10", "my kernels (v2), ${x}", "???"])
def test_any_text_is_a_backends_name(name):
    first = config(f"backend.name={name}")
    assert first.backend["name"] == config(stored=asdict(first)).backend["name"] == name


def test_every_text_setting_is_taken_as_typed():
    found = config(
        *("backend=directory", "backend.path=1.10", "+backend.variant=01", "cluster.gpu_type=1e3"),
        *("suite.path='tis (1).csv", r"lake.uri=/l/\${run}=1", "operators.models=1.10,a b"),
    )
    assert (found.backend["path"], found.backend["variant"], found.cluster.gpu_type) == ("1.10", "01", "1e3")
    assert (found.suite.path, found.lake.uri) == ("'tis (1).csv", "/l/${run}=1")
    assert found.operators.models == ["1.10", "a b"]
    assert config(stored=asdict(found)) == found


def test_hydras_quotes_and_interpolations_keep_their_meaning(monkeypatch):
    monkeypatch.setenv("MESSAGE", "use ${HOME}")
    found = config("tags.a='x, y'", "tags.b=run-${seed}", "tags.c=${oc.env:MESSAGE}", "seed=3", "lake.uri=l/${tags.b}")
    assert (found.tags, found.lake.uri) == ({"a": "x, y", "b": "run-3", "c": "use ${HOME}"}, "l/run-3")
    for value in (r"'it\'s'", r'"a\\"', r"'a\b\\c'", r'"a\\\"b\'"', "''"):
        assert text_settings.unquoted(value) == OverridesParser.create().parse_override(f"k={value}").value()


def test_a_setting_may_name_any_label_and_a_label_a_stored_setting(monkeypatch):
    monkeypatch.setenv("SEED", "7")
    first = config("tags.m=use ${HOME", "tags.q=???", "backend.name=${tags.m}", "lake.uri=l/${tags.q}")
    assert (first.backend["name"], first.lake.uri) == ("use ${HOME", "l/???")
    stored = asdict(config("seed=${oc.env:SEED}"))
    assert (stored["seed"], config("tags.s=${seed}", stored=stored).tags) == (7, {"s": "7"})


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"seed": "${oc.env:HOME}"}, "seed cannot be '${oc.env:HOME}'"),
        ({"lake": {"url": "x"}}, "no setting 'lake.url'"),
    ],
)
def test_a_stored_config_is_checked_and_never_interpolated(stored, cause):
    with pytest.raises(UserError) as error:
        config(stored=asdict(config()) | stored)
    assert cause in str(error.value)


def test_a_config_is_frozen_and_a_derived_one_is_validated():
    found = config()
    with pytest.raises(FrozenInstanceError):
        found.measure.timing = False
    with pytest.raises(UserError, match="min_samples"):
        replace(found, measure=replace(found.measure, min_samples=1))


def test_bytes_that_are_not_utf8_are_spelled_out_in_a_tag_and_in_the_stored_command():
    assert composition.expand(["tags.m\udcff=caf\udce9"], multirun=False) == [[r"tags.m\xff=caf\xe9"]]


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("backend.name=1.10,1.20", ["1.10", "1.20"]),
        ("tags.m=Fix a, b and c", ["Fix a, b and c"]),
        ("tags.m='a,b','c'", ["'a,b'", "'c'"]),
        ("tags.m=${oc.env:A,b}", ["${oc.env:A,b}"]),
        ("measure.cache=choice(warm,cold)", ["warm", "cold"]),
    ],
)
def test_multirun_splits_text_at_commas_but_not_a_sentence(override, values):
    assert [job.partition("=")[2] for (job,) in composition.expand([override], multirun=True)] == values


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("lake.uri=${HOME}/lake", "${oc.env:NAME} an environment variable"),
        ("lake.uri=caf\udce9", r"caf\xe9' is not UTF-8"),
        ("measure.cache=warm,cold", "Add --multirun"),
        ("seed=range(10000000000)", "more than 10,000 values"),
        ("lake.uri=null", "lake.uri cannot be null"),
        ("tags.=x", "names no tag"),
        ("+tags={git:{sha:1}}", "tags.git is not text"),
    ],
    ids=ascii,
)
def test_what_cannot_be_taken_is_refused_with_the_cause(override, cause):
    with pytest.raises(UserError) as error:
        config(override)
    assert cause in str(error.value)


def test_a_path_is_expanded_or_refused_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "~old.csv").touch()
    (tmp_path / "loop").symlink_to("loop")
    assert (user_path("~/new"), str(user_path("~old.csv"))) == (tmp_path / "new", "~old.csv")
    for path, cause in (("~nosuchuser/x", "does not exist"), ("x" * 300, "too long"), ("loop/x", "symbolic links")):
        with pytest.raises(UserError, match=cause):
            user_path(path)
