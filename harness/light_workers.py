"""Real engine processes without PyTorch, for tests of the pool, the scheduler and the lake, which start dozens of them.

Their fork server starts at once. Only the runner is a stand-in. It has `neg`, `abs` and `clone`, on vectors,
through REFERENCES, which a plugin may change. A kernel can read HERE, and say through MEMORY that it was short of
memory. `python -m harness.light_workers ARGS` is the command line with them.
"""

import importlib
import socket
import sys
from types import ModuleType, SimpleNamespace

import psutil

from orchestrator.actors import engine_process, fork_server
from orchestrator.platform.gpu_lease import LEASE, Access
from orchestrator.records import Environment, Measurement, Side, Status

REFERENCES = {
    "aten.neg.default": lambda x: -x,
    "aten.abs.default": lambda x: x.abs(),
    "aten.clone.default": lambda x: x,
}
HERE = SimpleNamespace(place=None, folder=None)  # Of this engine process.
_ROUNDS = 4


class LightMemory:
    alone = short = False

    def begin(self, alone):
        self.alone, self.short = alone, False

    def end(self):
        return self.short

    def release(self):
        pass


MEMORY = LightMemory()


class LightProcess(engine_process.EngineProcess):
    def __init__(self, start):
        HERE.place, HERE.folder = start.place, start.folder
        super().__init__(start)


class Vector(int):
    """All of its elements are -1, and its value is their sum."""

    def numel(self):
        return -self

    def abs(self):
        return -self

    def clone(self):
        return self


def _operand(case):
    return Vector(-int(case.args.split("[")[1].split("]")[0]))


class LightRunner:
    def __init__(self, load_backend, device, config, seed, memory_share, announce):
        self.backend, self._device, self._announce, self._kernels = load_backend(), device, announce, {}
        announce(Side.REFERENCE)

    def queue_calls(self, queues):
        """Its calls are on the host, so there is nothing to queue."""

    def environment(self):
        versions = dict.fromkeys(["orchestrator", "python", "torch", "triton", "cudnn", "driver"])
        return Environment(socket.gethostname(), self._device, self.backend.digest(), versions, {})

    def measure(self, case):
        self._announce(Side.REFERENCE)
        if case.op not in self._kernels:
            self._kernels[case.op] = self.backend.kernel(case.op)
        if not (kernel := self._kernels[case.op]):
            return Measurement(case, Status.UNSUPPORTED, "no kernel")
        x = _operand(case)
        for _ in range(_ROUNDS):
            self._announce(Side.REFERENCE)
            expected = REFERENCES[case.op](x)
            self._announce(Side.CANDIDATE)
            with LEASE.hold(Access.EXCLUSIVE):
                if kernel(x) != expected:
                    return Measurement(case, Status.INCORRECT, "wrong")
        return Measurement(case, Status.PASSED)

    def measure_eager(self, case):
        for _ in range(_ROUNDS):
            self._announce(Side.REFERENCE)
            REFERENCES[case.op](_operand(case))
        return Measurement(case, Status.PASSED)

    def held_bytes(self):
        return psutil.Process().memory_info().rss


def preload(device):
    """This and `serve` stand in for those of `engine_process`."""
    engine_process.readiness.self_test = lambda *_: None
    engine_process.EngineProcess = LightProcess
    sys.modules["orchestrator.engine.runner"] = SimpleNamespace(CaseRunner=LightRunner)
    sys.modules["orchestrator.engine.checking.guard"] = SimpleNamespace(Hooks=lambda announce: announce)
    sys.modules["orchestrator.engine.checking.verdict"] = SimpleNamespace(ProcessDamaged=SystemError)
    sys.modules["orchestrator.engine.sharing"] = SimpleNamespace(
        join_lease=lambda folder, device, report, has_neighbours: LEASE.join(folder, lambda: None, report),
        MemoryShare=lambda runner, has_neighbours: MEMORY,
    )
    sys.modules["torch"] = ModuleType("torch")
    import hydra.utils  # noqa: F401


serve = engine_process.serve


def lighten(setattr=setattr):
    """Makes this process's sweeps use light engine processes, and shortens the lake's waits."""
    from orchestrator.actors.cluster import import_offline_ray

    import_offline_ray()
    from orchestrator.actors import pool, worker
    from orchestrator.lake import writer
    from orchestrator.workflows import sweep

    class Worker(worker.Worker):
        def place(self, *arguments):
            importlib.import_module("orchestrator.actors.fork_server").ENGINE = "harness.light_workers"
            return super().place(*arguments)

    setattr(pool, "Worker", Worker)
    setattr(fork_server, "ENGINE", "harness.light_workers")
    setattr(sweep, "WITHHOLD_S", 2.0)
    setattr(writer, "FLUSH_S", 0.3)
    setattr(writer, "RETRY_DELAYS_S", (0.1, 0.2))


class _NoPandas:
    """Arrow imports it if it can, which would take a third of a light worker's start."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "pandas":
            raise ModuleNotFoundError(name)


if __name__ == "__main__":
    from harness import light_workers
    from orchestrator.cli import main
    from orchestrator.workflows.stopping import run_as_process

    sys.meta_path.insert(0, _NoPandas)
    light_workers.lighten()
    sys.exit(run_as_process(lambda: main(sys.argv[1:])))
