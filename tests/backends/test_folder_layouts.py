"""What a kernel folder may hold: other tools' layouts, misnamed kernels, and files that are none of its business."""

import os
import shutil

import pytest

from harness.helpers import ROOT
from orchestrator import UserError
from orchestrator.backends.directory import DirectoryBackend
from tests.backends.folders import RELU, RELU_, code_of, kernel_file, standalone, write

RUN_ID = "r20261225-054006-10d16c"


def returning(name, value):
    return kernel_file(name, body=f"return {value!r}")


def digests(root, worker):
    return {code_of(root).load(worker).digest(), code_of(root).load_in_place().digest()}


def test_an_ordinary_folder_has_the_digest_that_stored_runs_have(tmp_path):
    files = {"README.md": "Kernels", "common.py": "", "relu/tiles.json": "[64]", "relu/relu_summary.txt": "attempt 1"}
    root = write(tmp_path / "kernels", returning("relu", 1) | files | {"relu-old/notes.txt": "slow", ".gitignore": "*"})
    assert digests(root, tmp_path / "worker") == {"5cacad3bcee41fb2"}


def test_what_running_a_sweep_leaves_in_the_folder_does_not_change_its_digest(tmp_path):
    root = write(tmp_path / "kernels", returning("relu", 1) | {"report.json": "", "progress.txt": "warning: "})
    before = digests(root, tmp_path / "first")
    for lake in (root / "results", root / "elsewhere/lake", root):
        shutil.copytree(ROOT / "examples/lake", lake, dirs_exist_ok=True)
    logs = ["run.log", "nohup.out", "slurm-7.out", "log", "out.txt", "logs/today.txt", "relu/debug.log"]
    write(root, dict.fromkeys([*logs, "report.html", "junit.xml"], "text"))
    write(root, dict.fromkeys(["progress.txt", "report.json", "out/summary.md"], f"Run {RUN_ID}"))
    assert digests(root, tmp_path / "second") == before
    assert len(before) == 1
    assert not [name for name in code_of(root).files if name.endswith(".parquet")]


@pytest.mark.parametrize("name", ["relu/tiles.json", "tuned.csv", "log/log_implementation_v1.py", "log/tiles.json"])
def test_code_and_the_data_that_it_reads_do_change_the_digest(tmp_path, name):
    write(tmp_path, kernel_file("relu", body="return open('tuned.csv')") | {name: f"# {RUN_ID * ('tuned' in name)}"})
    before = DirectoryBackend(str(tmp_path)).digest()
    (tmp_path / name).write_text((tmp_path / name).read_text() + " 128")
    assert DirectoryBackend(str(tmp_path)).digest() != before


@pytest.mark.parametrize(("name", "counts"), [("lut_log2.txt", True), ("log2.txt", True), ("run.log", False)])
def test_a_file_that_the_source_names_counts_unless_it_is_plainly_a_log(tmp_path, name, counts):
    write(tmp_path, kernel_file("relu", body=f"return open({name!r})") | {name: "1", "sweep_log.txt": "1"})
    before = DirectoryBackend(str(tmp_path)).digest()
    write(tmp_path, {name: "2", "sweep_log.txt": "2"})
    assert (DirectoryBackend(str(tmp_path)).digest() != before) == counts


def test_links_environments_and_editors_files_are_passed_over_in_silence(tmp_path, caplog):
    root = write(tmp_path / "kernels", returning("relu", 1))
    before = digests(root, tmp_path / "first")
    write(root, {"venv/pyvenv.cfg": "", "env/conda-meta/history": "", "relu/._relu_implementation_v1.py": "\0"})
    for environment in ("venv", "env"):
        write(root / environment, returning("exp", 2))
        with (root / environment / "libtorch.so").open("w") as large:
            large.truncate(1 << 30)
    links = {"gone": "nowhere", "self": "self", "relu/up": "..", "above": "..", "here": ".", "relu/ping": "pong"}
    for link, target in (links | {"relu/pong": "ping", "relu/.#relu_implementation_v1.py": "me@host.1"}).items():
        (root / link).symlink_to(target)
    os.mkfifo(root / "pipe")
    assert digests(root, tmp_path / "second") == before
    assert code_of(root).load_in_place().kernel(RELU)() == 1
    assert not caplog.messages


def test_a_linked_folder_is_sent_and_a_dangling_kernel_is_named(tmp_path, caplog):
    write(tmp_path / "elsewhere", returning("relu", 1))
    (root := tmp_path / "kernels").mkdir()
    (root / "relu").symlink_to("../elsewhere/relu")
    (root / "exp").symlink_to("../elsewhere/exp")
    assert code_of(root).load(tmp_path / "worker").kernel(RELU)() == 1
    assert caplog.messages == [f"{root}/exp is a link to ../elsewhere/exp, which does not exist."]


