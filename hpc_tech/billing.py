"""What a job costs, in the site's own unit."""

import math

from batchyard.hpc_tech.placement import takes_whole_nodes
from batchyard.spec.cluster import ClusterSpec, Placement


def job_cost(cluster: ClusterSpec, placement: Placement) -> float:
    """The cost of one job that runs to its time limit."""
    if cluster.scheduler == "local":
        return 0.0
    rate = (placement.queue and placement.queue.per_node_hour) or cluster.billing.per_node_hour
    return placement.nodes * (placement.minutes or 0) / 60 * rate * _billed_share(cluster, placement)


def _billed_share(cluster: ClusterSpec, placement: Placement) -> float:
    billing, node = cluster.billing, placement.node
    # What a passed-through option adds is not in the placement, so the most that it could cost is stated.
    may_take_all = any(value and name.startswith(("exclusive", "mem")) for name, value in cluster.sbatch.items())
    if not billing.shares or node is None or takes_whole_nodes(placement) or may_take_all:
        return 1.0
    shares = {
        "gpus": placement.gpus_per_node / (node.gpus or math.inf),
        "cores": (placement.cpus_per_rank or 1) * placement.ranks_per_node / (billing.cores or node.cores or math.inf),
        "memory": (placement.memory_gb or 0) / (billing.memory_gb or node.memory_gb or math.inf),
    }
    share = min(1.0, max(shares[name] for name in billing.shares))
    return math.ceil(share * node.gpus) / node.gpus if billing.round_up_to_gpus and node.gpus else share
