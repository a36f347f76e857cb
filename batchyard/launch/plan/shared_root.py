"""Check that the nodes which a job may run on can see the root folder."""

import socket
from collections.abc import Iterator
from pathlib import Path

from batchyard.hpc_tech.storage import node_local_folder
from batchyard.slurm import limits
from batchyard.spec.errors import Problem
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec


def check_shared_root(spec: PlannedSpec, on_site: bool) -> Iterator[Problem]:
    if spec.cluster.scheduler == "local" or not (folder := node_local_folder(Path(spec.root), spec.cluster)):
        return
    reason = f"compute nodes do not share {folder} with this machine, so the job would not find its files"
    fix = "Choose a shared folder with root=DIR or $BATCHYARD_ROOT."
    if not on_site:
        # A dry run elsewhere has another root than the submission will.
        yield Problem("root", spec.root, f"on {spec.cluster.name}, {reason}", fix, "shared-root", "warning")
    elif not _runs_here(spec.cluster.slurm_cluster, spec.placement.partition):
        yield Problem("root", spec.root, reason, fix, "shared-root")


@remembered
def _runs_here(cluster: str | None, partition: str | None) -> bool:
    """Return whether this machine is the partition's only node, according to Slurm."""
    here = ("localhost", socket.gethostname().partition(".")[0])
    nodes = limits.of(cluster).node_names(partition)
    return bool(nodes) and all(
        any(name.startswith("127.") or name.partition(".")[0] in here for name in names) for names in nodes
    )
