"""The whole command line, on a real lake, with a script in the place of Ray's workers.

    scripted.write(neg=2.0, abs="incorrect")     # neg takes twice as long, and abs is wrong
    scripted.write(neg=[2.0, "crashed"])         # slow at first, and crashes when measured again
    scripted.write(neg="incorrect after abs")    # wrong once its worker has run abs
    scripted.write(gpus=[1.0, 1.3])              # two GPUs, of which the second is slower
    code, out, err = scripted.sweep("baseline=latest")

The script is a file in the kernel folder, so a commit can change it.
"""

import contextlib
import json
import os
import signal
from collections import defaultdict

from harness.helpers import kernels, suite, vectors
from orchestrator.actors import cluster, pool
from orchestrator.config import MeasureConfig
from orchestrator.lake.reader import Reader
from orchestrator.lake.schema import measurement_table
from orchestrator.lake.store import Store
from orchestrator.records import Environment, Measurement, Status

CASES = vectors("neg", [100, 101]) + vectors("abs", [100, 101])


class ScriptedPool:
    starting = placing = expecting = busy = False
    alive = True

    def __init__(self, demand, engines):
        pass

    def begin(self, stamp, job, engines):
        self.stamp, self.job, self.notes, self.stopped = stamp, job, [], False
        script = next((text for name, text in job.code.files.items() if name.endswith("script.json")), b"{}")
        self.script = json.loads(script)
        versions = dict.fromkeys(("torch", "triton", "driver"), "1")
        self.gpus, self.events, self.ran = self.script.get("gpus", [1.0]), [], defaultdict(set)
        self.environments = [
            Environment("node", "cuda", "digest", versions, {}, self.script.get("gpu", "H100"), f"GPU-{slot}")
            for slot in range(len(self.gpus))
        ]
        for slot in range(len(self.gpus)):
            self.replace(slot)

    def replace(self, slot):
        self.ran[slot].clear()
        self.events.append(pool.Joined(slot, f"node/{slot}", self.environments[slot]))
        self.starting = self.expecting = True

    def send(self, slot, shard):
        rows = [self.measure(case, slot) for case in shard.cases]
        table = measurement_table(rows, self.stamp, self.environments[slot], slot)
        self.events.append(pool.Answered(slot, table, None, True))

    def measure(self, case, slot):
        op = case.op.split(".")[1]
        fate = self.script.get(op, 1.0)
        if isinstance(fate, str) and " after " in fate and fate.split()[-1] not in self.ran[slot]:
            fate = 1.0
        self.ran[slot].add(op)
        if isinstance(fate, list):
            fate = fate[self.job.measure.min_samples > MeasureConfig().min_samples]
        if fate == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
            self.events.clear()
            self.stopped = True
            fate = 1.0
        if isinstance(fate, str):
            status, _, reason = fate.partition(" ")
            return Measurement(case, Status(status), reason or "scripted")
        times = {"reference_us": 100.0 * self.gpus[slot], "candidate_us": 100.0 * self.gpus[slot] * fate}
        return Measurement(case, timer="cupti", speedup=1 / fate, speedup_high=1.005 / fate, **times)

    def poll(self, timeout_s):
        events, self.events, self.starting, self.expecting = self.events, [], False, False
        return [] if self.stopped else events

    def take_ended_groups(self):
        return []

    def end(self):
        pass

    def close(self):
        pass


class Scripted:
    def __init__(self, folder, in_process, monkeypatch):
        self.folder, self.command = folder, in_process
        self.job = *kernels(folder, neg="return -x"), *suite(folder, CASES)
        self.write()
        demand = cluster.ResourceRequest(1, True, None, False, False)
        monkeypatch.setattr(cluster, "connect", lambda *_, **__: contextlib.nullcontext(demand))
        monkeypatch.setattr(pool, "Pool", ScriptedPool)

    def write(self, **script):
        (self.folder / "kernels/script.json").write_text(json.dumps(script))

    def sweep(self, *argv):
        return self.command(*self.job, *argv)

    def runs(self):
        return list(Reader(Store(str(self.folder / "results"))).runs.values())
