"""One round of chaos: disturbs a sweep on simulated GPUs, stops it, resumes it, and audits what it left."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

import psutil

from harness.helpers import kernels, rows, start, suite, vectors, wait_until
from harness.nodes import nodes

LIMIT_S = 15
SIZES = range(100, 160)
OPS = ("abs", "clone", "neg")  # In the order in which they run.
UPSETS = ("SIGKILL", "SIGTERM", "SIGSTOP")  # Each goes to one worker.
# How the first sitting ends: the signal, who gets it, and the exit code that must follow.
ENDINGS = {
    "Ctrl-C": (signal.SIGINT, "group", 130),
    "SIGTERM": (signal.SIGTERM, "driver", 130),
    "timeout": (signal.SIGTERM, "group", 130),
    "scancel": (signal.SIGTERM, "everybody", 130),
    "hang-up": (signal.SIGHUP, "group", 130),
    "SIGKILL": (signal.SIGKILL, "driver", -signal.SIGKILL),
    "dead GCS": (signal.SIGKILL, "gcs_server", 3),
    "frozen GCS": (signal.SIGSTOP, "gcs_server", 3),
    "dead raylet": (signal.SIGKILL, "raylet", 3),
}


@dataclass(frozen=True)
class Script:
    ending: str
    attached: bool  # To a cluster of two nodes. Otherwise Ray is embedded.
    upsets: tuple[str, ...] = ()  # Any of UPSETS, or "node".
    kernels: str = "honest"  # Or "guilty", with one case that crashes and one that is wrong, or "flaky".
    closed_pipes: bool = False  # Nobody reads the first sitting's output.
    seed: int = 0
    gpus: int = 4

    @classmethod
    def drawn(cls, seed):
        """Eighteen seeds in a row have each ending, both embedded and attached."""
        chance, attached = random.Random(seed), bool(seed % 2)
        upsets = chance.choices(UPSETS, k=chance.randint(1, 3)) + ["node"] * (attached and chance.random() < 0.7)
        chance.shuffle(upsets)
        guilt = chance.choice(["honest", "guilty", "flaky"])
        return cls(list(ENDINGS)[seed % len(ENDINGS)], attached, tuple(upsets), guilt, chance.random() < 0.3, seed)

    def __str__(self):
        ray = "attached" if self.attached else "embedded"
        pipes = ", closed pipes" * self.closed_pipes
        return f"{ray}, {self.kernels} kernels{pipes}, {' '.join(self.upsets)}, then {self.ending}"


class Round:
    def __init__(self, folder, script, light=False):
        self.folder, self.script, self.light = folder, script, light
        self.problems, self.stop_s = [], 0.0
        self._chance = random.Random(script.seed)
        self._truth = {case.id: "passed" for op in OPS for case in vectors(op, SIZES)}

    def play(self):
        """Returns what was false."""
        with nodes() if self.script.attached else contextlib.nullcontext() as cluster:
            self._first_sitting(cluster)
        self._second_sitting()
        return self.problems

    def _expect(self, holds, problem):
        if not holds:
            self.problems.append(problem)

    def _write_job(self):
        """Its kernels are slow while the file `slow` exists, so that the first sitting cannot finish."""
        slow = f"os.path.exists('{self.folder}/slow')"
        bodies = dict.fromkeys(OPS, f"time.sleep(0.06 * {slow})\n")
        bodies["neg"] = f"time.sleep(0.5 * {slow})\n"
        wrong = None
        if self.script.kernels == "guilty":
            crashing, wrong = self._chance.sample(SIZES, 2)
            bodies["abs"] += f"if x.numel() == {crashing}:\n    ctypes.string_at(0)\n"
            self._truth |= {vectors("abs", [crashing])[0].id: "crashed", vectors("neg", [wrong])[0].id: "incorrect"}
        if self.script.kernels == "flaky":
            crash = f"open('{self.folder}/flaked', 'a').close()\n    ctypes.string_at(0)"
            bodies["neg"] += f"CALLS.append(1)\nif len(CALLS) == 30:\n    {crash}\n"
        results = {"abs": "x.abs()", "clone": "x.clone()", "neg": f"-x + (x.numel() == {wrong})"}
        (self.folder / "slow").touch()
        backend = kernels(self.folder, "CALLS = []", **{op: f"{bodies[op]}return {results[op]}" for op in OPS})
        cases = suite(self.folder, [case for op in OPS for case in vectors(op, SIZES)])
        return *backend, *cases, f"cluster.gpus={self.script.gpus}", "cluster.simulate=true", "measure.timeout_s=12"

    def _first_sitting(self, cluster):
        members = [cluster.add(self.script.gpus // 2) for _ in range(2)] if cluster else []
        job = *self._write_job(), *([f"cluster.address={cluster.address}"] if cluster else [])
        with (self.folder / "log").open("w") as log, _closed_pipe() as nowhere:
            output = nowhere if self.script.closed_pipes else log
            driver = start(self.folder, *job, light=self.light, stdout=output, stderr=output, process_group=0)
        ray_parent, family = psutil.Process(os.getpid() if cluster else driver.pid), []
        try:
            wait_until(lambda: rows(self.folder) or driver.poll() is not None, timeout=600)
            for upset in self.script.upsets:
                if upset == "node":
                    cluster.kill(members.pop())
                elif workers := _named(ray_parent.children(recursive=True), "ray::Worker"):
                    _signal([self._chance.choice(workers)], signal.Signals[upset])
                time.sleep(self._chance.uniform(0.5, 3))
            time.sleep(14 * ("SIGSTOP" in self.script.upsets))  # The frozen worker's case has timed out by then.
            self._expect(driver.poll() is None, "the first sitting ended by itself")
            family = _of_ray(ray_parent.children(recursive=True)) if driver.poll() is None else []
            self._stop(driver, family)
        finally:
            driver.kill()
            _signal([] if cluster else family, signal.SIGKILL)
            _signal(family, signal.SIGCONT)

    def _stop(self, driver, family):
        number, target, wanted = ENDINGS[self.script.ending]
        began = time.monotonic()
        if target == "group":
            os.killpg(driver.pid, number)
        elif target in ("driver", "everybody"):
            _signal([psutil.Process(driver.pid), *(family if target == "everybody" else [])], number)
        else:  # The oldest raylet is the head's, which is the driver's.
            _signal([min(_named(family, target), key=psutil.Process.create_time)], number)
        code = driver.wait(120)
        self.stop_s = time.monotonic() - began
        self._expect(code == wanted, f"exit {code} instead of {wanted}")
        self._expect(self.stop_s < LIMIT_S, f"it took {self.stop_s:.1f} s to stop")
        if number == signal.SIGKILL and target == "driver":
            return
        stored = Counter(row["status"] for row in rows(self.folder))
        counted = [Counter(dict(event["statuses"])) for event in rows(self.folder, "runs") if event["outcome"]]
        self._expect(counted == [stored], f"the driver had {counted}, and the lake has {stored}")
        if not self.script.attached:
            psutil.wait_procs(family, timeout=3)
            self._expect(not (left := alive(family)), f"it left {left}")
        if not self.script.closed_pipes:
            said, run_id = (self.folder / "log").read_text(), rows(self.folder)[0]["run_id"]
            self._expect(f"To finish it: python -m orchestrator resume={run_id}\n" in said, f"no resume line: {said}")
            self._expect("Traceback" not in said and "retired" not in said, said)

    def _second_sitting(self):
        (self.folder / "slow").unlink()
        kept = {row["case_id"]: row["measured_at"] for row in rows(self.folder)}
        flaked_before = (self.folder / "flaked").exists()
        (self.folder / "flaked").unlink(missing_ok=True)
        arguments = "resume=latest", "cluster.gpus=1", "cluster.address=null"
        with _closed_pipe() as nowhere, (self.folder / "log").open("w") as log:
            output = nowhere if self.script.closed_pipes else log
            code = start(self.folder, *arguments, light=self.light, stdout=output, stderr=log).wait(900)
        found, flaked = rows(self.folder), (self.folder / "flaked").exists()
        self._expect(sorted(row["case_id"] for row in found) == sorted(self._truth), f"{len(found)} rows")
        self._expect(kept.items() <= {row["case_id"]: row["measured_at"] for row in found}.items(), "rows changed")
        blamed = [row for row in found if row["op"] == "aten.neg.default" and row["status"] in ("crashed", "skipped")]
        excused = blamed if flaked or flaked_before else []
        self._expect(blamed or not flaked, "the flaky kernel passed")
        for row in found:
            true = row in excused or row["status"] == self._truth[row["case_id"]]
            self._expect(true, f"{row['op']} {row['args']} is {row['status']}: {row['reason']}")
        wanted = 5 if self.script.kernels == "guilty" or excused else 0
        self._expect(code == wanted, f"resumed with exit {code}: {(self.folder / 'log').read_text()}")
        notes = [note for event in rows(self.folder, "runs") for note in event["notes"] or ()]
        self._expect(not any(note.startswith("retired") for note in notes), f"{notes}")


@contextlib.contextmanager
def _closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        yield pipe


def _named(processes, *names):
    found = []
    for process in alive(processes):
        with contextlib.suppress(psutil.Error):
            found += [process] * process.name().startswith(names)
    return found


def _of_ray(processes):
    return _named(processes, "gcs_server", "raylet", "ray::")


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
