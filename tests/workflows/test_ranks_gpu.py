"""Two ranks on the machine's GPUs, over NCCL and symmetric memory, in one sweep. With `-s` it shows each row."""

import contextlib
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from harness import ranks
from harness.helpers import rows, start
from orchestrator.actors.flight_recorder import STACK_SIGNAL

# In the order in which they run. The first is the Triton example, and it and the next three use symmetric memory.
NAMES = ["all_reduce_rms_norm", "missing_barrier", "stale_flag", "one_shot"]
NAMES += ["all_gather_matmul", "matmul_reduce_scatter", "ring_order"]
SHOWN = ["status", "reason", "flags", "interconnect", "attempts", "wall_s", "rank_us", "traceback", "printed"]
FIRST_ROW_S, NEXT_ROW_S = 60, 35


def _show_processes(command, temporary):
    """What every engine process has printed, and where each rank is."""
    for process in psutil.Process(command.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "orchestrator.actors.fork_server" in process.cmdline():
                process.send_signal(STACK_SIGNAL)
    time.sleep(0.5)
    for file in sorted([*temporary.glob("*/*/*/printed"), *temporary.glob("*/*/*/trace")]):
        print(f"--- {file}\n{file.read_text(errors='replace')[-2000:]}", flush=True)


def swept(folder, *overrides):
    """Prints the rows as they come, and stops a sweep that stalls."""
    began, found = time.monotonic(), {}
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary, (folder / "log").open("w") as log:
        env = {"TMPDIR": temporary, "NCCL_DEBUG": "WARN"}
        command = start(folder, *overrides, env=env, stdout=log, stderr=subprocess.STDOUT)
        deadline, has_ended = began + FIRST_ROW_S, False
        while not has_ended:
            time.sleep(0.5)
            has_ended = command.poll() is not None
            for row in rows(folder):
                if (name := row["op"].split(".")[1]) not in found:
                    found[name], deadline = row, time.monotonic() + NEXT_ROW_S
                    facts = "".join(f"\n    {column}: {row[column]}" for column in SHOWN if row[column])
                    print(f"\n{time.monotonic() - began:.0f} s: {name}{facts}", flush=True)
            if not has_ended and time.monotonic() > deadline:
                _show_processes(command, Path(temporary))
                command.send_signal(signal.SIGTERM)
                deadline = time.monotonic() + NEXT_ROW_S
    print((folder / "log").read_text()[-1000:] if len(found) < len(NAMES) else "", flush=True)
    return command.returncode, found


@pytest.mark.gpu
def test_honest_kernels_pass_and_races_are_found(tmp_path):
    solutions = {name: (ranks.HONEST | ranks.FAULTY)[name] for name in NAMES}
    overrides = ranks.write(tmp_path, solutions, example=True)

    code, found = swept(tmp_path, *overrides, "cluster.device=gpu", "measure.timeout_s=25")

    statuses = {name: "passed" if name in ranks.HONEST else "incorrect" for name in NAMES}
    assert ({name: row["status"] for name, row in found.items()}, code) == (statuses, 5)
    for name, row in found.items():
        is_shared = row["interconnect"] == "shared GPU"
        assert row["ranks"] == 2 and is_shared == ("ranks_share_gpu" in row["flags"])
        if name in ranks.HONEST:
            assert is_shared != bool(row["speedup"] and row["bus_gb_per_s"] and len(row["rank_us"]) == 2)
        else:
            assert "delayed. Look for a missing barrier" in row["reason"]
