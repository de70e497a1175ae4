"""Kernels in C++ and CUDA, built by a real compiler. They include no header of PyTorch's, which would take a minute."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import cpp_extension

from harness.helpers import measure, wait_until
from orchestrator import Unsupported
from orchestrator.backends.loading.lean_headers import build_lean_first
from tests.backends.folders import RELU, RELU_, code_of, kernel_file, write

INLINE = """
from torch.utils.cpp_extension import load_inline
source = 'extern "C" int answer() { return %d; }'
library = load_inline("shared_name", source, is_python_module=False, no_implicit_headers=True)
"""
FROM_FILES = """
from pathlib import Path
from torch.utils import cpp_extension
here = Path(__file__).resolve().parent
library = cpp_extension.load("NAME", [here / "a.cpp"], extra_cflags=[f"-I{here.parent}"], is_python_module=False)
"""


@pytest.fixture(autouse=True)
def compiler(tmp_path, monkeypatch):
    """The real one, behind a script that counts its compilations, and hangs while the file `hang` exists."""
    script = f"""#!/bin/sh
    case " $* " in *" -c "*) echo >> {tmp_path}/compiled; while [ -e {tmp_path}/hang ]; do sleep 0.1; done;; esac
    exec c++ "$@"
    """
    write(tmp_path, {"bin/g++": script, "compiled": ""})
    (tmp_path / "bin/g++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "bin/g++"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda: (tmp_path / "compiled").read_text().count("\n")


def as_a_new_worker(root, folder, op=RELU):
    """The path of the library that a kernel builds, with PyTorch knowing of no earlier build."""
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
    return code_of(root).load(folder).kernel(op)()


def answer(library, copy):
    """From a copy, since a process opens each path only once."""
    return ctypes.CDLL(shutil.copy(library, copy)).answer()


def test_a_build_that_was_killed_does_not_block_the_next(tmp_path, compiler):
    root = write(tmp_path / "kernels", kernel_file("relu", INLINE % 7, "return library") | {"../hang": ""})
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: (os.setsid(), as_a_new_worker(root, tmp_path / "killed"))
    )
    worker.start()
    wait_until(lambda: compiler() or not worker.is_alive())
    os.killpg(worker.pid, signal.SIGKILL)
    worker.join()
    (tmp_path / "hang").unlink()
    assert len(list((tmp_path / "builds").rglob("lock"))) == 1
    assert answer(as_a_new_worker(root, tmp_path / "worker"), tmp_path / "a.so") == 7
    assert not list((tmp_path / "builds").rglob("lock"))


def test_two_operators_that_give_their_extensions_one_name_do_not_share_a_build(tmp_path):
    root = tmp_path / "kernels"
    write(root, kernel_file("relu", INLINE % 1, "return library") | kernel_file("relu_", INLINE % 2, "return library"))
    libraries = [as_a_new_worker(root, tmp_path / op, op) for op in (RELU, RELU_)]
    assert [answer(library, tmp_path / f"{n}.so") for n, library in enumerate(libraries)] == [1, 2]


def test_a_later_run_compiles_only_what_has_changed(tmp_path, compiler):
    root = write(tmp_path / "kernels", kernel_file("relu", FROM_FILES, "return library") | {"n.h": "#define N 1"})
    write(root, {"relu/a.cpp": '#include "n.h"\nextern "C" int answer() { return N; }'})
    edits = [{}, {}, {"exp/other.cpp": "", "common.py": ""}, {"n.h": "#define N 2"}]
    found = []
    for run, edit in enumerate(edits):
        library = as_a_new_worker(write(root, edit), tmp_path / f"worker{run}")
        found.append((answer(library, tmp_path / f"{run}.so"), compiler()))
    assert found == [(1, 1), (1, 1), (1, 1), (2, 2)]

    (root / "n.h").unlink()
    with pytest.raises(RuntimeError, match=f"{root}/relu/a.cpp:1.*n.h"):
        as_a_new_worker(root, tmp_path / "last")


PAIR = {
    "neg/neg_implementation_v1.cpp": "at::Tensor neg(at::Tensor x);",
    "neg/neg_implementation_v1.cu": """
        #include <c10/cuda/CUDAStream.h>
        __global__ void negate(const float* x, float* y, int n) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) y[i] = -x[i];
        }
        at::Tensor neg(at::Tensor x) {
            auto y = at::empty_like(x);
            negate<<<(x.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
                x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
            return y;
        }
    """,
}


@pytest.mark.gpu
def test_a_cu_file_beside_a_cpp_file_is_a_kernel(tmp_path):
    kernel = code_of(write(tmp_path / "kernels", PAIR)).load(tmp_path / "worker").kernel("aten.neg.default")
    assert measure("neg", "T([999], f32)", kernel, "cuda").status == "passed"


def test_without_a_gpu_a_cu_file_says_that_it_needs_one(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    backend = code_of(write(tmp_path / "kernels", PAIR)).load_in_place()
    with pytest.raises(Unsupported, match=r"neg_implementation_v1\.cu is CUDA, so it needs a GPU"):
        backend.kernel("aten.neg.default")
    assert not caplog.messages


def test_a_cpp_file_is_a_kernel(tmp_path):
    source = """
        #include <Python.h>
        #include "n.h"
        PyObject* relu(PyObject*, PyObject*) { return PyLong_FromLong(N); }
        PyMethodDef functions[] = {{"relu", relu, METH_NOARGS}, {}};
        PyModuleDef definition = {PyModuleDef_HEAD_INIT, Py_STRINGIFY(TORCH_EXTENSION_NAME), nullptr, -1, functions};
        PyMODINIT_FUNC PyInit_kernel_relu() { return PyModule_Create(&definition); }
    """
    root = write(tmp_path / "kernels", {"relu/relu_implementation_v1.cpp": source, "n.h": "#define N 7"})
    assert code_of(root).load(tmp_path / "worker").kernel(RELU)() == 7


@pytest.mark.parametrize(("needs_more", "builds"), [(False, 1), (True, 2)])
def test_lean_headers_are_tried_first_and_the_real_ones_if_those_fail(tmp_path, needs_more, builds):
    """The compiler only lists the headers, since parsing even the lean ones takes seconds."""
    write(tmp_path, {"main.cpp": "#include <torch/types.h>\nauto f = at::empty_like;"})
    includes, read = cpp_extension.include_paths(), []

    def build():
        flags = [f"-isystem{folder}" for folder in includes] + ["-std=c++20", "-M", "-MG"]
        read.append(subprocess.check_output(["c++", *flags, tmp_path / "main.cpp"], text=True))
        if needs_more and "ops/mm.h" not in read[-1]:
            raise RuntimeError("mm is not declared")

    build_lean_first(tmp_path, Path(includes[0]), build)
    assert len(read) == builds and "ops/empty_like.h" in read[0] and "ops/mm.h" not in read[0]
