"""What a job costs, in the site's own unit."""

import math

from batchyard.hpc_tech.placement import takes_whole_nodes
from batchyard.spec.cluster import ClusterSpec, Placement


def job_cost(cluster: ClusterSpec, placement: Placement) -> float:
    """Return the cost of one job that runs to its time limit."""
    return allocation_cost(cluster, placement, 60 * (placement.minutes or 0))


def allocation_cost(
    cluster: ClusterSpec, placement: Placement, seconds: float, gpus: int | None = None, memory_gb: float | None = None
) -> float:
    """Return the cost of holding a placement's nodes for `seconds`.

    `gpus` and `memory_gb` are what Slurm gave each node, if known. The cores are always those that were asked for,
    since some sites' Slurm counts threads.
    """
    if cluster.scheduler == "local":
        return 0.0
    # An option in `cluster.sbatch` may take more than the placement says, so whole nodes are assumed until it is known.
    unknown = ("exclusive",) if memory_gb else ("exclusive", "mem")
    may_take_all = any(value and name.startswith(unknown) for name, value in cluster.sbatch.items())
    if gpus or memory_gb:
        given = {"gpus_per_node": gpus or placement.gpus_per_node, "memory_gb": memory_gb or placement.memory_gb}
        placement = placement.model_copy(update=given)
    rate = (placement.queue and placement.queue.per_node_hour) or cluster.billing.per_node_hour
    return placement.nodes * seconds / 3600 * rate * (1.0 if may_take_all else _billed_share(cluster, placement))


def _billed_share(cluster: ClusterSpec, placement: Placement) -> float:
    """Return the share of each node that a job pays for."""
    billing, node = cluster.billing, placement.node
    if not billing.shares or node is None or takes_whole_nodes(placement):
        return 1.0
    shares = {
        "gpus": placement.gpus_per_node / (node.gpus or math.inf),
        "cores": (placement.cpus_per_rank or 1) * placement.ranks_per_node / (billing.cores or node.cores or math.inf),
        "memory": (placement.memory_gb or 0) / (billing.memory_gb or node.memory_gb or math.inf),
    }
    share = min(1.0, max(shares[name] for name in billing.shares))
    return math.ceil(share * node.gpus) / node.gpus if billing.round_up_to_gpus and node.gpus else share
