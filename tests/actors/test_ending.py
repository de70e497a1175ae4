"""A command that has to stop ends in time, and leaves no process behind."""

import fcntl
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import chaos
from harness.chaos import litter
from harness.helpers import ONE_CPU, finish, kernels, rows, start, suite, vectors, wait_until
from harness.nodes import nodes
from orchestrator.actors.descendants import MARK, kill_descendants

# Its first case passes. In the second it starts a child in another session, and hangs.
HANGS = """
    if x.numel() == 101:
        child = subprocess.Popen(['sleep', '600'], start_new_session=True)
        with open('{folder}/pids.new', 'w') as file:
            print(child.pid, os.getpid(), os.getppid(), psutil.Process().parent().ppid(), file=file)
        os.rename('{folder}/pids.new', '{folder}/pids')
        while not os.path.exists('{folder}/go'):
            time.sleep(0.05)
    return -x
"""


def hung_sweep(folder, *argv, **options):
    """The command, and the processes of its hanging case: a child, the engine process, its supervisor, the server."""
    backend = kernels(folder, "import psutil", neg=HANGS.format(folder=folder))
    process = start(
        folder, *backend, *suite(folder, vectors("neg", [100, 101])), *ONE_CPU, *argv, light=True, **options
    )
    wait_until(lambda: (folder / "pids").exists() or process.poll() is not None)
    return process, [psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split()]


def ray_process(family, name):
    return next(process for process in chaos.alive(family) if process.name() == name)


@pytest.mark.parametrize(("ending", "code"), [("normal", 0), ("Ctrl-C", 130), ("killed", -9), ("lost Ray", 3)])
def test_nothing_is_left_running_or_in_a_long_temporary_folder(tmp_path, ending, code):
    (temporary := tmp_path / ("t" * 120)).mkdir()
    process, (*own, supervisor, server) = hung_sweep(tmp_path, env={"TMPDIR": str(temporary)}, cold=True)
    family = psutil.Process(process.pid).children(recursive=True)
    rays_folder = Path(re.search(r"--temp_dir=(\S+)", " ".join(ray_process(family, "raylet").cmdline()))[1])
    assert {*own, supervisor, server} <= set(family) and litter(temporary)
    supervisor.suspend(), server.suspend()
    {
        "normal": (tmp_path / "go").touch,
        "Ctrl-C": lambda: process.send_signal(signal.SIGINT),
        "killed": process.kill,
        "lost Ray": lambda: ray_process(family, "gcs_server").kill(),
    }[ending]()
    assert finish(process, timeout=50).returncode == code
    if ending == "killed":
        wait_until(lambda: not rays_folder.exists(), timeout=10)
    assert (litter(temporary), rays_folder.exists()) == ([], False)
    wait_until(lambda: not chaos.alive(family), timeout=10)


def test_nor_on_an_attached_cluster_whose_driver_ends_or_is_killed(tmp_path):
    with nodes() as cluster:
        for is_killed in (False, True):
            (folder := tmp_path / str(is_killed)).mkdir()
            process, family = hung_sweep(folder, f"cluster.address={cluster.address}")
            (workers_folder,) = Path(os.environ["TMPDIR"]).glob("orchestrator-worker-*")
            family[-1].suspend()
            process.kill() if is_killed else (folder / "go").touch()
            assert finish(process, timeout=50).returncode == (-9 if is_killed else 0)
            wait_until(lambda: not (chaos.alive(family) or workers_folder.exists()), timeout=30)  # noqa: B023


@pytest.mark.parametrize(("cause", "code"), [("signal", 130), ("Ray", 3)])
def test_a_command_whose_reader_has_stalled_still_ends_on_a_signal_or_the_loss_of_ray(tmp_path, cause, code):
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    process, own = hung_sweep(tmp_path, stdout=writing)
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate() if cause == "signal" else ray_process(family, "gcs_server").kill()
    result = finish(process, timeout=50)
    os.close(reading), os.close(writing)
    (row,) = rows(tmp_path)
    assert result.returncode == code
    assert f"did not stop in time. To finish it: python -m orchestrator resume={row['run_id']}" in result.stderr
    wait_until(lambda: not chaos.alive(own), timeout=10)


def orphan(mark):
    script = "sleep 60 >/dev/null & echo $!"
    process = psutil.Process(int(subprocess.check_output(["sh", "-c", script], env=os.environ | {MARK: mark})))
    wait_until(lambda: process.name() == "sleep" and process.environ())
    return process


def test_a_marked_process_is_killed_after_its_parent_has_gone_and_no_other_is(tmp_path):
    ours, other = orphan(str(tmp_path)), orphan(f"{tmp_path}/other")
    kill_descendants(str(tmp_path))
    wait_until(lambda: not chaos.alive([ours]), timeout=10)
    assert chaos.alive([other])
    other.kill()


def test_so_is_one_that_starts_just_after_the_processes_were_listed(tmp_path, monkeypatch):
    marked, list_pids = [orphan(str(tmp_path))], psutil.pids

    def list_and_then_start_one():
        listed = list_pids()
        if len(marked) == 1:
            marked.append(orphan(str(tmp_path)))
        return listed

    monkeypatch.setattr(psutil, "pids", list_and_then_start_one)
    kill_descendants(str(tmp_path))
    assert len(marked) == 2
    wait_until(lambda: not chaos.alive(marked), timeout=10)
