"""Once this is imported, the raylets that a process starts do not wait for their agents.

A raylet dies unless its agents name their ports within 15 s, which several hosts on a few busy cores cannot meet.
So the ports are chosen and named for them. That is safe only in a network namespace that nothing else uses.
"""

import inspect
import random
from pathlib import Path

from orchestrator.backends.loading.after_import import after_import

_PORTS = ["metrics_agent_port", "metrics_export_port", "runtime_env_agent_port", "dashboard_agent_listen_port"]


def _choose_ports(services):
    start_raylet = services.start_raylet

    def start(*args, **kwargs):
        given = inspect.signature(start_raylet).bind(*args, **kwargs).arguments
        ports = dict(zip(_PORTS, random.sample(range(20000, 30000), len(_PORTS)), strict=True))
        for name, port in ports.items():
            Path(given["session_dir"], f"{name}_{given['node_id']}").write_text(str(port))
        return start_raylet(*args, **kwargs | ports)

    services.start_raylet = start


after_import("ray._private.services", _choose_ports)
