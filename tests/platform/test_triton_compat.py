"""Each private name of Triton that we use is still there. After an upgrade, a failure here names the one that moved.

That the launcher still takes what plans give it is tested on a stub driver, in tests/backends/test_launching.py.
"""

import ast
import functools
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from harness.helpers import ROOT, case, measure
from orchestrator.actors import readiness
from orchestrator.backends.triton.launch.driver_launch import driver_launch
from orchestrator.backends.triton.launch.plan import Launch
from orchestrator.config import MeasureConfig
from orchestrator.engine.runner import CaseRunner
from orchestrator.errors import UserError
from orchestrator.platform import triton_compat
from orchestrator.platform.environment import TARGET_VARIABLE
from orchestrator.platform.findings import Severity

X = "T([8], f32)"
INTERPRETER = triton_compat.INTERPRETER

# What can be looked up without a build, by the module or object that has it.
NAMES = {
    "triton.knobs:runtime": "interpret launch_enter_hook.add launch_enter_hook.calls launch_exit_hook.calls",
    "triton.knobs:runtime_knobs": "launch_enter_hook launch_exit_hook",
    "triton.runtime": "driver.set_active Autotuner.run Autotuner._bench Autotuner.prune_configs Config.all_kwargs",
    "triton.runtime.jit": "JITFunction.run JITFunction.warmup KernelInterface.__getitem__ ConstexprFunction",
    "triton.runtime.cache": "triton_key get_cache_manager FileCacheManager.get_file FileCacheManager.put",
    "triton.backends.compiler": "GPUTarget",
    "triton.backends.nvidia.driver": "CudaDriver.get_current_target",
    "triton.compiler": "compile ASTSource.hash CompiledKernel.run",
    "triton.language.core": "is_builtin tensor block_type tuple float32.scalar.name float32.is_bf16",
    INTERPRETER: "InterpreterError TensorHandle ReduceScanOpInterface.apply tl _get_np_dtype _patch_builtin _patch_lang"
    " InterpretedFunction.run np TritonSemantic.binary_op_type_checking_impl TritonSemantic.tensor"
    " interpreter_builder.options.debug interpreter_builder.options.sanitize_overflow",
    f"{INTERPRETER}:InterpreterBuilder": "set_grid_dim binary_op cast_impl create_masked_load create_masked_store"
    f" {triton_compat.interpreter._ARITHMETIC}",
}
# What only an instance has, or only a message says, by the file of Triton that spells it.
WORDS = {
    "compiler/compiler.py": ["self.function", "self.packed_metadata", "self.metadata", "self.src", "self.signature"],
    "compiler/errors.py": ["self.src", "self.node", "self.error_message"],
    "knobs.py": [TARGET_VARIABLE],
    "language/core.py": ["__triton_builtin__", triton_compat.NEEDS_NEWER_GPU[0]],
    "backends/nvidia/compiler.py": [
        *("num_warps", "num_ctas", "launch_pdl", "launch_cooperative_grid", '"shared"'),
        *('"global_scratch_size"', '"profile_scratch_size"', '"tensordesc_meta"'),
    ],
    "backends/nvidia/driver.py": ['"block_size"', '"swizzle"'],
    f"runtime/{triton_compat.AUTOTUNER_FILE}": ["self.nargs", "self.arg_names", "self.fn", "self._bench("],
    "runtime/jit.py": ["self.arg_names", "self.fn"],
    "runtime/driver.py": ["def active(", triton_compat.NO_DRIVER.removeprefix("0")],
    "runtime/interpreter.py": ["= _patch_lang(", " _patch_builtin(", "self.kwargs", triton_compat.NOT_INTERPRETED[0]],
}

PUBLIC = re.compile(
    r"triton(\.(jit|constexpr_function|cdiv|next_power_of_2|autotune|py|cudagraphs|__version__"
    r"|tools\.tensor_descriptor(\.TensorDescriptor)?|language(\.(?!core|semantic|_)\w+)*))?"
)
PRIVATE_ATTRIBUTE = re.compile(
    r"\btl\.(core|semantic|_)|Interpreter(Builder|Error)|KernelInterface|JITFunction|\bAutotuner\b"
    r"|\.(arg_names|warmup|packed_metadata)\b|\bcompiled\.(run|function|metadata|src|asm)\b"
)


@triton.jit
def negate(out, x, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, -tl.load(x + index))


def honest(x):
    out = torch.empty_like(x)
    negate[(1,)](out, x, 8)
    return out


def private_names_in(source):
    imported = [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "triton"
        for alias in node.names
    ]
    spelled = re.findall(r"(?<![\w./-])triton(?:\.\w+)+", source)
    private = [name for name in (*imported, *spelled) if not PUBLIC.fullmatch(name)]
    return private + [found[0] for found in PRIVATE_ATTRIBUTE.finditer(source)]


def test_no_other_module_uses_a_private_name_of_triton():
    files = [file for file in (ROOT / "orchestrator").rglob("*.py") if file.parent.name != "triton_compat"]
    assert [f"{file.name}: {name}" for file in files for name in private_names_in(file.read_text())] == []


