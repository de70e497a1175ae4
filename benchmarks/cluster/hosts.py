"""Several hosts on this machine, each with its own network, processes, name and temporary folder. It needs root.

They are joined by a bridge inside a network namespace that has no route out, and all that they run ends with it.
"""

import os
import subprocess
import sys
from pathlib import Path

from harness.helpers import wait_until

_UNSHARE = ["unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc", "--kill-child"]
_SUBNET = "10.77.0"


def isolated(*argv):
    """Runs Python in such a namespace, and returns its exit code. The shell is there to reap orphans."""
    script = 'ip link set lo up && "$@"; exit $?'
    return subprocess.run([*_UNSHARE, "sh", "-c", script, "sh", sys.executable, *argv]).returncode


class Host:
    def __init__(self, name, number, folder, env):
        self.name, self.address, self.folder = name, f"{_SUBNET}.{number}", folder
        self.env = env
        ready = folder / f"{name}.ready"
        setup = f'hostname {name} && mount -t tmpfs none "$TMPDIR" && ip link set lo up && touch {ready}'
        outer = subprocess.Popen([*_UNSHARE, "sh", "-c", f"{setup} && sleep infinity; exit"], env=env)
        wait_until(ready.exists)
        self._pid = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().split()[0]
        _ip(f"link add {name} master hosts up type veth peer name eth0 netns {self._pid}")
        self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")

    def start(self, script, **options):
        command = ["nsenter", "--all", f"--target={self._pid}", "bash", "-ec", f"cd {self.folder}\n{script}"]
        return subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, **options)

    def run(self, script, expect=0):
        """Returns what it printed. That goes through a file, since a daemon would keep a pipe open."""
        with (self.folder / f"{self.name}.log").open("w+") as log:
            code = self.start(script, stdout=log, stderr=log).wait(900)
            log.seek(0)
            printed = log.read()
        if code != expect:
            self.start("cat $TMPDIR/ray/session_latest/logs/raylet.err | head -n 5").wait()
            raise AssertionError(f"{script} exited {code} on {self.name}:\n{printed}")
        return printed


def hosts(folder, *names):
    """Call it once, inside `isolated`. The first can also be reached as HEAD. They share a home folder."""
    table = [f"{_SUBNET}.{number} {name}{' HEAD' * (number == 1)}" for number, name in enumerate(names, 1)]
    (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *table, ""]))
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    _ip("link add hosts up type bridge")
    (folder / "t").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"HOME": str(folder), "TMPDIR": str(folder / "t"), "RAY_USAGE_STATS_ENABLED": "0"}
    return [Host(name, number, folder, dict(env)) for number, name in enumerate(names, 1)]


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)
