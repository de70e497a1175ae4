"""Compiles the built-in kernels for a GPU that is not there: `python compile_ahead.py 80 < cases.json`.

The real launch code runs on blank tensors, so each build has the constants and alignment hints of a real
launch. Every launch goes through Triton's front end, which refuses much that the interpreter takes. The slow rest of
the compiler is for those that add something to the builds before them. Prints, as JSON, the shared memory that each
kernel needs.
"""

import gc
import inspect
import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator

from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.driver_launch import _parameters, driver_launch
from orchestrator.backends.triton.plan import Pointer, make_plan
from orchestrator.backends.triton.replay import Launcher
from orchestrator.errors import Unsupported
from orchestrator.inputs.prepare import prepare, torch_value
from orchestrator.notation import TensorSpec
from orchestrator.records import Case


def blank(spec):
    storage = torch.empty(spec.offset + spec.span, dtype=torch_value(spec.dtype))
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def assert_parameters_are_the_kernels(launch):
    """What a launch without Triton would pass, against what the assembly declares, or else the front end."""
    compiled = launch.build.compiled
    if "ptx" in compiled.asm:
        header = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
        declared = re.findall(r"\.param \.[a-z]\d+( \.ptr)?", header)[:-2]
        passed = driver_launch(launch).parameters[:-2]
    else:
        header = re.search(r"tt\.func public.*", compiled.asm["source"])[0]
        declared = re.findall(r"%[^\s:]+: (!tt\.ptr)?", header)
        passed = _parameters(tuple(compiled.src.signature.values()), launch.arguments)
    assert [bool(pointer) for pointer in declared] == [isinstance(one, Pointer) for one in passed]


def translate(src, target, options):
    """The front end's output, and the lines of source that it went through."""
    backend, context, lines, visit = triton.compiler.make_backend(target), ir.context(), set(), CodeGenerator.visit
    options = backend.parse_options(options)
    ir.load_dialects(context), backend.load_dialects(context)

    def noting_visit(generator, node):
        lines.add((generator.file_name, generator.begin_line + getattr(node, "lineno", 1)))
        return visit(generator, node)

    with mock.patch.object(CodeGenerator, "visit", noting_visit):
        module = src.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    return module, lines


def build_only_what_is_new():
    """That is a line of a kernel that no build has had yet, or a matrix product, whose tiles fill shared memory."""
    compile_fully, built = triton.compiler.compile, set()

    def compile_if_new(src, target, options):
        module, lines = translate(src, target, options)
        if lines <= built and "tt.dot" not in (source := str(module)):
            return SimpleNamespace(src=src, asm={"source": source})
        built.update(lines)
        src.make_ir = lambda *_: module
        return compile_fully(src, target=target, options=options)

    triton.compiler.compile = compile_if_new


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    build_only_what_is_new()
    shared = {}

    def build(launch):
        compiled = launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)
        if "ptx" in compiled.asm:
            assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
            name = f"{launch.kernel.fn.__module__}.{launch.kernel.fn.__name__}"
            shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
        return Launcher(None, (), compiled)

    gc.freeze()  # the compiler makes much garbage, and each collection would walk all of PyTorch
    gc.set_threshold(50_000)
    for op, args in json.load(sys.stdin):
        call = prepare(Case("", op, args, ""), torch.device("meta")).call.map(TensorSpec, blank)
        try:
            plan = make_plan(TritonBackend().kernel(call.op).__wrapped__, call.args, call.kwargs, build)
            for launch in plan.launches:
                assert_parameters_are_the_kernels(launch)
        except Unsupported:
            continue
        except triton.CompilationError as error:
            sys.exit(f"{op} {args}: {error} {error.__cause__ or ''}")
    launched = {
        f"{module}.{name}"
        for module in list(sys.modules)
        if module.startswith("orchestrator.backends.triton.") and ".fused" not in module
        for name in re.findall(r"\benqueue\(\s*(_[a-z_]+),", inspect.getsource(sys.modules[module]))
    }
    print(json.dumps({"shared": shared, "launched_in_source": sorted(launched)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
