"""A fortnight of real sweeps on CPU in one lake, with everything that happens in a shared one.

    python -m benchmarks.nightly.fortnight FOLDER

Exits 1 unless every command gives the right exit code.
"""

import argparse
import resource
import signal
import sys
import time
from pathlib import Path

from harness.helpers import ONE_CPU, finish, kernels, rows, start, suite, vectors, wait_until

CASES = vectors("neg", [100, 101, 102]) + vectors("abs", [100, 101, 102])
MAIN = "baseline=accepted", "tags.branch=main"
DECLINE = "raise __import__('orchestrator').Unsupported('no longer')"


def sleeping(op, milliseconds):
    """A kernel whose time is mostly sleep, which other work on the machine cannot stretch by much."""
    return f"time.sleep({milliseconds / 1e3})\nreturn x.{op}()"


class Lab:
    def __init__(self, folder):
        self.folder, self.wrong, self.suite = folder, 0, suite(folder, CASES)

    def sweep(self, story, wanted, *argv, neg=20, abs=20, interrupt=False):
        bodies = {
            op: sleeping(op, fate) if isinstance(fate, int) else fate for op, fate in (("neg", neg), ("abs", abs))
        }
        backend = () if "backend=eager" in argv else kernels(self.folder, **bodies)
        self.command(story, wanted, *backend, *self.suite, *ONE_CPU, *argv, interrupt=interrupt)

    def command(self, story, wanted, *argv, interrupt=False):
        events = len(rows(self.folder, "runs"))
        process = start(self.folder, *argv)
        if interrupt:
            wait_until(lambda: len(rows(self.folder, "runs")) > events or process.poll() is not None)
            process.send_signal(signal.SIGINT)
        done = finish(process)
        print(f"{story}: exit {done.returncode}. {done.stdout.strip().rpartition(chr(10))[2]}", flush=True)
        if done.returncode != wanted:
            self.wrong += 1
            print(f"WRONG: it should be {wanted}\n{done.stdout}{done.stderr}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    lab, began = Lab(folder), time.monotonic()
    lab.sweep("1, an empty lake", 4, *MAIN)
    lab.sweep("2, unchanged", 0, *MAIN)
    lab.sweep("   a pull request that is faster", 0, "baseline=accepted", "tags.branch=fast", neg=5)
    lab.sweep("3, unchanged", 0, *MAIN)
    lab.sweep("   another backend", 0, "backend=eager", "tags.branch=main")
    lab.sweep("   a rerun of one case", 0, "tags.branch=main", f"operators.cases={CASES[-1].id}")
    lab.sweep("4, neg takes twice as long, by baseline=latest", 6, "baseline=latest", "tags.branch=main", neg=40)
    lab.sweep("5, not fixed", 6, *MAIN, neg=40)
    lab.sweep("6, fixed", 0, *MAIN)
    lab.sweep("   a pull request that is slower", 6, "baseline=latest@branch:main", "tags.branch=slow", abs=40)
    lab.sweep("7, abs is slower, and the job is interrupted", 130, *MAIN, abs=150, interrupt=True)
    lab.sweep("   another backend", 0, "backend=eager")
    lab.command("7, resumed", 6, "resume=latest")
    lab.sweep("8, abs is wrong", 5, *MAIN, abs="return x + 0")
    lab.sweep("9, abs is declined", 5, *MAIN, abs=DECLINE)
    lab.sweep("10, abs is right, and slower", 6, *MAIN, abs=40)
    lab.command("   accepted", 0, "accept", "latest@branch:main", "operators.include=abs", "--reason", "safer")
    lab.sweep("11, unchanged", 0, *MAIN, abs=40)
    lab.sweep("12, neg is faster", 0, *MAIN, neg=8, abs=40)
    lab.sweep("13, neg has lost its gain", 6, *MAIN, abs=40)
    lab.sweep("14, neg has it again", 0, *MAIN, neg=8, abs=40)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{lab.wrong} wrong, in {time.monotonic() - began:.0f} s; {cpu_s:.0f} s of CPU outside Ray")
    sys.exit(bool(lab.wrong))


if __name__ == "__main__":
    main()
