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
from orchestrator import suites
from orchestrator.config import OperatorsConfig, SuiteConfig
from orchestrator.operators.problems.naming import axes_of

LIMIT_S = 15
SIZES = range(100, 160)
OPS = ("abs", "clone", "neg")  # In the order in which they run.
SIGNALS = ("SIGKILL", "SIGTERM", "SIGSTOP")
# Who gets one, and how often: an engine process that holds its GPU's lease, what forked it, or a worker's actor.
VICTIMS = {"holder": 6, "supervisor": 1, "server": 1, "actor": 2}
GONE_WITHIN_S = {"holder": 25, "actor": 60}
# The kernel that is first to see the file `wanted` names its process, and keeps the lease until that has been read.
VOLUNTEER = """
CALLS, WITNESS = [], open('{folder}/witness', 'a')

def volunteer():
    try:
        os.unlink('{folder}/wanted')
    except FileNotFoundError:
        return
    os.symlink(str(os.getpid()), '{folder}/holder')
    while os.path.islink('{folder}/holder'):
        time.sleep(0.05)
"""
# With ranks, the same operators are problems, beside one whose cases take 2, 3 or 4 GPUs.
PROBLEMS = f"""
import torch
import orchestrator

for op in {OPS}:
    orchestrator.problem(name=op + "__default", grid={{"size": {SIZES}}}, args="T([size], f32)")(getattr(torch, op))

@orchestrator.problem(ranks=[2, 3, 4], grid={{"size": {SIZES[:3]}}}, args="T([size], f32)")
def all_reduce__default(x):
    torch.distributed.all_reduce(total := x.clone())
    return total
"""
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
    upsets: tuple[str, ...] = ()  # Such as "SIGKILL holder", or "node".
    kernels: str = "honest"  # Or "guilty", with one case that crashes and one that is wrong, or "flaky".
    closed_pipes: bool = False  # Nobody reads the first sitting's output.
    seed: int = 0
    gpus: int = 4
    engines: int = 3  # For each GPU.
    ranks: bool = False

    @classmethod
    def drawn(cls, seed, ranks=False):
        """Eighteen seeds in a row have each ending, both embedded and attached."""
        chance, attached = random.Random(seed), bool(seed % 2)
        victims = chance.choices(list(VICTIMS), list(VICTIMS.values()), k=chance.randint(1, 4))
        upsets = [f"{chance.choice(SIGNALS)} {victim}" for victim in victims]
        upsets += ["node"] * (attached and chance.random() < 0.7)
        chance.shuffle(upsets)
        guilt = chance.choice(["honest", "guilty", "flaky"])
        ending = list(ENDINGS)[seed % len(ENDINGS)]
        closed_pipes, engines = chance.random() < 0.3, chance.randint(2, 3)
        return cls(ending, attached, tuple(upsets), guilt, closed_pipes, seed, engines=engines, ranks=ranks)

    def __str__(self):
        ray = "attached" if self.attached else "embedded"
        pipes = ", closed pipes" * self.closed_pipes
        upsets = ", ".join(self.upsets)
        return f"{ray}, {self.engines} engines, {self.kernels} kernels{pipes}, {upsets}, then {self.ending}"


