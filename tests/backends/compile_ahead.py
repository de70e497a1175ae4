"""Compiles the built-in kernels for a GPU that is not there: `python compile_ahead.py 80 < cases.json`.

The real launch code runs on blank tensors, so each build has the constants and alignment hints of a real
launch. Every launch goes through Triton's front end, which refuses much that the interpreter takes. The slow rest of
the compiler is for enough of them to have every line. Prints, as JSON, the shared memory that each kernel needs.
"""

import inspect
import json
import re
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator

from orchestrator.backends.triton import TritonBackend
from orchestrator.backends.triton.launch.driver_launch import _parameters
from orchestrator.backends.triton.launch.plan import Pointer, make_plan
from orchestrator.engine.inputs.prepare import prepare
from orchestrator.errors import Unsupported
from orchestrator.notation import TensorSpec
from orchestrator.operators.specs import torch_value
from orchestrator.platform import triton_compat
from orchestrator.records import Case
from tests.backends.quick_builds import build_quickly

COMPILE, CONTEXT = triton.compiler.compile, ir.context()
MULTIPROCESSORS = {80: 108, 90: 132}  # Of an A100, and of an H100 SXM.


def blank(spec):
    storage = torch.empty(spec.offset + spec.span, dtype=torch_value(spec.dtype))
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def assert_parameters_are_the_kernels(launch):
    """What a launch without Triton would pass, against what the assembly declares, or else the front end."""
    compiled = launch.build
    if "ptx" in compiled.asm:
        header = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
        declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z]\d+( \.ptr)?", header)[:-2]
        boxes = triton_compat.facts_of(compiled).boxes
    else:
        header = re.search(r"tt\.func public.*", compiled.asm["source"])[0]
        declared = re.findall(r"%[^\s:]+: (!tt\.ptr)?", header)
        boxes = ()
    passed = _parameters(tuple(compiled.src.signature.values()), launch.arguments, iter(boxes))
    assert [bool(pointer) for pointer in declared] == [isinstance(one, Pointer) for one in passed]


class Translation:
    """What Triton's front end made of a launch, and the lines of source that it went through."""

    def __init__(self, src, target, options):
        self.src, self._target, self._options, self.lines = src, target, options, set()
        backend, visit = triton.compiler.make_backend(target), CodeGenerator.visit
        options = backend.parse_options(options)
        backend.load_dialects(CONTEXT)

        def noting_visit(generator, node):
            self.lines.add((generator.file_name, generator.begin_line + getattr(node, "lineno", 1)))
            return visit(generator, node)

        with mock.patch.object(CodeGenerator, "visit", noting_visit):
            self._module = src.make_ir(
                target, options, backend.get_codegen_implementation(options), backend.get_module_map(), CONTEXT
            )
        self.asm = {"source": str(self._module)}
        self.waits_if_it_starts_early = not options.launch_pdl or re.search(r"grid_?dep\w+[._]wait", self.asm["source"])

    def finish(self):
        """Runs the rest of the compiler. This then stands for the build."""
        self.src.make_ir = lambda *_: self._module
        build = COMPILE(self.src, target=self._target, options=self._options)
        self.asm, self.metadata = build.asm, build.metadata


def races_on_registers(ttgir):
    """Triton 3.6 refills the registers of a product's left factor while an earlier product may still read them."""
    return re.search(r"warp_group_dot .* : tensor<", ttgir) and re.search(
        r"warp_group_dot_wait .*pendings = [1-9]", ttgir
    )


def worth_finishing(translations):
    """Each matrix product, whose tiles fill shared memory, and then as few others as have every line between them."""
    chosen = [one for one in translations if "tt.dot" in one.asm["source"]]
    missing = {line for one in translations for line in one.lines}.difference(*(one.lines for one in chosen))
    while missing:
        # The rarest line leaves the least choice, and what comes with it need not be built again.
        counts = Counter(line for one in translations for line in one.lines & missing)
        rarest = min(sorted(missing), key=counts.get)
        chosen.append(
            max((one for one in translations if rarest in one.lines), key=lambda one: len(one.lines & missing))
        )
        missing -= chosen[-1].lines
    return chosen


def launches_of(op, args):
    def translate(launch):
        return launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)

    call = prepare(Case("", op, args, ""), torch.device("meta")).call.map(TensorSpec, blank)
    try:
        return make_plan(TritonBackend().kernel(call.op).__wrapped__, call.args, call.kwargs, translate).launches
    except Unsupported:
        return []
    except triton.CompilationError as error:
        sys.exit(f"{op} {args}: {error} {error.__cause__ or ''}")


def pretend_to_have(capability):
    """The tiles depend on the number of multiprocessors too."""
    for name, module in list(sys.modules.items()):
        if name.startswith("orchestrator.backends.triton.") and hasattr(module, "multiprocessors"):
            module.multiprocessors = lambda device: MULTIPROCESSORS[capability]
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )


def main(capability):
    pretend_to_have(capability)
    triton.compiler.compile = Translation
    ir.load_dialects(CONTEXT)
    launches = [launch for op, args in json.load(sys.stdin) for launch in launches_of(op, args)]

    shared = {}
    for build in worth_finishing(list(dict.fromkeys(launch.build for launch in launches))):
        build.finish()
        assert build.asm["cubin"] and f"sm_{capability}" in build.asm["ptx"]
        assert not races_on_registers(build.asm["ttgir"]), build.src.fn
        name = f"{build.src.fn.fn.__module__}.{build.src.fn.fn.__name__}"
        shared[name] = max(shared.get(name, 0), build.metadata.shared)
    for launch in launches:
        assert_parameters_are_the_kernels(launch)
        assert launch.build.waits_if_it_starts_early
    launched = {
        f"{module}.{name}"
        for module in list(sys.modules)
        if module.startswith("orchestrator.backends.triton.") and ".fused" not in module
        for name in re.findall(r"\benqueue\(\s*(_[a-z_]+),", inspect.getsource(sys.modules[module]))
    }
    print(json.dumps({"shared": shared, "launched_in_source": sorted(launched)}))


if __name__ == "__main__":
    build_quickly()
    main(int(sys.argv[1]))
