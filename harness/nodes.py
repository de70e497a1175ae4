"""A Ray cluster of several nodes on this machine, with logical GPUs, listening on loopback only."""

import contextlib
import os
import secrets
import shutil
import tempfile
from unittest import mock

import psutil

from orchestrator.actors.cluster import import_offline_ray

_TOKEN = secrets.token_hex(32)
# Ray takes 15 to 60 s to declare a node dead. The product does not depend on how long.
_QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_timeout_ms": 3000}


class Nodes:
    def __init__(self, cluster):
        self._cluster = cluster
        self.address = cluster.address

    def add(self, gpus, *kinds):
        resources = {f"accelerator_type:{kind}": 1 for kind in kinds or ["A100"]}
        return self._cluster.add_node(
            num_cpus=0, num_gpus=gpus, resources=resources, node_ip_address="127.0.0.1", object_store_memory=80 << 20
        )

    def processes(self, node):
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    def workers(self, node):
        found = []
        for process in self.processes(node):
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and "ray::Worker" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self, node):
        for process in self.processes(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def nodes():
    """While it is open, drivers started from this process inherit its token."""
    folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
    with mock.patch.dict(os.environ, RAY_TMPDIR=folder, TMPDIR=folder, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_TOKEN):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        import_offline_ray()
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(
                num_cpus=0,
                num_gpus=0,
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                object_store_memory=80 << 20,
                _system_config=_QUICK,
            )
            found = Nodes(cluster)
            yield found
        finally:
            for node in list(cluster.worker_nodes):
                found.kill(node)
            cluster.shutdown()
            shutil.rmtree(folder, ignore_errors=True)
