"""How much of a capture's device time the cases from a profiler trace cover, and how fast a large trace is read.

    python -m benchmarks.models.traces record FOLDER [MODEL ...]     needs one GPU, torchvision and transformers
    python -m benchmarks.models.traces coverage FOLDER [--missing]
    python -m benchmarks.models.traces large TRACE [--gigabytes 1]

For each model, FOLDER has NAME.csv, NAME.pt.trace.json.gz and NAME.et.json.gz. Its lake has eager's times.
"""

import argparse
import gzip
import json
import logging
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.sweeps import corpus_cases, rows_of, sweep
from harness.traces import without_number

KINDS = {"profiler trace": ".pt.trace.json.gz", "execution trace": ".et.json.gz"}


def record(name, folder):
    import torch
    from torch.profiler import ExecutionTraceObserver, profile

    from benchmarks.models import training_steps

    training_steps.capture(name, folder)
    training = training_steps.build(name)
    training.step()
    with profile(record_shapes=True) as profiler:
        training.step()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(folder / f"{name}.pt.trace.json.gz"))
    plain = folder / f"{name}.et.json"
    observer = ExecutionTraceObserver().register_callback(str(plain))
    observer.start()
    training.step()
    observer.stop()
    observer.unregister_callback()
    with plain.open("rb") as source, gzip.open(f"{plain}.gz", "wb") as packed:
        shutil.copyfileobj(source, packed)
    plain.unlink()


def covered(captured, traced, time_us, key):
    """The share of the capture's time in cases that the trace has, counting no more calls than the trace does."""
    left, time_covered = Counter(), 0
    for case in traced:
        left[key(case)] += case.calls
    for case in captured:
        calls = min(case.calls, left[key(case)])
        left[key(case)] -= calls
        time_covered += calls * time_us[case.id]
    return time_covered / sum(case.calls * time_us[case.id] for case in captured)


def coverage(folder, show_missing):
    time_us = Counter({row["case_id"]: row["reference_us"] or 0 for row in rows_of(folder / "lake", "latest")[1]})
    print("| Model | Trace | Cases | Same id | Same but for a Python number |\n|---|---|---|---|---|")
    for capture in sorted(folder.glob("*.csv")):
        captured = corpus_cases(capture)
        for kind, suffix in KINDS.items():
            traced = corpus_cases(capture.with_suffix(suffix))
            same, alike = (covered(captured, traced, time_us, key) for key in (lambda case: case.id, without_number))
            print(f"| {capture.stem} | {kind} | {len(traced)} for {len(captured)} | {same:.2%} | {alike:.2%} |")
            if show_missing:
                for sign, ours, theirs in (("-", captured, traced), ("+", traced, captured)):
                    known = {(case.id, case.calls) for case in theirs}
                    for case in (case for case in ours if (case.id, case.calls) not in known):
                        print(f"  {sign} {case.calls} x {case.op} {case.args}")


def repeat_trace(trace, out, size):
    """Writes the trace's events again and again, later each time and with new ids, as a longer profile has them."""
    with gzip.open(trace) as source:
        document = json.load(source)
    key = "traceEvents" if "traceEvents" in document else "nodes"
    events = document.pop(key)
    with out.open("w") as file:
        file.write(f'{json.dumps(document)[:-1]}, "{key}": [\n')
        separator = ""
        while file.tell() < size:
            file.write(separator + json.dumps(events)[1:-1])
            separator = ",\n"
            for event in events:
                for holder, field in ((event, "ts"), (event.get("args", {}), "External id")):
                    if field in holder:
                        holder[field] += 10**6
                if key == "nodes":
                    event["id"], event["ctrl_deps"] = event["id"] + 10**6, event["ctrl_deps"] + 10**6
        file.write("]}")


def read_and_measure(path):
    logging.disable(logging.WARNING)
    started, started_cpu = time.perf_counter(), time.process_time()
    cases = corpus_cases(path)
    wall_s, cpu_s = time.perf_counter() - started, time.process_time() - started_cpu
    peak_mb, size_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, path.stat().st_size / 2**20
    print(
        f"{size_mb:,.0f} MB, {len(cases)} cases, {sum(case.calls for case in cases):,} calls: {wall_s:.0f} s, "
        f"{cpu_s:.0f} s of CPU, {size_mb / cpu_s:.0f} MB a CPU second, peak memory {peak_mb:.0f} MB with PyTorch"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["record", "coverage", "large"])
    parser.add_argument("path", type=Path)
    parser.add_argument("models", nargs="*", default=["gpt2", "llama", "resnet50_autocast", "vit"])
    parser.add_argument("--missing", action="store_true", help="list the cases that differ, and the reader's notes")
    parser.add_argument("--gigabytes", type=float, default=1)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO if args.missing else logging.ERROR, format="%(message)s")
    fresh = multiprocessing.get_context("spawn")
    if args.verb == "large":
        with tempfile.TemporaryDirectory() as folder, fresh.Pool(1) as pool:
            repeat_trace(args.path, large := Path(folder, "large.json"), args.gigabytes * 2**30)
            pool.apply(read_and_measure, [large])
        return
    if args.verb == "record":
        args.path.mkdir(parents=True, exist_ok=True)
        with fresh.Pool(1, maxtasksperchild=1) as pool:
            pool.starmap(record, [(name, args.path) for name in args.models], chunksize=1)
        sweep(args.path / "lake", args.path / "*.csv", "backend=eager")
    coverage(args.path, args.missing)


if __name__ == "__main__":
    main()
