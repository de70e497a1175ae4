"""Attached clusters: separate Ray nodes on loopback, with logical GPUs."""

import functools
import os
import shlex
import socket
import subprocess
import sys

import pytest

from benchmarks import chaos
from benchmarks.nodes import nodes
from tests.helpers import ROOT, finish, kernels, rows, start, suite, vectors, wait_until

NEIGHBOUR = """
import os, sys
from orchestrator.actors.cluster import import_offline_ray
ray = import_offline_ray()
ray.init(address=sys.argv[1], log_to_driver=False)
Other = type("Other", (), {"pid": lambda _: os.getpid()})
actor = ray.remote(num_gpus=1, num_cpus=0, accelerator_type="A100")(Other).remote()
for _ in range(2):
    print(ray.get(actor.pid.remote()), flush=True)
    sys.stdin.readline()
"""


def test_chaos_leaves_one_true_row_a_case(tmp_path, monkeypatch):
    monkeypatch.setattr(chaos, "start", functools.partial(start, light=True))
    problems, story = chaos.play(tmp_path, seed=0)
    assert problems == [], story


def test_an_address_where_nothing_answers_is_refused(here, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and not listening
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{ours.getsockname()[1]}")
        result = here()
    assert (result.returncode, "No Ray cluster answers" in result.stderr) == (2, True)


def test_a_mixed_shared_cluster_whose_nodes_cannot_see_the_drivers_files(tmp_path, here):
    if subprocess.run("unshare -rm mount -t tmpfs none /mnt", shell=True, capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    source, private = tmp_path / "source", tmp_path / "private"
    source.mkdir(), private.mkdir()
    seen = f"ray.get_runtime_context().get_node_id() + ',%d ' % len(os.listdir('{private}'))"
    note = f"open('{tmp_path}/seen', 'a').write({seen})"
    backend = kernels(source, "import ray\nfrom helper import minus", neg=f"{note}\nreturn minus(x)")
    (source / "kernels/helper.py").write_text("def minus(x): return -x")
    (source / "kernels/.gitignore").write_text("helper.py")
    cases = suite(source, vectors("neg", range(100, 120)))
    with nodes() as cluster:
        wanted = [cluster.add(2), cluster.add(1)]
        cluster.add(2, "H100")
        address = f"cluster.address={cluster.address}"
        result = here(address)
        assert (result.returncode, "a run takes one model" in result.stderr) == (2, True)

        command = [sys.executable, "-c", NEIGHBOUR, cluster.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as neighbour:
            before = neighbour.stdout.readline()
            result = here(address, "cluster=8xA100")
            assert result.returncode == 2
            assert "1 of them are in use by other jobs. Use cluster.gpus=2 cluster.gpu_type=A100" in result.stderr

            pool = address, "cluster=8xA100", "cluster.gpus=2", "cluster.simulate=true"
            sweep = shlex.join([sys.executable, "-m", "tests.light_workers", *backend, *cases, *pool])
            hidden = f"mount -t tmpfs none {private} && cd {private} && mv {source}/* ."
            script = f"{hidden} && {sweep} && cp -r results {tmp_path}"
            env = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"}
            result = subprocess.run(["unshare", "-rm", "sh", "-c", script], env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
            assert neighbour.communicate("\n\n")[0] == before
    assert [row["status"] for row in rows(tmp_path)] == ["passed"] * 20
    seen = set((tmp_path / "seen").read_text().split())
    assert seen
    assert seen <= {f"{node.node_id},0" for node in wanted}


def test_work_leaves_a_frozen_node_for_one_that_joins_and_with_none_left_the_run_exits_3(tmp_path):
    note = f"open('{tmp_path}/on-' + ray.get_runtime_context().get_node_id(), 'w').close()"
    backend = kernels(tmp_path, "import ray", neg=f"{note}\ntime.sleep(0.1)\nreturn -x")
    with nodes() as cluster:
        first = cluster.add(1)
        pool = f"cluster.address={cluster.address}", "cluster.gpus=1", "cluster.simulate=true", "cluster.wait_s=8"
        cases = suite(tmp_path, vectors("neg", range(100, 500)))
        driver = start(tmp_path, *backend, *cases, *pool, "measure.timeout_s=3", light=True)
        wait_until(lambda: rows(tmp_path) or driver.poll() is not None)
        for process in cluster.processes(first):
            process.suspend()  # for longer than a case may take
        second = cluster.add(1)
        wait_until(lambda: (tmp_path / f"on-{second.node_id}").exists() or driver.poll() is not None)
        cluster.kill(second)
        result = finish(driver)
    assert result.returncode == 3
    assert result.stderr.count("its node died or froze") == 2
    assert "no worker is left" in result.stderr
    assert {(row["status"], row["attempts"]) for row in rows(tmp_path)} == {("passed", 1)}