class Round:
    def __init__(self, folder, script, light=False):
        self.folder, self.script, self.light = folder, script, light
        self.problems, self.stop_s = [], 0.0
        self._chance, self._temporary = random.Random(script.seed), folder / "tmp"
        self._temporary.mkdir()
        self._cases = {(op, size): vectors(op, [size])[0] for op in OPS for size in SIZES}
        if script.ranks:
            (folder / "problems.py").write_text(PROBLEMS)
            planned = suites.load(SuiteConfig("problems", str(folder / "problems.py")), OperatorsConfig()).cases
            names = (case.op.split(".")[1].removesuffix("__default") for case in planned)
            self._cases = {
                (op, *axes_of(case.op, case.args).values()): case for op, case in zip(names, planned, strict=True)
            }
        self._truth = {case.id: "passed" for case in self._cases.values()}

    def play(self):
        """Returns what was false."""
        with nodes() if self.script.attached else contextlib.nullcontext() as cluster:
            self._first_sitting(cluster)
        self._second_sitting()
        self._expect(_soon(lambda: not self._engines(), 10), f"it left {self._engines()}")
        return self.problems

    def _engines(self):
        """The engine processes and ranks of either sitting that still run."""
        found = psutil.process_iter(["open_files"])
        return [
            one
            for one in found
            if any(file.path.startswith(f"{self.folder}/witness") for file in one.info["open_files"] or ())
        ]

    def _expect(self, holds, problem):
        if not holds:
            self.problems.append(problem)

    def _write_job(self):
        """Its kernels are slow while the file `slow` exists, so that the first sitting cannot finish."""
        slow = f"os.path.exists('{self.folder}/slow')"
        bodies = dict.fromkeys(OPS, f"volunteer()\ntime.sleep(0.06 * {slow})\n")
        bodies["neg"] = f"volunteer()\ntime.sleep({1.5 if 'SIGSTOP actor' in self.script.upsets else 0.6} * {slow})\n"
        bodies["all_reduce"], wrong = f"volunteer()\ntime.sleep(0.06 * {slow})\n", None
        if self.script.kernels == "guilty":
            crashing, wrong = self._chance.sample(SIZES, 2)
            bodies["abs"] += f"if x.numel() == {crashing}:\n    ctypes.string_at(0)\n"
            self._truth |= {self._cases["abs", crashing].id: "crashed", self._cases["neg", wrong].id: "incorrect"}
            if self.script.ranks:
                bodies["all_reduce"] += (
                    f"if x.numel() == {SIZES[1]} and os.environ['RANK'] == '2':\n    ctypes.string_at(0)\n"
                )
                self._truth |= {self._cases["all_reduce", ranks, SIZES[1]].id: "crashed" for ranks in (3, 4)}
        if self.script.kernels == "flaky":
            crash = f"open('{self.folder}/flaked', 'a').close()\n    ctypes.string_at(0)"
            bodies["neg"] += f"CALLS.append(1)\nif len(CALLS) == 30:\n    {crash}\n"
        results = {"abs": "x.abs()", "clone": "x.clone()", "neg": f"-x + (x.numel() == {wrong})"}
        if self.script.ranks:
            results["all_reduce"] = "torch.distributed.all_reduce(total := x.clone()) or total"
        (self.folder / "slow").touch()
        preamble = VOLUNTEER.format(folder=self.folder)
        backend = kernels(self.folder, preamble, **{op: f"{bodies[op]}return {results[op]}" for op in results})
        cases = (
            ("suite=problems", "suite.path=problems.py")
            if self.script.ranks
            else suite(self.folder, self._cases.values())
        )
        pool = f"cluster.gpus={self.script.gpus}", f"cluster.engines={self.script.engines}", "cluster.simulate=true"
        return *backend, *cases, *pool, f"measure.timeout_s={60 if self.script.ranks else 12}"

    def _first_sitting(self, cluster):
        members = [cluster.add(self.script.gpus // 2) for _ in range(2)] if cluster else []
        job = *self._write_job(), *([f"cluster.address={cluster.address}"] if cluster else [])
        with (self.folder / "log").open("w") as log, _closed_pipe() as nowhere:
            output = nowhere if self.script.closed_pipes else log
            options = {"env": {"TMPDIR": str(self._temporary)}, "stdout": output, "stderr": output, "process_group": 0}
            driver = start(self.folder, *job, light=self.light, **options)
        ray_parent, family = psutil.Process(os.getpid() if cluster else driver.pid), []
        try:
            wait_until(lambda: rows(self.folder) or driver.poll() is not None, timeout=600)
            doomed = []
            for upset in self.script.upsets:
                if upset == "node":
                    cluster.kill(members.pop())
                else:
                    doomed += self._upset(ray_parent, *upset.split())
                time.sleep(self._chance.uniform(0.5, 3))
            for victim, process in doomed:
                gone = _soon(lambda: not alive([process]), GONE_WITHIN_S[victim])  # noqa: B023
                self._expect(gone, f"the {victim} was never ended")
            stored = len(rows(self.folder))
            self._expect(_soon(lambda: len(rows(self.folder)) > stored, 60), "no more rows came")
            self._expect(driver.poll() is None, "the first sitting ended by itself")
            if driver.poll() is None:
                descendants = ray_parent.children(recursive=True)
                family = _of_ray(descendants) if cluster else descendants
            self._stop(driver, family)
        finally:
            driver.kill()
            _signal([] if cluster else family, signal.SIGKILL)
            _signal(family, signal.SIGCONT)

    def _upset(self, ray_parent, name, victim):
        """Signals a process. Returns it with its role if the pool has to be rid of it."""
        (self.folder / "wanted").touch()
        wait_until((link := self.folder / "holder").is_symlink, timeout=60)
        found = []  # An earlier upset may only now take the holder.
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, AttributeError):
            holder = psutil.Process(int(link.readlink().name))
            actors = _named(ray_parent.children(recursive=True), "ray::Worker")
            supervisors = [one for one in [holder.parent()] if one.cmdline() == holder.cmdline()]
            line = {"holder": [holder], "supervisor": supervisors, "actor": actors}
            # Once a server has died, its supervisors have another parent, which is not of their group.
            line["server"] = [one for one in [holder.parent().parent()] if one.pid == os.getpgid(holder.ppid())]
            found = self._chance.sample(line[victim], min(len(line[victim]), 1))
        _signal(found, signal.Signals[name])
        link.unlink()
        return [(victim, process) for process in found if victim in GONE_WITHIN_S]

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
        if not self.script.attached:
            self._expect(_soon(lambda: not alive(family), 5), f"it left {alive(family)}")
            self._expect(_soon(lambda: not litter(self._temporary), 5), f"it left {litter(self._temporary)}")
        if number == signal.SIGKILL and target == "driver":
            return
        stored = Counter(row["status"] for row in rows(self.folder))
        counted = [Counter(dict(event["statuses"])) for event in rows(self.folder, "runs") if event["outcome"]]
        self._expect(counted == [stored], f"the driver had {counted}, and the lake has {stored}")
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
        neg = self._cases["neg", SIZES[0]].op
        blamed = [row for row in found if row["op"] == neg and row["status"] in ("crashed", "skipped")]
        excused = blamed if flaked or flaked_before else []
        self._expect(blamed or not flaked, "the flaky kernel passed")
        for row in found:
            true = row in excused or row["status"] == self._truth[row["case_id"]]
            self._expect(true, f"{row['op']} {row['args']} is {row['status']}: {row['reason']}")
        wanted = 5 if self.script.kernels == "guilty" or excused else 0
        self._expect(code == wanted, f"resumed with exit {code}: {(self.folder / 'log').read_text()}")
        notes = [note for event in rows(self.folder, "runs") for note in event["notes"] or ()]
        self._expect(not any(note.startswith("retired") for note in notes), f"{notes}")


def _soon(condition, within_s):
    with contextlib.suppress(AssertionError):
        return wait_until(condition, within_s)


def litter(folder):
    """What is in a temporary folder, but for the compile caches, which are meant to last."""
    caches = "orchestrator-triton", "torchinductor"
    return [path.name for path in folder.iterdir() if not path.name.startswith(caches)]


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
    """Ray's own, and all that those have started."""
    found = _named(processes, "gcs_server", "raylet", "ray::")
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found += process.children(recursive=True)
    return list(dict.fromkeys(found))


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
