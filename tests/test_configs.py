from hydra import compose, initialize_config_dir

from orchestrator.cli import composition


def test_the_tests_shortcut_composes_what_hydra_does_and_keeps_nothing_of_the_last_command():
    settings = ["backend.path=k", "seed=3", "+backend.more=[1,2]", "lake.uri=l${seed}"]
    for overrides in ([*settings, "backend=directory", "cluster=cpu"], ["backend=directory", "cluster=cpu"]):
        with initialize_config_dir(str(composition.CONF), version_base="1.3"):
            quick, whole = composition.compose("config", overrides), compose("config", overrides)
        assert repr(quick) == repr(whole)
