"""Fill in a request from the site's profile, and choose the queue that fits it."""

import math
from collections.abc import Iterator

from batchyard.spec.cluster import ClusterSpec, Node, Placement, Queue, ResourcesSpec
from batchyard.spec.durations import to_seconds, to_text
from batchyard.spec.errors import Problem

DEFAULT_TIME = "1h"
LIMIT_CHECKS = ("max-nodes", "min-nodes", "max-time", "max-node-hours", "gpus", "cores", "memory-request")


def place(
    resources: ResourcesSpec, cluster: ClusterSpec, *, debug: bool = False, once_a_node: bool = False
) -> Placement:
    """Fill in the request and choose its queue: the first that fits with the fewest idle GPUs.

    If none fits, this gives the closest, and the checks then name the limit that it breaks.
    """
    queues = candidate_queues(cluster, debug=debug)
    with_gpus = [queue for queue in queues if (node := node_of(cluster, queue)) and node.gpus]
    # If the request does not say whether it wants GPUs, the site's first queue decides.
    if with_gpus and (with_gpus[0] is queues[0] if resources.gpus_per_node is None else resources.gpus_per_node):
        queues = with_gpus
    options = [_on_queue(resources, cluster, queue, once_a_node) for queue in queues]
    options = options or [_on_queue(resources, cluster, None, once_a_node)]
    return min(options, key=lambda option: (sum(_penalties(option)), _idle_gpus(option)))


def _idle_gpus(placement: Placement) -> int:
    """Count the GPUs on each node that would be paid for and not used."""
    return (
        max(0, placement.node.gpus - placement.gpus_per_node) if placement.node and takes_whole_nodes(placement) else 0
    )


def candidate_queues(cluster: ClusterSpec, *, debug: bool = False) -> list[Queue]:
    """Return the site's queues that match the requested partition, QOS, GPU type and constraint."""
    named = [
        queue
        for queue in cluster.queues
        if cluster.partition in (None, queue.partition) and cluster.qos in (None, queue.qos)
    ]
    if cluster.gpu_type:
        named = [queue for queue in named if gpu_type_of(cluster, queue) == cluster.gpu_type] or named
    if constraint := cluster.sbatch.get("constraint"):
        named = [queue for queue in named if queue.constraint == constraint] or named
    # A debug queue is taken only when asked for: sites ration them.
    return [queue for queue in named if queue.debug == debug] or named


def node_of(cluster: ClusterSpec, queue: Queue | None) -> Node | None:
    if queue is None and cluster.partition and cluster.partition not in {known.partition for known in cluster.queues}:
        return None if cluster.queues else cluster.node
    return queue.node if queue and queue.node else cluster.node


def gpu_type_of(cluster: ClusterSpec, queue: Queue | None) -> str | None:
    """Return Slurm's name for a queue's GPUs, if the profile gives one."""
    node = node_of(cluster, queue)
    return node.gpu_type if node else None


def _on_queue(resources: ResourcesSpec, cluster: ClusterSpec, queue: Queue | None, once_a_node: bool) -> Placement:
    node = node_of(cluster, queue)
    gpus = resources.gpus_per_node
    if gpus is None:
        gpus = (resources.ranks_per_node or node.gpus) if node and node.gpus else 0
    ranks = resources.ranks_per_node or (1 if once_a_node else gpus) or 1
    cpus = resources.cpus_per_rank
    if cpus is None and gpus and node:
        per_gpu = cluster.cores_per_gpu or (node.cores or 0) // max(node.gpus, 1)
        cpus = max(1, per_gpu * gpus // ranks) if per_gpu else None
    memory_gb = resources.memory_gb
    if memory_gb is None and gpus and cluster.memory_per_gpu_gb:
        memory_gb = cluster.memory_per_gpu_gb * gpus
    minutes = None
    if resources.time:
        minutes = math.ceil(to_seconds(resources.time) / 60)
    elif cluster.scheduler == "slurm":
        minutes = min(to_seconds(time) for time in (DEFAULT_TIME, queue and queue.max_time) if time) // 60
    return Placement(
        nodes=resources.nodes,
        gpus_per_node=gpus,
        ranks_per_node=ranks,
        cpus_per_rank=cpus,
        memory_gb=memory_gb,
        minutes=minutes,
        partition=cluster.partition or (queue.partition if queue else None),
        qos=cluster.qos or (queue.qos if queue else None),
        queue=queue,
        node=node,
    )


def _penalties(placement: Placement) -> Iterator[float]:
    """Yield a penalty for each broken limit.

    It is lower for a limit that is only just broken, and for the time limit, which requeueing makes up for.
    """
    for problem, ratio in broken_limits(placement):
        yield (1 if problem.key == "resources.time" else 10) + 1 - 1 / ratio


def broken_limits(placement: Placement) -> Iterator[tuple[Problem, float]]:
    """Yield each limit of the queue or its nodes that the request breaks, with the factor by which it does."""
    queue, node, nodes = placement.queue or Queue(), placement.node or Node(), placement.nodes
    name = " with QOS ".join(filter(None, (queue.partition, queue.qos))) or "this site"
    seconds, gpus = (placement.minutes or 0) * 60, placement.gpus_per_node
    cores = (placement.cpus_per_rank or 1) * placement.ranks_per_node
    max_seconds = to_seconds(queue.max_time) if queue.max_time else None
    lower = "Ask for no more than that."
    limits = [
        ("max_nodes", "nodes", nodes, nodes, queue.max_nodes, f"at most {queue.max_nodes} nodes", lower),
        ("min_nodes", "nodes", nodes, queue.min_nodes, nodes, f"no fewer than {queue.min_nodes} nodes",
         "Ask for more, or leave the queue to be chosen."),
        ("max_time", "time", to_text(seconds), seconds, max_seconds, f"at most {to_text(max_seconds or 0)}",
         "Ask for no more than that: a run that needs longer is saved and requeued."),
        ("max_node_hours", "time", to_text(seconds), nodes * seconds / 3600, queue.max_node_hours,
         f"at most {queue.max_node_hours or 0:g} node-hours a job", "Ask for less time or fewer nodes."),
        ("gpus", "gpus_per_node", gpus, gpus, node.gpus or None, f"at most {node.gpus} GPUs a node",
         "Use more nodes instead."),
        ("cores", "cpus_per_rank", placement.cpus_per_rank, cores, node.cores,
         f"at most {node.cores} cores a node, and {placement.ranks_per_node} ranks would take {cores}", lower),
        ("memory_gb", "memory_gb", placement.memory_gb, placement.memory_gb or 0, node.memory_gb,
         f"at most {node.memory_gb or 0:g} GB a node", lower),
    ]  # fmt: skip
    for rule, key, value, asked, most, allowed, fix in limits:
        if most is not None and asked > most:
            check = rule.replace("_gb", "_request").replace("_", "-")
            if rule in queue.unconfirmed:
                reason = f"{name} is reported to allow {allowed} (unconfirmed)"
                yield Problem(f"resources.{key}", value, reason, check=check, level="warning"), asked / most
            else:
                yield Problem(f"resources.{key}", value, f"{name} allows {allowed}", fix, check), asked / most


def takes_whole_nodes(placement: Placement) -> bool:
    return bool(placement.queue and placement.queue.whole_nodes)


def shared_node(placement: Placement, runs: int) -> Placement:
    """Return the request of a job that holds several one-GPU runs side by side on one node."""
    memory_gb = placement.memory_gb and placement.memory_gb * runs
    return placement.model_copy(update={"gpus_per_node": runs, "ranks_per_node": runs, "memory_gb": memory_gb})
