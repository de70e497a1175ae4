"""Runs the recipes of docs/clusters.md as they are written, on hosts that are namespaces of this machine.

    python -m benchmarks.cluster.setups [embedded] [hosts] [job] [autoscaler] [autoscaler_v2] [slurm]

It needs root, iproute2 and strace; for `job`, ray[default]; and for `slurm`, Debian's slurmctld, slurmd,
slurm-client and munge. The GPUs are logical, so `python` is a script that adds cluster.simulate=true, a small suite, a
long wait and a local lake. To try another Ray, put it first in PYTHONPATH.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from benchmarks.cluster.hosts import hosts, isolated
from harness.helpers import ROOT, kernels, rows, suite, vectors, wait_until

CASES = 160
FOUR_A100 = {"GPU": 4, "accelerator_type:A100": 1}
SWEEP = "python -m orchestrator cluster=8xA100 cluster.address=HEAD:6379"
_HEAD_ID = "f" * 51 + "0" * 5  # Ray's fake provider knows its head by this.
# The second autoscaler reads the fake provider's defaults from a file that Ray's wheel leaves out.
_FAKE_DEFAULTS = """
from orchestrator.backends.loading.after_import import after_import
after_import("ray.autoscaler._private.providers", lambda it: it._DEFAULT_CONFIGS.update(fake_multinode=lambda: "{}"))
"""


def recipe(heading):
    """The first block of code under a heading."""
    text = (ROOT / "docs/clusters.md").read_text()
    return re.search(rf"### {heading}\n.*?```sh\n(.*?)```", text, re.DOTALL)[1]


def prepare(folder):
    job = [*kernels(folder, neg="time.sleep(0.05)\nreturn -x"), *suite(folder, vectors("neg", range(1, CASES + 1)))]
    added = shlex.join([*job, "cluster.simulate=true", "cluster.wait_s=600", f"lake.uri={folder}/results"])
    added += " ${RAY_ADDRESS:+cluster.address=$RAY_ADDRESS}"  # A simulation alone does not read it.
    scripts = {"python": f'{sys.executable} "$@" {added}', "ray": f'{sys.executable} -m ray.scripts.scripts "$@"'}
    (folder / "bin").mkdir()
    for name, line in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\nexec {line}\n")
        (folder / "bin" / name).chmod(0o755)
    (folder / "bin/sitecustomize.py").write_text("import benchmarks.cluster.patient_raylets")
    os.environ["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), f"{folder}/bin"]))
    os.environ["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = str(200 << 20)


def measured_on(folder):
    """The hosts that the rows came from, once it is seen that each case passed once. It empties the lake."""
    found = rows(folder)
    assert (
        sorted(row["status"] for row in found) == ["passed"] * CASES == ["passed"] * len({r["case_id"] for r in found})
    )
    shutil.rmtree(folder / "results")
    return sorted({row["host"] for row in found})


def by_hand(folder):
    """Returns a head and a runner that has not joined, of a cluster with two nodes of four GPUs."""
    head, node, runner = hosts(folder, "first", "second", "runner")
    export, token, start_head, join, sweep = recipe("By hand").splitlines()
    assert sweep == SWEEP
    for host in (head, node, runner):
        host.env.update(word.split("=") for word in export.partition("#")[0].split()[1:])
    for host in (head, node):
        host.env["RAY_OVERRIDE_RESOURCES"] = json.dumps(FOUR_A100)
    head.run(f"{token}\n{start_head}")
    node.run(join)
    return head, runner


def try_embedded(folder):
    (host,) = hosts(folder, "first")
    (folder / "bin/sitecustomize.py").unlink()  # Here, Ray has to be just as the product starts it.
    host.run("ip route add default dev eth0")  # It leads to an empty bridge, and lets Ray find an address to prefer.
    calls = "connect,bind,sendto,sendmsg,sendmmsg"
    host.run(f"strace -f --seccomp-bpf -qq -e trace={calls} -o trace python -m orchestrator cluster.gpus=1")
    trace = (folder / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, addresses
    assert "htons(53)" not in trace
    return f"measured on {measured_on(folder)}; the only addresses used were {sorted(addresses)}"


def try_hosts(folder):
    head, runner = by_hand(folder)
    head.run(SWEEP)
    assert measured_on(folder) == ["first", "second"]
    started = time.monotonic()
    refusal, refused_s = runner.run(SWEEP, expect=2), time.monotonic() - started
    joined = recipe("From a CI runner")
    assert joined.splitlines()[0] in refusal
    runner.run(joined)
    assert measured_on(folder) == ["first", "second"]
    return f"both nodes measured, from the head and from a runner, which was told in {refused_s:.1f} s to join first"


def try_job(folder):
    _, runner = by_hand(folder)
    for name in ("kernels", "rows.csv"):  # Only these go up as the job's folder.
        (folder / "job").mkdir(exist_ok=True)
        (folder / name).rename(folder / "job" / name)
    runner.run("cd job\n" + recipe("As a Ray job"))
    assert measured_on(folder) == ["first", "second"]
    return "submitted from a host outside the cluster, and both nodes measured"


def try_autoscaler(folder, v2=False):
    """Ray's `AutoscalingCluster` is not used, since it stops every Ray that it can see."""
    group = {"resources": FOUR_A100 | {"CPU": 0}, "node_config": {}, "min_workers": 0, "max_workers": 2}
    groups = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "h100": group | {"resources": {"CPU": 0, "GPU": 8, "accelerator_type:H100": 1}},
        "a100": group,
    }
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True, "head_node_id": _HEAD_ID}
    config = {"cluster_name": "trial", "max_workers": 4, "idle_timeout_minutes": 0.2, "upscaling_speed": 8}
    config |= {"available_node_types": groups, "head_node_type": "ray.head.default", "auth": {}, "file_mounts": {}}
    steps = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    config |= {f"{step}_commands": [] for step in steps} | {"cluster_synced_files": []}
    provider["launch_multiple"] = v2
    (folder / "autoscaler.json").write_text(json.dumps(config | {"provider": provider}))
    with (folder / "bin/sitecustomize.py").open("a") as file:
        file.write(_FAKE_DEFAULTS.format(folder / "autoscaler.json"))
    (head,) = hosts(folder, "first")
    head.env |= {"RAY_AUTH_MODE": "token", "RAY_worker_niceness": "0", "RAY_enable_autoscaler_v2": str(int(v2))}
    fake = f"RAY_FAKE_CLUSTER=1 RAY_CLOUD_INSTANCE_ID={_HEAD_ID} RAY_OVERRIDE_NODE_ID_FOR_TESTING={_HEAD_ID}"
    start = "ray start --head --num-cpus=0 --include-dashboard=false --autoscaling-config=autoscaler.json"
    head.run(f"ray get-auth-token --generate\n{fake} {start}")
    printed = head.run(f"{SWEEP} || {{ tail -n 40 t/ray/session_latest/logs/monitor.*; false; }}")
    assert "The cluster has no GPU" in printed and "8 x simulated A100" in printed
    measured_on(folder)
    count = f"{sys.executable} -c \"import ray; ray.init('auto'); print('left:', ray.cluster_resources())\""
    assert "H100" not in head.run(count)
    wait_until(lambda: "'GPU'" not in head.run(f"sleep 10; {count}"), timeout=300)
    return "it went from no GPU to eight A100s, and back"


