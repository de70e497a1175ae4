"""The versions of Ray that have been tried."""

from importlib import metadata

from orchestrator.platform.findings import SetupFinding, Severity

# Embedded Ray is kept off the network through private names. Before adding a version here and in pyproject.toml,
# run `python -m benchmarks.cluster.setups embedded hosts` under it.
TRIED = ("2.58", "2.59", "2.60", "2.61")


def check_ray(embedded: bool) -> SetupFinding:
    version = metadata.version("ray")
    if ".".join(version.split(".")[:2]) in TRIED:
        return SetupFinding("Ray", Severity.OK, f"Ray {version}")
    span = f"{TRIED[0]} to {TRIED[-1]}"
    if not embedded:
        return SetupFinding("Ray", Severity.WARNING, f"Ray {version} has not been tried", f"If it fails, use {span}")
    found = f"Ray {version} is not known to stay off the network when it is embedded"
    cure = f"Run pip install 'ray=={TRIED[-1]}.*' ({span} work), or attach to a cluster with cluster.address"
    return SetupFinding("Ray", Severity.FAULT, found, cure)
