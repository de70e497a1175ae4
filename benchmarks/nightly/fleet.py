"""Generated nights on a pool of eight GPUs: whether a slow GPU is named, and a slower eager alarms with its figure.

    python -m benchmarks.nightly.fleet NOISE_LAKE FOLDER [--nights 365] [--seed 0]

The times and their noise come from NOISE_LAKE, as in nights.py. Each night, the product's own shards are dealt
to the GPUs, whose speeds differ by up to 2%. After the unchanged nights, one GPU is 4% slower for three nights, and
then eager is 4% slower for three. Exits 1 on a wrong answer.
"""

import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from benchmarks.nightly.nights import GeneratedSession, arguments, generated_lake
from orchestrator.analysis.regression.gpus import slow_gpus
from orchestrator.errors import Exit
from orchestrator.lake.reader import Reader
from orchestrator.sharding import Backlog
from orchestrator.workflows import baselines

UUIDS = np.array([f"GPU-{number}" for number in range(8)])
SLOW, PLANTED_NIGHTS = 2, 3


class Fleet(GeneratedSession):
    def __init__(self, *args):
        super().__init__(*args)
        self.gpu_slowdown, self.eager_slowdown = np.linspace(0.99, 1.01, len(UUIDS)), 1.0
        self.places = {case_id: at for at, case_id in enumerate(self.noise.table["case_id"].to_pylist())}

    def placed(self, request):
        usable = np.flatnonzero(~np.isin(UUIDS, list(request.slow_gpus)))
        gpu, backlog = np.zeros(len(self.places), int), Backlog(request.plan.cases)
        while shard := backlog.take(len(usable)):
            gpu[[self.places[case.id] for case in shard]] = self.noise.random.choice(usable)
        return self.gpu_slowdown[gpu] * self.eager_slowdown, self.gpu_slowdown[gpu], {"gpu_uuid": pa.array(UUIDS[gpu])}


def main():
    args = arguments(__doc__)
    fleet, request = generated_lake(args, Fleet)
    fleet.now = datetime.now(UTC) - timedelta(days=args.nights + 10)

    def night():
        fleet.now += timedelta(days=1)
        run_id = fleet.sweep(request).run_id
        return baselines.judge(fleet, request, Reader(request.store).find(run_id))

    def named(found):
        return [gpu.uuid for gpu in found.gpus if gpu.slow]

    night()
    false_names, false_alarms, worst_gpu, worst_overall = [], [], 0.0, 0.0
    for number in range(2, args.nights + 2):
        found = night()
        false_names += [number] * bool(named(found))
        false_alarms += [number] * bool(found.exit_code)
        worst_gpu = max(worst_gpu, *(max(gpu.against_pool, gpu.against_past) - 1 for gpu in found.gpus))
        worst_overall = max(worst_overall, *(ratio - 1 for ratio in found.judgement.overall.ratios.values()))
    print(f"{args.nights} unchanged nights: a GPU named on {false_names}, and an alarm on {false_alarms}")
    print(f"at worst, a GPU read {worst_gpu:+.1%} and the whole run {worst_overall:+.1%}", flush=True)
    checks = {"no GPU is named without cause": not false_names, "at most 3 false alarms": len(false_alarms) <= 3}

    fleet.gpu_slowdown[SLOW] *= 1.04
    for number in range(PLANTED_NIGHTS):
        found, by_doctor = night(), [gpu.uuid for gpu in slow_gpus(Reader(request.store))]
        print(f"{UUIDS[SLOW]} is 4% slower: exit {found.exit_code}. {' '.join(found.notes)}")
        right = named(found) == by_doctor == [UUIDS[SLOW]] and found.exit_code is Exit.CLEAN
        checks[f"the slow GPU is named, and blames no kernel, on night {number + 1}"] = right
    fleet.gpu_slowdown[SLOW] /= 1.04

    fleet.eager_slowdown = 1.04
    for number in range(PLANTED_NIGHTS):
        found = night()
        again = sum(case.remeasured for case in found.cases)
        print(f"eager is 4% slower: exit {found.exit_code}, {again} cases measured again. {found.overall}")
        right = abs(found.judgement.overall.ratios["reference"] - 1.04) < 0.005 and not named(found)
        checks[f"eager alarms with its figure on night {number + 1}"] = right and found.exit_code is Exit.REGRESSION
    wrong = [name for name, held in checks.items() if not held]
    sys.exit(f"WRONG: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
