"""Attached clusters: separate Ray nodes on loopback, with logical GPUs."""

import os
import shlex
import socket
import subprocess
import sys

import pytest

from harness import warm
from harness.helpers import ROOT, kernels, rows, suite, vectors, wait_until
from harness.nodes import nodes
from orchestrator.actors import cluster as clusters
from orchestrator.actors import gpu_nodes
from orchestrator.config import ClusterConfig
from orchestrator.errors import Exit, UserError
from tests.platform.stand_ins import A100_40, A100_80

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


def test_an_address_where_nothing_answers_is_refused(here, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and not listening
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{ours.getsockname()[1]}")
        result = here()
    assert (result.returncode, "No Ray cluster answers" in result.stderr) == (2, True)


def test_a_machine_that_is_not_a_node_is_told_how_to_join(here):
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        result = here(f"cluster.address={address}")
    assert result.returncode == 2
    assert f"ray start --address={address} --num-cpus=0 --num-gpus=0" in result.stderr


def test_a_cluster_on_another_ray_gets_the_command_that_matches_it(monkeypatch):
    from ray._private import utils

    with pytest.raises(RuntimeError) as mismatch:
        utils.check_version_info({"ray_version": "2.12.0", "python_version": "3.11.0"}, "a node")
    assert "Run pip install ray==2.12.0" in clusters._why_not_attached(mismatch.value)


def test_a_sweep_asks_for_its_pool_waits_for_it_and_keeps_to_one_size_of_gpu(tmp_path, here, monkeypatch):
    import ray

    def models_here():
        mine = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        return (A100_80 if "accelerator_type:A100-80G" in mine["Resources"] else A100_40,) * int(
            mine["Resources"]["GPU"]
        )

    def asked_for():
        groups = ray.util.placement_group_table().values()
        return [list(group["bundles"].values()) for group in groups if group["state"] != "REMOVED"]

    def autoscale():
        """It is called while the sweep waits."""
        if asked_for() == [[{"GPU": 1, "accelerator_type:A100": 0.001}] * 2] and not large:
            large.append(cluster.add(2, "A100", "A100-80G"))

    monkeypatch.setattr(gpu_nodes, "_models_here", models_here)
    note = f"open('{tmp_path}/on-' + HERE.place.node, 'w').close()"
    job = (
        *kernels(tmp_path, "from harness.light_workers import HERE", neg=f"{note}\nreturn -x"),
        *suite(tmp_path, vectors("neg", range(1, 40))),
    )
    with nodes() as cluster:
        address, large = f"cluster.address={cluster.address}", []
        result = here(*job, address, "cluster.wait_s=0.1")
        assert (result.returncode, "has no GPU. Use cluster=cpu" in result.stderr, rows(tmp_path)) == (2, True, [])

        cluster.add(4)
        config = ClusterConfig(gpus=2, gpu_type="A100", gpu_memory_gb=80, address=cluster.address, wait_s=120)
        with pytest.raises(UserError) as stopped, clusters.connect(config, interrupted=asked_for):
            pass
        assert stopped.value.code is Exit.INTERRUPTED
        with clusters.connect(config, interrupted=autoscale) as demand:
            assert (demand.workers, demand.model) == (2, A100_80)
            wait_until(lambda: not asked_for() and ray.available_resources().get("GPU") == 6)

        pool = "cluster.gpus=2", "cluster.gpu_memory_gb=80", "cluster.simulate=true"
        result = here(*job, address, *pool, light=True)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.glob("on-*")] == [f"on-{large[0].node_id}"]


def test_a_mixed_shared_cluster_whose_nodes_cannot_see_the_drivers_files(tmp_path, here):
    if subprocess.run("unshare -rm mount -t tmpfs none /mnt", shell=True, capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    source, private = tmp_path / "source", tmp_path / "private"
    source.mkdir(), private.mkdir()
    seen = f"HERE.place.node + ',%d ' % len(os.listdir('{private}'))"
    note = f"open('{tmp_path}/seen', 'a').write({seen})"
    backend = kernels(
        source, "from harness.light_workers import HERE\nfrom helper import minus", neg=f"{note}\nreturn minus(x)"
    )
    (source / "kernels/helper.py").write_text("def minus(x): return -x")
    (source / "kernels/.gitignore").write_text("helper.py")
    cases = suite(source, vectors("neg", range(100, 120)))
    with nodes() as cluster:
        wanted = [cluster.add(2), cluster.add(1)]
        cluster.add(2, "H100")
        address = f"cluster.address={cluster.address}"
        result = here(address)
        assert (result.returncode, "a run takes one model" in result.stderr) == (2, True)

        command = [warm.python(), "-c", NEIGHBOUR, cluster.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as neighbour:
            before = neighbour.stdout.readline()
            result = here(address, "cluster=8xA100", "cluster.wait_s=0.1")
            assert result.returncode == 2
            assert "1 of them are in use by other jobs. Use cluster.gpus=2 cluster.gpu_type=A100" in result.stderr

            pool = address, "cluster=8xA100", "cluster.gpus=2", "cluster.simulate=true"
            sweep = shlex.join([sys.executable, "-m", "harness.light_workers", *backend, *cases, *pool])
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
