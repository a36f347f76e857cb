"""Check a request against the site's profile."""

from collections.abc import Iterator

from batchyard.hpc_tech.placement import broken_limits, gpu_type_of, takes_whole_nodes
from batchyard.spec.cluster import ClusterSpec, Placement
from batchyard.spec.errors import Level, Problem, nearest

_ONLY_FOR_SLURM = ("account", "partition", "qos", "gpu_type", "slurm_cluster", "sbatch", "host")


def check_site(cluster: ClusterSpec, placement: Placement) -> Iterator[Problem]:
    if cluster.scheduler == "local":
        if placement.nodes > 1:
            fix = "Use resources.ranks_per_node for more ranks here, or a cluster such as cluster=slurm."
            yield Problem("resources.nodes", placement.nodes, "cluster=local has 1 node", fix, "local-nodes")
        for key in filter(lambda key: getattr(cluster, key), _ONLY_FOR_SLURM):
            reason, fix = (
                "means nothing to cluster=local, which would run this right here",
                "Add cluster=slurm or a site.",
            )
            yield Problem(f"cluster.{key}", getattr(cluster, key), reason, fix, "local-cluster")
    else:
        if cluster.requires_account and not cluster.account:
            fix = "Add cluster.account=YOUR_PROJECT."
            yield Problem("cluster.account", None, f"{cluster.name} requires an account", fix, "account")
        yield from _check_queue_names(cluster, placement)
        yield from _check_gpu_type(cluster, placement)
        yield from (problem for problem, _ in broken_limits(placement))
        yield from _check_refused_options(cluster, placement)
    yield from _check_shape(cluster, placement)


def _check_queue_names(cluster: ClusterSpec, placement: Placement) -> Iterator[Problem]:
    if placement.queue or not cluster.queues:
        return
    unknown = False
    for key in ("partition", "qos"):
        given, known = getattr(cluster, key), {getattr(queue, key) for queue in cluster.queues} - {None}
        if given and given not in known:
            unknown = True
            fix = nearest(given, known) or "Leave it out."
            yield Problem(f"cluster.{key}", given, f"not in {cluster.name}'s profile", fix, "queue")
    if not unknown:
        reason = f"{cluster.name} does not offer it on the partition {cluster.partition}"
        yield Problem("cluster.qos", cluster.qos, reason, "Leave out one of the two.", "queue")


def _check_gpu_type(cluster: ClusterSpec, placement: Placement) -> Iterator[Problem]:
    asked, offered = cluster.gpu_type, gpu_type_of(cluster, placement.queue)
    if not asked or not placement.gpus_per_node or asked == offered:
        return
    known = {name for queue in (None, *cluster.queues) if (name := gpu_type_of(cluster, queue))}
    if offered and asked in known:
        reason = f"the queue that cluster.partition and cluster.qos name has {offered}"
        yield Problem("cluster.gpu_type", asked, reason, "Leave those out.", "queue")
    elif offered:
        yield Problem("cluster.gpu_type", asked, f"not in {cluster.name}'s profile", nearest(asked, known), "queue")
    elif cluster.gpu_option == "none":
        reason = f"{cluster.name}'s jobs do not ask Slurm for GPUs"
        yield Problem("cluster.gpu_type", asked, reason, "Choose them with cluster.partition.", "queue")


def _check_refused_options(cluster: ClusterSpec, placement: Placement) -> Iterator[Problem]:
    asked = {name.replace("_", "-"): (f"cluster.sbatch.{name}", value) for name, value in cluster.sbatch.items()}
    if placement.memory_gb:
        asked["mem"] = ("resources.memory_gb", f"{placement.memory_gb:g}")
    for rule in cluster.refuses:
        key, value = asked.get(rule.option, ("", None))
        if value not in (None, False) and rule.containing in str(value):
            reason = f"{cluster.name} refuses --{rule.option}: {rule.reason}"
            level: Level = "warning" if rule.unconfirmed else "error"
            yield Problem(key, value, reason, "Leave it out.", "refused-option", level)


def _check_shape(cluster: ClusterSpec, placement: Placement) -> Iterator[Problem]:
    gpus, ranks, node = placement.gpus_per_node, placement.ranks_per_node, placement.node
    if 0 < gpus < ranks:
        reason = f"exceeds the {gpus} GPUs a node, and ranks cannot share one"
        yield Problem("resources.ranks_per_node", ranks, reason, "Leave it out: one rank a GPU.", "ranks-per-gpu")
    least = (cluster.min_cores_per_gpu or 0) * gpus
    if (placement.cpus_per_rank or 1) * ranks < least:
        reason = f"{cluster.name} requires {cluster.min_cores_per_gpu} cores a GPU"
        fix = f"Leave it out, or ask for {-(-least // ranks)}."
        yield Problem("resources.cpus_per_rank", placement.cpus_per_rank, reason, fix, "cores-per-gpu")
    if node and takes_whole_nodes(placement) and gpus < node.gpus:
        reason = f"the node's {node.gpus} GPUs are billed whole"
        fix = "One-GPU points of a sweep can share it with sweep.share_node=true."
        yield Problem("resources.gpus_per_node", gpus, reason, fix, "idle-gpus", "warning")
