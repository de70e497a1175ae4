"""A worker stays on the cores of its GPU's NUMA node. The node has eight GPUs and 128 cores, on two sockets."""

import os

import psutil
import pytest

from orchestrator.platform import cores, numa
from tests.platform.stand_ins import FakeGpu, install

SOCKETS = 2**64 - 1, (2**64 - 1) << 64


@pytest.mark.parametrize(
    ("gpu", "allowed", "pinned"),
    [
        (0, range(128), range(64)),
        (7, range(128), range(64, 128)),
        (7, range(56, 72), range(64, 72)),
        (7, range(56, 66), range(56, 66)),  # Four workers would share two cores.
        (7, range(16), range(16)),
    ],
)
def test_every_thread_is_pinned_where_there_is_room(monkeypatch, gpu, allowed, pinned):
    gpus = install(monkeypatch, [FakeGpu(cores=SOCKETS[number // 4]) for number in range(8)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus[gpu].uuid)
    by_thread = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: by_thread.get(thread or os.getpid(), set(allowed)))
    monkeypatch.setattr(os, "sched_setaffinity", by_thread.__setitem__)
    monkeypatch.setattr(cores, "_before_pinning", set())
    monkeypatch.setattr(cores, "_quotas", list)

    numa.stay_near_gpu()

    assert all(os.sched_getaffinity(thread.id) == set(pinned) for thread in psutil.Process().threads())
    assert cores.usable_cores() == len(allowed)
