"""Kills workers, a node and the driver of a sweep on a simulated two-node 8xA100, resumes it, and audits the lake.

python -m benchmarks.chaos [--rounds 20]
"""

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.nodes import nodes
from tests.helpers import finish, kernels, rows, start, suite, vectors, wait_until


def play(folder, seed):
    """Returns what is wrong with the lake at the end, and what was done to the run."""
    chance = random.Random(seed)
    sizes = range(100, 220)
    crashing, wrong = chance.sample(sizes, 2)
    pause = f"time.sleep(0.4 * os.path.exists('{folder}/slow'))\n"
    backend = kernels(
        folder,
        neg=f"{pause}if x.numel() == {crashing}:\n    ctypes.string_at(0)\nreturn -x",
        abs=f"{pause}return x.abs() + (x.numel() == {wrong})",
    )
    cases = vectors("neg", sizes) + vectors("abs", sizes)
    truth = dict.fromkeys((case.id for case in cases), "passed")
    truth |= {vectors("neg", [crashing])[0].id: "crashed", vectors("abs", [wrong])[0].id: "incorrect"}
    events = ["worker"] * chance.randint(2, 4) + ["node"]
    chance.shuffle(events)
    (folder / "slow").touch()
    with nodes() as cluster:
        alive = [cluster.add(4), cluster.add(4)]
        pool = "cluster=8xA100", "cluster.simulate=true", f"cluster.address={cluster.address}"
        driver = start(folder, *backend, *suite(folder, cases), *pool)
        try:
            wait_until(lambda: rows(folder) or driver.poll() is not None, timeout=300)
            for event in events:
                if event == "node":
                    cluster.kill(alive.pop(chance.randrange(2)))
                elif workers := [worker for node in alive for worker in cluster.workers(node)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        chance.choice(workers).kill()
                time.sleep(chance.uniform(0.5, 4))
            assert driver.poll() is None, driver.communicate()
        finally:
            driver.kill()
            driver.communicate()
        kept = len(rows(folder))
        (folder / "slow").unlink()
        wait_until(lambda: not cluster.workers(alive[0]))
        time.sleep(2)  # until Ray has counted their GPUs as free
        resumed = finish(start(folder, "resume=latest", "cluster.gpus=4"))
    found = rows(folder)
    problems = [f"exit {resumed.returncode}: {resumed.stderr}"] if resumed.returncode != 5 else []
    if sorted(row["case_id"] for row in found) != sorted(truth):
        problems.append(f"{len(found)} rows for {len(truth)} cases")
    problems += [f"{row['args']}: {row['reason']}" for row in found if row["status"] != truth[row["case_id"]]]
    return problems, f"killed {', '.join(events)}, then the driver with {kept} of {len(truth)} rows written"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds, sound = parser.parse_args().rounds, 0
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            problems, story = play(Path(folder), seed)
        sound += not problems
        print(f"seed {seed}: {story}: {problems or 'one true row a case'}", flush=True)
    print(f"{sound} of {rounds} rounds sound")


if __name__ == "__main__":
    main()
