"""Traces are recorded here with PyTorch's own tools, and a capture of the same step says what they should give."""

import gzip
import json
import logging
import os
import random
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ExecutionTraceObserver, profile, schedule

import orchestrator
from harness.traces import without_number
from orchestrator import UserError
from tests.suites.test_readers import load


def profiled(step, path, **options):
    with profile(**{"record_shapes": True} | options) as profiler:
        step()
    profiler.export_chrome_trace(str(path))
    return path


def observed(step, path):
    observer = ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    try:
        step()
    finally:
        observer.stop()
        observer.unregister_callback()
    return path


def captured(step, path, on_gpu=False):
    # A capture spells the CPU in another way once any test has used a GPU.
    with mock.patch("torch.cuda.is_initialized", return_value=on_gpu), orchestrator.capture(path):
        step()
    return path


def calls(path):
    found = Counter()
    for case in load(path):
        found[case.op, without_number(case)] += case.calls
    return found


def rows(path):
    return {(case.op, case.args): case.calls for case in load(path)}


def training(model, inputs, autocast=False, device="cpu"):
    model, inputs = model.to(device), inputs.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.125, momentum=0.5, foreach=True)
    labels = torch.zeros(len(inputs), dtype=torch.long, device=device)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = functional.cross_entropy(model(inputs).flatten(1), labels)
        loss.backward()
        optimizer.step()

    step()
    return step


def convolutional(**options):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    return training(nn.Sequential(*layers), torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last), **options)