def try_autoscaler_v2(folder):
    return try_autoscaler(folder, v2=True)


def try_slurm(folder):
    first, second = hosts(folder, "first", "second")
    start_slurm(folder, first, second)
    printed = first.run(recipe("Slurm, on one node"))
    assert "8 x simulated A100" in printed and len(measured_on(folder)) == 1
    (folder / "job.sh").write_text(recipe("Slurm, on several nodes"))
    first.env["RAY_OVERRIDE_RESOURCES"] = json.dumps(FOUR_A100)
    first.run("RAY_AUTH_MODE=token ray get-auth-token --generate\nsbatch --wait job.sh || { cat slurm-*.out; false; }")
    assert measured_on(folder) == ["first", "second"]
    return f"{first.run('srun --version').strip()} ran srun on one node, and sbatch on two"


def start_slurm(folder, *nodes):
    """Each node claims 16 cores, and eight GPUs whose device files are copies of /dev/null."""
    munge = f"{folder}/t/munge"
    settings = f"""ClusterName=trial SlurmctldHost={nodes[0].name} SlurmUser=root AuthInfo=socket={munge}.socket
        StateSaveLocation={folder}/t/state SlurmdSpoolDir={folder}/t/spool SlurmctldPidFile={folder}/t/ctld.pid
        SlurmdPidFile={folder}/t/d.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU GresTypes=gpu SlurmdParameters=config_overrides"""
    names = ",".join(node.name for node in nodes)
    lines = [*settings.split(), f"NodeName={names} CPUs=16 Gres=gpu:8", "PartitionName=all Nodes=ALL Default=YES"]
    (folder / "slurm.conf").write_text("\n".join([*lines, ""]))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/t/gpu[0-7]\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    files = " ".join(f"--{name}={munge}.{name}" for name in ("socket", "pid-file", "log-file", "seed-file"))
    for node in nodes:
        node.env["SLURM_CONF"] = str(folder / "slurm.conf")
        node.run("for n in 0 1 2 3 4 5 6 7; do mknod t/gpu$n c 1 3; done\nmkdir t/state t/spool")
        node.run(f"munged --force --key-file={folder}/munge.key {files}")
        for daemon in ["slurmctld", "slurmd"] if node is nodes[0] else ["slurmd"]:
            node.run(f"{daemon} -L $TMPDIR/{daemon}.log || {{ cat $TMPDIR/{daemon}.log; false; }}")
    wait_until(lambda: nodes[0].run("sinfo --noheader --format=%D,%T").strip() == f"{len(nodes)},idle")


TRIALS = {name.removeprefix("try_"): trial for name, trial in globals().items() if name.startswith("try_")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help="by default, all of them")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)  # One trial and its folder, already isolated.
    args = parser.parse_args()
    if args.inside:
        name, folder = args.inside[0], Path(args.inside[1])
        prepare(folder)
        print(f"{name}, on Ray {metadata.version('ray')}: {TRIALS[name](folder)}", flush=True)
        return 0
    if set(args.trials) - set(TRIALS):
        return f"The trials are {', '.join(TRIALS)}."
    codes = []
    for name in args.trials:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Ray's sockets need a short path.
            codes.append(isolated("-m", "benchmarks.cluster.setups", "--inside", name, folder))
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
