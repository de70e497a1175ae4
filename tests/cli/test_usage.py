"""Everything that is settled before Ray starts."""

import csv
import itertools
import json

import pytest
import yaml

from orchestrator.cli import composition
from orchestrator.operators.families import FAMILIES


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("backnd=triton", "Did you mean backend?"),
        ("backend=tritn", "Did you mean triton?"),
        ("cluster=8xa100", "Did you mean 8xA100?"),
        ("gpus=2", "Did you mean cluster.gpus?"),
        ("+measure.timeout=3", "Did you mean measure.timeout_s?"),
        ("cluster.gpus=many", "cluster.gpus: Value 'many'"),
        ("cluster.gpus=0", "must be above 0"),
        ("cluster.simulate=true", "needs a pool"),
        ("backend.path=kernels", "backend=directory has backend.path"),
        ("backend=directory", "Add backend.path="),
        ("backend=directory backend.path=nowhere", "nowhere is not a folder"),
        ("backend=directory backend.path=.", "holds no kernels"),
        ("backend._target_=nowhere.Backend", "no module nowhere"),
        ("plugins=nowhere.py", "no such file"),
        ("operators.include=[softmx]", "Did you mean _softmax?"),
        ("operators.exclude=[nothing*]", "matches nothing"),
        ("operators.models=[nothing]", "matches nothing"),
        ("operators=matmul", "no operator of the matmul family"),
        ("operators=norm operators.include=_softmax", "leave no case"),
        ("operators.cases=c0123", "c0123"),
        ("suite=file", "needs suite.path"),
        ("suite.path=rows.csv", "add suite=file"),
        ("suite=file suite.path=nowhere.csv", "nowhere.csv"),
        ("lake.uri=a-file/lake", "Cannot write to the lake at a-file/lake"),
        ("lake.uri=/proc/lake", "Cannot write to the lake at /proc/lake"),
        ("lake.uri=ftp://user:secret@host/lake", "ftp://host/lake"),
        ("backend=triton,eager", "Add --multirun"),
        ("--multirun backend=eager,tritn", "Did you mean triton?"),
        ("seed=(", "Cannot parse"),
        ("paln", "Did you mean plan?"),
        ("--multirn", "unrecognized arguments"),
        ("--config-dir nowhere", "not a folder"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_2(in_process, tmp_path, argv, message):
    (tmp_path / "a-file").touch()
    code, out, err = in_process(*argv.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert "secret" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["a-file"]


def test_cfg_job_prints_the_config_with_values_as_typed(in_process):
    argv = "cluster=8xA100", "--cfg", "job", "lake.uri=~/lake/run=1", "tags.build=007", "operators.include=add*,mul"
    code, out, _ = in_process(*argv)
    config = yaml.safe_load(out)
    assert code == 0
    assert (config["cluster"]["gpus"], config["cluster"]["gpu_type"]) == (8, "A100")
    assert (config["lake"]["uri"], config["tags"]) == ("~/lake/run=1", {"build": "007"})
    assert config["operators"]["include"] == ["add*", "mul"]


def test_help_lists_the_groups(in_process, capsys):
    with pytest.raises(SystemExit, match="0"):
        in_process("--help")
    assert "cluster: 1xH100, 8xA100, 8xH100, cpu, local" in capsys.readouterr().out


def test_a_config_dir_adds_options_and_may_not_shadow_ours(in_process, tmp_path):
    (tmp_path / "mine/cluster").mkdir(parents=True)
    (tmp_path / "mine/cluster/half.yaml").write_text("defaults: [8xA100]\ngpus: 4\n")
    config = yaml.safe_load(in_process("--config-dir", "mine", "cluster=half", "--cfg", "job")[1])
    assert (config["cluster"]["gpus"], config["cluster"]["gpu_type"]) == (4, "A100")
    (tmp_path / "mine/cluster/typo.yaml").write_text("gpu: 4\n")
    code, _, err = in_process("--config-dir", "mine", "cluster=typo")
    assert code == 2
    assert "gpu" in err
    (tmp_path / "mine/cluster/cpu.yaml").write_text("cpu_workers: 4\n")
    assert "name of a built-in option" in in_process("--config-dir", "mine")[2]


def test_multirun_expands_lists_ranges_and_globs():
    jobs = composition.expand(["cluster=glob(8x*)", "seed=range(2)", "operators.include=[a,b]"], multirun=True)
    assert jobs == [
        [f"cluster={c}", f"seed={s}", "operators.include=[a,b]"] for c in ("8xA100", "8xH100") for s in "01"
    ]


def test_every_option_composes():
    overrides = ([f"{group}={option}" for option in composition.options(group)] for group in composition.GROUPS)
    for together in itertools.zip_longest(*overrides):  # One of each group at a time, since composing is slow.
        assert set(composition.GROUPS) <= set(composition.composed(list(filter(None, together)), None))
    assert set(composition.options("operators")) == {"all", *FAMILIES}


def test_plan_shows_the_cases_and_writes_nothing(in_process, tmp_path):
    assert "380 cases from 500 rows: 9 operators, 129 models" in in_process("plan")[1]
    cases = json.loads(in_process("plan", "operators=softmax", "--json")[1])["cases"]
    assert (len(cases), {case["family"] for case in cases}) == (50, {"softmax"})
    table = list(csv.DictReader(in_process("plan", "operators=softmax", "--csv")[1].splitlines()))
    assert [sum(int(row[name]) for row in table) for name in ("cases", "calls")] == [50, sum(c["calls"] for c in cases)]
    assert not list(tmp_path.iterdir())