@pytest.mark.parametrize(
    "line", ["from triton import knobs", "import triton.compiler", "get('triton.runtime.jit')", "tl.core.x", "k.warmup"]
)
def test_a_private_name_is_noticed_however_it_is_reached(line):
    assert private_names_in(line)


def test_importing_it_imports_neither_triton_nor_torch():
    script = f"import sys, {triton_compat.__name__}; assert not {{'triton', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner in NAMES for name in NAMES[owner].split()])
def test_the_name_exists(owner, name):
    functools.reduce(getattr, name.split("."), pkgutil.resolve_name(owner))


@pytest.mark.parametrize(("file", "word"), [(file, word) for file in WORDS for word in WORDS[file]])
def test_tritons_source_still_says(file, word):
    is_there = word in (Path(triton.__file__).parent / file).read_text()
    assert is_there


def test_the_interpreter_has_its_mask_where_the_bounds_check_reads_it():
    builder = pkgutil.resolve_name(f"{INTERPRETER}:InterpreterBuilder")
    load, store = (
        list(inspect.signature(f).parameters) for f in (builder.create_masked_load, builder.create_masked_store)
    )
    assert (load[1:3], store[1:4]) == (["ptrs", "mask"], ["ptrs", "value", "mask"])


def test_a_kernel_is_known_and_named_through_its_autotuner():
    tuned = triton.autotune([triton.Config({"BLOCK": 8})], key=[])(negate)
    assert [triton_compat.is_kernel(value) for value in (negate, tuned, honest)] == [True, True, False]
    assert (triton_compat.kernel_name(tuned), triton_compat.parameter_names(negate)) == (
        "negate",
        ["out", "x", "BLOCK"],
    )
    assert isinstance(tuned, triton_compat.kernel_base_class())


def test_a_plan_steps_aside_for_a_hook_a_mode_or_another_gpu():
    must_step_aside = triton_compat.step_aside_test(lambda: 0, lambda: 3, 3)
    assert not must_step_aside()
    triton.knobs.runtime.launch_exit_hook.add(print)
    try:
        assert must_step_aside()
    finally:
        triton.knobs.runtime.launch_exit_hook.remove(print)
    assert triton_compat.step_aside_test(lambda: 1, lambda: 3, 3)()
    assert triton_compat.step_aside_test(lambda: 0, lambda: 2, 3)()


@pytest.mark.parametrize("name", ["InterpreterBuilder", "ReduceScanOpInterface"])
def test_a_name_that_the_interpreter_lost_is_the_checkers_failure(monkeypatch, name):
    monkeypatch.delattr(pkgutil.resolve_name(INTERPRETER), name)
    row = measure("neg", X, honest)
    assert (row.status, name in row.reason, "Triton has moved" in row.reason) == ("check_failed", True, True)


def test_an_interpreter_that_moved_is_the_checkers_failure(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton_compat.interpreter, "INTERPRETER", "not imported yet")
    monkeypatch.setitem(sys.modules, INTERPRETER, None)
    row = measure("neg", X, torch.neg)
    assert (row.status, INTERPRETER in row.reason) == ("check_failed", True)


def test_a_name_that_a_planned_launch_lost_is_the_checkers_failure():
    build = object.__new__(triton.compiler.CompiledKernel)  # It has none of its attributes.
    row = measure("neg", X, lambda x: driver_launch(Launch(build, (1,), (), False), 0))
    assert (row.status, "no attribute 'metadata'" in row.reason) == ("check_failed", True)


def test_a_name_that_moved_is_not_blamed_on_an_import(monkeypatch):
    monkeypatch.delattr(triton, "knobs")
    backend = SimpleNamespace(kernel=lambda op: triton_compat.is_interpreting(), digest=str)
    row = CaseRunner(lambda: backend, "cpu", MeasureConfig(timing=False)).measure(case("neg", X))
    assert (row.status, "knobs" in row.reason) == ("check_failed", True)
    with pytest.raises(UserError, match=r"Triton has moved .*knobs"):
        CaseRunner(triton_compat.is_interpreting, "cpu", MeasureConfig(timing=False))


def test_a_name_that_moved_is_not_blamed_on_the_c_compiler(monkeypatch):
    monkeypatch.delattr(triton.runtime, "driver")
    finding = readiness.compiler("cuda")
    assert (finding.level, "Triton has moved" in finding.found) == (Severity.FAULT, True)


@pytest.mark.parametrize("kernel", [lambda x: triton.runtime.no_such_name, lambda x: triton_compat.parameter_names(x)])
def test_a_kernels_own_wrong_name_is_still_its_error(kernel):
    assert measure("neg", X, kernel).status == "error"


def test_the_checkers_hooks_are_guarded_against_a_kernel():
    row = measure("neg", X, lambda x: setattr(triton_compat, "watching_accesses", print) or -x)
    assert (row.status, "watching_accesses" in row.reason) == ("incorrect", True)