@pytest.mark.parametrize(
    ("file", "function", "advice"),
    [
        ("exp/exp_v1.py", "exp_kernel_impl", "exp/exp_implementation_v1.py"),
        ("exp/exp_v1.py", "run", "exp/exp_implementation_v1.py"),
        ("exp/kernel.cu", "", "exp/exp_implementation_v1.cu"),
        ("exp__default/fast.py", "run", "exp__default/exp__default_implementation_v1.py"),
        ("exp.py", "exp_kernel_impl", "exp/exp_implementation_v1.py"),
        ("exp_implementation_v1.py", "run", "exp/exp_implementation_v1.py"),
        ("mine/exp/exp_implementation_v1.py", "exp_kernel_impl", "name it ROOT/exp/exp_implementation_v1.py"),
        ("add.Tensor/a_implementation_v1.py", "run", "mean add__Tensor?"),
        ("aten.add_.Tensor/a_implementation_v1.py", "run", "mean add___Tensor?"),
        ("aten___softmax__default/a_implementation_v1.py", "run", "mean _softmax?"),
        ("add_Tensor/a_implementation_v1.py", "run", "mean add__Tensor?"),
        ("add__tensor/a_implementation_v1.py", "run", "mean add__Tensor?"),
        ("add__default/a_implementation_v1.py", "run", "mean add?"),
        ("GELU/a_implementation_v1.py", "run", "mean gelu?"),
        ("sigmod/a_implementation_v1.py", "run", "mean sigmoid?"),
        ("sigmod_kernel.py", "kernel_function", "mean sigmoid?"),
        ("sum__SymInt/a_implementation_v1.py", "run", "mean sum__dim_IntList?"),
        ("softmax/a_implementation_v1.py", "run", "name it _softmax"),
        ("mylib__rope/a_implementation_v1.py", "run", "needs plugins="),
    ],
)
def test_a_misnamed_kernel_gets_one_warning_with_its_right_name(tmp_path, caplog, file, function, advice):
    code_of(write(tmp_path, returning("relu", 1) | {file: f"def {function}(x): pass"}))
    (message,) = caplog.messages
    assert f"{tmp_path}/{file.split('/')[0]}" in message
    assert advice.replace("ROOT", str(tmp_path)) in message


def test_a_folder_with_only_a_misnamed_kernel_is_refused_with_its_right_name(tmp_path):
    with pytest.raises(UserError, match=r"holds no kernels.*exp_v1.py will not run.*exp/exp_implementation_v1.py"):
        code_of(write(tmp_path, {"exp/exp_v1.py": ""}))


def test_helpers_and_custom_operators_get_no_warning(tmp_path, caplog):
    helpers = dict.fromkeys(["norm/__init__.py", "norm/rows.py", "softmax_kernel.py", "relu/relu_v0.py", "ops.py"], "")
    write(tmp_path, returning("relu", 1) | returning("mylib__relu__default", 2) | helpers | {"exp/README.md": ""})
    write(tmp_path, {"relu/relu_implementation_v1.cu": "", "old/relu.py": "def relu_kernel_impl(x): pass"})
    backend = code_of(tmp_path, [tmp_path / "ops.py"]).load_in_place()
    assert (backend.kernel(RELU)(), backend.kernel("aten.softmax.int"), caplog.messages) == (1, None, [])


def test_a_misnamed_function_is_told_its_name(tmp_path):
    write(tmp_path, {"relu__default/relu_implementation_v1.py": "def relu_kernel_impl(x): pass"})
    with pytest.raises(ImportError, match="defines no function relu__default_kernel_impl: rename relu_kernel_impl"):
        DirectoryBackend(str(tmp_path)).kernel(RELU)


def test_the_newest_generated_run_is_the_one_that_runs(tmp_path, caplog):
    root = write(tmp_path / "generated_kernels", {"llm_run_20260301_090000/README.md": "It made nothing"})
    write(root / "llm_run_20260101_090000", returning("relu__default", "old") | returning("relu_", "old"))
    write(root / "kernel_agent_run_20260201_090000", {"relu_kernel.py": "def kernel_function(): return 'new'"})
    for backend in (code_of(root).load(tmp_path / "worker"), DirectoryBackend(str(root))):
        assert (backend.kernel(RELU)(), backend.kernel(RELU_)) == ("new", None)
    assert "kernel_agent_run_20260201_090000, the newest" in caplog.text
    assert code_of(root / "llm_run_20260101_090000").load_in_place().kernel(RELU)() == "old"

    assert code_of(write(root, returning("relu", "own"))).load_in_place().kernel(RELU)() == "own"
    assert "has kernels of its own" in caplog.text


@pytest.mark.parametrize("function", ["relu__default_kernel_impl", "kernel_function", "_kernel_impl"])
def test_a_flat_file_is_a_kernel(tmp_path, caplog, function):
    kernel = f"from common import N\ndef {function}(): return N"
    copies = ["relu__default_original_kernel_agent.py", "relu__default_session_1/final_kernel.py"]
    write(tmp_path, dict.fromkeys(["relu__default_kernel.py", *copies], kernel) | {"common.py": "N = 7"})
    assert (code_of(tmp_path).load_in_place().kernel(RELU)(), standalone(tmp_path, RELU)) == (7, "7")
    assert not caplog.messages
