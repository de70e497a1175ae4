"""How many cores this process may use, which Slurm or a container often holds far below the machine's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_before_pinning: set[int] = set()


def usable_cores() -> int:
    """Those of the whole command. A worker that is pinned to some of them still counts them all."""
    allowed = len(_before_pinning or os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(int(min([allowed or 1, *_quotas()])), 1)


def pin_to(cores: set[int]) -> None:
    """Every thread of this process, and so the processes that it starts later."""
    _before_pinning.update(os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            os.sched_setaffinity(thread.id, cores)


def cores_needed(workers: int, device: str) -> int:
    """A GPU that waits for its worker is still being timed, so no worker can share its core with Ray and the driver."""
    return workers + 1 if device == "cuda" else workers


def _quotas() -> Iterator[float]:
    """In cores: that of this process's control group, and of each one above it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.is_file() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # Version 1, or 2.
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join((_CGROUPS / controllers / folder / file).read_text() for file in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
