"""Which implementation of a folder runs, with which parameters, and under what name."""

import pytest

from orchestrator.backends.directory import DirectoryBackend
from orchestrator.backends.loading import variants
from orchestrator.backends.loading.source_bundle import backend_name, collect_sources
from orchestrator.errors import Unsupported, UserError
from orchestrator.operators.problems import files as problem_files

RELU, NEG = "aten.relu.default", "aten.neg.default"
TARGET = {"_target_": "orchestrator.backends.directory.DirectoryBackend"}
MODEL = "class ModelNew:\n    def __init__(self, size, block=1):\n        self.settings = size, block\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def folder(tmp_path):
    return write(
        tmp_path,
        {
            "relu/relu_implementation_v1.py": "def relu_kernel_impl(*args, **kwargs): return 'v1', kwargs",
            "relu/relu_implementation_v2.py": "def relu_kernel_impl(x, *, block=1): return 'v2', block",
            "neg/neg_implementation_v1.py": "def neg_kernel_impl(x, block=1): return 'neg', block",
        },
    )


def test_the_named_variant_runs_and_no_other_stands_in_for_it(folder):
    backend = DirectoryBackend(str(folder), "v2")
    assert (backend.kernel(RELU)(0), backend.kernel("aten.abs.default")) == (("v2", 1), None)
    with pytest.raises(Unsupported, match="no variant v2, only v1"):
        backend.kernel(NEG)


def test_a_parameter_goes_only_to_the_kernels_that_name_it(folder):
    backend = DirectoryBackend(str(folder), block=64)
    assert (backend.kernel(RELU)(0), backend.kernel(NEG)(0)) == (("v1", {}), ("neg", 64))


def test_a_model_takes_parameters_as_it_is_built(tmp_path):
    model = DirectoryBackend(str(write(tmp_path, {"19_ReLU_v2.py": MODEL})), "v2", block=64).kernel(
        "problem.19_ReLU.forward"
    )
    assert isinstance(model, type) and model(8).settings == (8, 64)


def test_a_script_that_reproduces_a_case_has_its_variant_and_parameters(folder, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    exec(DirectoryBackend(str(folder), "v2", block=64).standalone_source(RELU), names := {})
    assert names["kernel"](0) == ("v2", 64)


def test_each_variant_and_setting_has_its_own_name_and_digest(folder):
    choices = [{"variant": None}, {"variant": "v1"}, {"variant": "v2"}, {"variant": "v2", "tile": [8, 4], "b": True}]
    names = ["directory", "directory/v1", "directory/v2", "directory/v2/b=true/tile=8x4"]
    assert [backend_name(TARGET | choice) for choice in choices] == names
    assert len({DirectoryBackend(str(folder), **choice).digest() for choice in choices}) == 4


def test_a_variant_that_the_folder_lacks_is_refused_with_those_it_has(folder):
    with pytest.raises(UserError, match=r"no backend.variant=v3 in .*There are v1, v2"):
        collect_sources(TARGET | {"path": str(folder), "variant": "v3"}, [])


def test_every_format_of_solution_has_a_name_of_its_own(tmp_path):
    problem = "class Model: ...\ndef get_inputs(): ...\ndef get_init_inputs(): ...\n"
    problems = problem_files.under(str(write(tmp_path / "problems", {"level1/19_ReLU.py": problem})))
    expected = {
        "19_ReLU.py": "default",
        "19_ReLU/19_ReLU_implementation_all.py": "19_ReLU/19_ReLU_implementation_all.py",
        "19_ReLU/fast.py": "fast",
        "19_ReLU_v10.py": "v10",
        "a/19_ReLU_v2.py": "a/19_ReLU_v2.py",
        "b/19_ReLU_v2.py": "b/19_ReLU_v2.py",
        "level_1_problem_19_sample_0_kernel.py": "sample_0",
        "19_ReLU_v9.py": "v9",
    }
    root = write(tmp_path / "kernels", dict.fromkeys(expected, MODEL))
    (found,) = variants.by_operator(root, ["problem.19_ReLU.forward"], problems).values()
    assert {one.file.relative_to(root).as_posix(): name for name, one in found.items()} == expected
    assert variants.names_in([found])[-2:] == ["v9", "v10"]