def transformer(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    return training(nn.Sequential(nn.Embedding(10, 16), layer), torch.randint(10, (2, 5)), **options)


X = torch.randn(4, 8)


def small_step():
    torch.mm(X.relu(), X.t())


SMALL = {
    ("aten.relu.default", "((T([4, 8], f32),), {})"): 1,
    ("aten.mm.default", "((T([4, 8], f32), T([8, 4], f32, stride=(1, 8))), {})"): 1,
}
both_kinds = pytest.mark.parametrize("record", [profiled, observed])


@pytest.fixture
def trace(tmp_path):
    return profiled(small_step, tmp_path / "net.pt.trace.json")


@both_kinds
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model", [convolutional, transformer])
def test_a_trace_of_training_gives_the_cases_and_counts_of_a_capture(tmp_path, record, model, autocast):
    step = model(autocast=autocast)
    assert calls(record(step, tmp_path / "trace.json")) == calls(captured(step, tmp_path / "capture.csv"))


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("model", [convolutional, transformer])
def test_a_trace_on_a_gpu_gives_the_cases_of_a_capture(tmp_path, record, model):
    train, x = model(autocast=True, device="cuda"), X.cuda()

    def step():
        train()
        torch.cat([functional.gelu(x, approximate="tanh"), x.div(x, rounding_mode="floor"), X.exp().cuda()]).cpu()

    traced = calls(record(step, tmp_path / "trace.json"))
    wanted = calls(captured(step, tmp_path / "capture.csv", on_gpu=True))
    assert not traced - wanted
    assert all("empty" in op for op, _ in wanted - traced)


@both_kinds
def test_overloads_and_arguments_are_spelled_as_a_capture_spells_them(tmp_path, record):
    def step():
        with torch.inference_mode():
            functional.linear(X, X).softmax(-1)
        X.add(X, alpha=1), X.add(X, alpha=1.0), torch.add(X, X, out=torch.empty(4, 8)), X.pow(2), torch.pow(2.0, X)
        X.clamp(min=0), X.clamp(max=X), X.sum(), X.sum(0, dtype=torch.float64), X.var(1), X.max(1), X.max(), X.eq(True)
        X.masked_fill(X > 0, -torch.inf), torch.arange(2, 9), torch.full((2,), 0.5), torch.zeros_like(X), X.view(32)
        X.view(1, 2, 4, 4).contiguous(memory_format=torch.channels_last), torch.stack([X, X], 1)
        X.roll((1, 2), (0, 1)), X.max(X), functional.interpolate(X[None], 16), X.to(X.device, torch.half)
        for dtype in (torch.uint8, torch.int16, torch.int32, torch.bool, torch.float8_e4m3fn, torch.uint32):
            X.to(dtype).clone()

    assert rows(record(step, tmp_path / "trace.json")) == rows(captured(step, tmp_path / "capture.csv"))


def lacking_step(index=torch.tensor([0, 1])):  # noqa: B008
    functional.gelu(X, approximate="tanh"), X.div(X, rounding_mode="floor"), X[:, index], torch.cat([X] * 31)
    X[:, 1:].neg()


def test_an_execution_trace_has_strings_indices_long_lists_and_offsets(tmp_path, caplog):
    assert rows(observed(lacking_step, tmp_path / "et.json")) == rows(captured(lacking_step, tmp_path / "capture.csv"))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_what_a_profiler_trace_lacks_is_said(tmp_path, caplog):
    found = rows(profiled(lambda: (lacking_step(), X * 0.25), tmp_path / "trace.json"))
    assert {op for op, _ in found} == {"aten.gelu.default", "aten.neg.default", "aten.mul.Tensor"}
    for said in (
        "1 call of aten.gelu.default, a profiler trace omits strings, so approximate is taken to be 'none'",
        "left out 1 call of aten.div.Tensor_mode: a profiler trace omits strings, such as rounding_mode",
        "left out 1 call of aten.index.Tensor: a profiler trace omits lists of indices",
        "left out 1 call of aten.cat.default: a profiler trace omits lists of more than 30",
        "1 call of aten.mul.Tensor, no trace has the number",
    ):
        assert said in caplog.text


def test_floats_that_an_execution_trace_rounded_are_warned_of(tmp_path, caplog):
    load(observed(lambda: functional.layer_norm(X, [8], eps=1e-12), tmp_path / "et.json"))
    assert "native_layer_norm.default, an execution trace rounds floats" in caplog.text


def test_a_custom_operator_needs_its_schema(tmp_path, caplog):
    with torch.library._scoped_library("traced", "DEF") as library:
        library.define("twice(Tensor x, *, int n=1) -> Tensor")
        library.impl("twice", lambda x, n=1: x.neg(), "CPU")
        paths = [one(lambda: torch.ops.traced.twice(X, n=2), tmp_path / one.__name__) for one in (profiled, observed)]
    assert rows(paths[1]) == {("traced.twice.default", "((T([4, 8], f32),), {'n': 2})"): 1}
    assert rows(paths[0]) == {("aten.neg.default", "((T([4, 8], f32),), {})"): 1}
    assert "left out 1 call of traced.twice" in caplog.text


def test_kernels_tell_the_device_and_the_strings_of_a_profiler_trace(tmp_path, caplog):
    def step():
        functional.gelu(X, approximate="tanh"), X.exp(), X.clone().copy_(X)

    path = profiled(step, tmp_path / "trace.json")
    document = json.loads(path.read_text())
    ids = {event["name"]: event.get("args", {}).get("External id") for event in document["traceEvents"]}
    gelu = "at::native::GeluCUDAKernelImpl(at::TensorIteratorBase&, at::native::GeluType)::{lambda()#1}::operator()"
    launches = [(gelu, ids["aten::gelu"]), ("Memcpy HtoD", ids["aten::copy_"]), ("triton_poi_fused", 0), ("other", 0)]
    document["traceEvents"] += [{"cat": "kernel", "name": k, "dur": 1, "args": {"External id": n}} for k, n in launches]
    path.write_text(json.dumps(document))
    assert rows(path) == {("aten.gelu.default", "((T([4, 8], f32),), {'approximate': 'tanh'})"): 1}
    assert "left out 3 calls" in caplog.text and "25.0% of its GPU time" in caplog.text


@pytest.mark.parametrize("kind", ["trace.json", "et.json"])
@pytest.mark.parametrize(("uneven", "count"), [(False, 1), (True, 3)])
def test_counts_are_of_one_step_unless_the_steps_differ(tmp_path, caplog, kind, uneven, count):
    observer = ExecutionTraceObserver().register_callback(str(tmp_path / "et.json"))
    steps = schedule(wait=0, warmup=1, active=3, repeat=1)
    with profile(record_shapes=True, schedule=steps, execution_trace_observer=observer) as profiler:
        for number in range(4):
            small_step()
            if uneven and number == 2:
                X.neg()
            profiler.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert {rows(tmp_path / kind)[call] for call in SMALL} == {count}
    assert ("3 steps differ" in caplog.text) == uneven


def test_a_folder_of_ranks_is_read_whatever_the_files_are_called(trace, tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    (folder / "rank0.17.pt.trace.json.gz").write_bytes(gzip.compress(trace.read_bytes()))
    (folder / "rank1").write_bytes(b"\xef\xbb\xbf" + trace.read_bytes())
    (folder / "notes.gz").write_bytes(gzip.compress(b"no trace"))
    assert [(case.models, case.calls) for case in load(folder)] == [(("rank0.17", "rank1"), 2)] * 2


def test_a_trace_is_read_from_a_pipe(trace, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(trace.read_bytes())], daemon=True).start()
    assert rows(pipe) == SMALL


def test_the_order_of_events_does_not_matter(tmp_path):
    path = profiled(transformer(), tmp_path / "trace.json", with_stack=True, profile_memory=True)
    before, document = rows(path), json.loads(path.read_text())
    random.Random(0).shuffle(document["traceEvents"])
    path.write_text(json.dumps(document, sort_keys=True))
    assert rows(path) == before


def test_a_trace_may_be_larger_than_any_other_suite(trace, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.suites.formats.limits.MAX_BYTES", 3000)
    assert trace.stat().st_size > 3000 and rows(trace) == SMALL
    (tmp_path / "rows.csv").write_text("op,args\n" + 'relu,"((T([1], f32),), {})"\n' * 200)
    with pytest.raises(UserError, match="past the limit"):
        load(tmp_path / "rows.csv")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: gzip.compress(data)[:-20], "cut short"),
        (lambda data: data.replace(b'"dur"', b'"dur": null, "was"'), r"event \d+: it is not an event"),
        (lambda data: data.replace(b"cpu_op", b"other"), "ProfilerActivity.CPU"),
        (lambda data: b'{"traceEvents": [' + b"[" * 10**6, "nests too deeply"),
        (lambda data: gzip.compress(b'{"traceEvents": ["' + b"a" * (17 << 20)), "past the limit of 16 MB"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(trace, damage, said):
    trace.write_bytes(damage(trace.read_bytes()))
    with pytest.raises(UserError, match=said):
        load(trace)


def test_a_trace_without_shapes_names_the_setting(tmp_path):
    with pytest.raises(UserError, match="record_shapes=True"):
        load(profiled(small_step, tmp_path / "trace.json", record_shapes=False))
