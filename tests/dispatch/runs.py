"""Runs whose times are made up, so that which kernel wins is known."""

import json
from dataclasses import asdict

import torch

from harness.lakes import Synthetic
from orchestrator import suites
from orchestrator.backends.loading.source_bundle import collect_sources
from orchestrator.config import Config, OperatorsConfig, SuiteConfig
from orchestrator.dispatch import apply
from orchestrator.lake import trust
from tests.backends.folders import TARGET, write

X = "T([4, 6], f32)"
# These are wrong on purpose, so that a result shows which code ran.
MARKED = {"relu": "return torch.full_like(args[0], MARK)", "mul__Tensor": "return torch.full_like(args[0], MARK)"}
HONEST = {
    "relu": "return args[0].clamp_min(0)",
    "threshold_backward": "return torch.where(args[1] <= args[2], 0, args[0])",
    "addmm": "return args[1] @ args[2] + args[0]",
    "mm": "return torch.mm(*args)",
}
# As a GPU kernel does, these see only an address and strides, and none of a tensor's lazy bits.
RAW_MEMORY = """
import torch

def raw(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage(), *layout)

def store(tensor, values):
    values = values.expand(tensor.shape)
    for row, value in zip(raw(tensor), values) if tensor.dim() else [(raw(tensor), values)]:
        row.copy_(value.clone())
    return tensor
"""


class Runs:
    def __init__(self, folder, device):
        self.folder, self.lake, self.device = folder, Synthetic(folder / "lake"), device
        self.gpu_name = torch.cuda.get_device_name() if device == "cuda" else None

    def add(self, cases, kernels=MARKED, mark=7, change=None, backend=None, files=None, **start):
        root = self.folder / f"kernels{self.lake.count}"
        write(root, {"raw_memory.py": RAW_MEMORY} | (files or {}))
        for name, body in kernels.items():
            text = f"import torch, orchestrator\nfrom raw_memory import *\nMARK = {mark}\n"
            text += f"def {name}_kernel_impl(*args, **kwargs):\n    {body}\n"
            write(root, {f"{name}/{name}_implementation_v1.py": text})
        backend = (
            {"_target_": "orchestrator.backends.triton.TritonBackend"}
            if backend
            else {"_target_": TARGET, "path": str(root)}
        )
        times = {"reference_us": 200.0, "candidate_us": 100.0, "reference_call_us": 200.0, "timer": "burst"}
        times |= {"reference_host_us": 10.0, "candidate_host_us": 10.0, "status": "passed", "flags": []}
        times |= {"capturable": True, "repeatable": True}
        rows = [
            {"case_id": one.id, "op": one.op, "args": one.args, "family": one.family, "models": ["m"], "calls": 1}
            | times
            for one in cases
        ]
        start = {
            "gpu_name": self.gpu_name,
            "backend_digest": collect_sources(backend, []).load_in_place().digest(),
        } | start
        config = asdict(Config(backend=backend, suite=SuiteConfig("file")))
        trust.remember(config)
        return self.lake.add(
            rows,
            change,
            noise=0,
            config=json.dumps(config),
            **start,
        )

    def apply(self, *names, **options):
        return apply(*names, lake=self.lake.path, **options)

    def ones(self, *shape, **options):
        return torch.ones(shape or (4, 6), device=self.device, **options)


def first(tensor):
    return tensor.flatten()[0].item()


def cases_in(path):
    return suites.load(SuiteConfig("file", str(path)), OperatorsConfig()).cases
