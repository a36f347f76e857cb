"""Turn a placement into sbatch and srun options."""

import math
import re
import shlex
from collections.abc import Iterator

from batchyard.hpc_tech.placement import takes_whole_nodes
from batchyard.hpc_tech.secrets import UNSEALING_LINES
from batchyard.hpc_tech.software import activation_lines
from batchyard.spec.cluster import ClusterSpec, Placement
from batchyard.spec.errors import Problem

# Options that the plan, its checks and its cost rest on, with the key that sets each.
_MANAGED = {
    "resources.nodes": "nodes",
    "resources.ranks_per_node": "ntasks ntasks-per-node ntasks-per-gpu",
    "resources.gpus_per_node": "gpus gpus-per-node gpus-per-task",
    "resources.cpus_per_rank": "cpus-per-task cpus-per-gpu",
    "resources.time": "time",
    "cluster.account": "account",
    "cluster.partition": "partition",
    "cluster.qos": "qos",
    "cluster.requeue": "requeue no-requeue",
    "recovery.warning": "signal",
    "sweep.throttle": "array",
    "wait": "wait",
    "dry_run": "test-only",
    "command.line": "wrap",
    "root": "chdir",
    "cluster.slurm_cluster": "clusters",
}


def _passed_through(cluster: ClusterSpec) -> dict[str, str | bool | None]:
    return {name.lstrip("-").replace("_", "-"): value for name, value in cluster.sbatch.items()}


def _owner_of(option: str) -> str | None:
    """Return the key that sets an sbatch option, even if the option is abbreviated, as in `cluster` or `part`."""
    owners = {name: owner for owner, names in _MANAGED.items() for name in names.split()}
    return owners.get(option) or next((owners[name] for name in owners if option and name.startswith(option)), None)


def gpus_in_gres(gres: str) -> int:
    """Count the GPUs in a GRES list. Entries look like gpu[:TYPE][:COUNT], where a type may be all digits."""
    entries = (re.fullmatch(r"(?:gres[/:])?gpu(?::.*?)??(?::(\d+))?", entry) for entry in gres.split(","))
    return sum(int(entry[1] or 1) for entry in entries if entry)


def check_passed_options(cluster: ClusterSpec, placement: Placement) -> Iterator[Problem]:
    for name, value in _passed_through(cluster).items():
        key = f"cluster.sbatch.{name}"
        if owner := _owner_of(name):
            yield Problem(key, value, "batchyard sets this option", f"Use {owner} instead.", "managed-option")
        elif cluster.mail and name.startswith("mail"):
            yield Problem(key, value, "cluster.mail sets this option", "Leave one of them out.", "managed-option")
        elif not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            fix = "Write it like cluster.sbatch.mail-type."
            yield Problem(key, value, "not the long name of an sbatch option", fix)
    gres = str(cluster.sbatch.get("gres"))
    if (gpus := gpus_in_gres(gres)) and gpus != placement.gpus_per_node:
        reason, fix = f"the plan has {placement.gpus_per_node} GPUs a node", f"Set resources.gpus_per_node={gpus} too."
        yield Problem("cluster.sbatch.gres", gres, reason, fix, "managed-option")
    named = {f"cluster.{key}": getattr(cluster, key) for key in ("account", "partition", "qos")}
    named["cluster.queues"] = placement.queue and placement.queue.constraint
    for key, value in (named | {f"cluster.sbatch.{name}": value for name, value in cluster.sbatch.items()}).items():
        if isinstance(value, str) and re.search(r"[\r\n]", value):
            yield Problem(key, repr(value), "an #SBATCH line cannot hold a line break", "Remove it.")


def _gpu_request(cluster: ClusterSpec, placement: Placement) -> str | None:
    """Return the value for the sbatch option that `cluster.gpu_option` names."""
    option, gpus = cluster.gpu_option, placement.gpus_per_node
    if not gpus or option == "none":
        return None
    kind = cluster.gpu_type or (placement.node and placement.node.gpu_type)
    count = gpus // placement.ranks_per_node if option == "gpus-per-task" else gpus
    request = f"{kind}:{count}" if kind else str(count)
    return f"gpu:{request}" if option == "gres" else request


def _constraint(of_queue: str, of_user: bool | str | None) -> str:
    """Return a --constraint that asks for both the queue's features and the user's."""
    if not isinstance(of_user, str) or of_user == of_queue:
        return of_queue
    # Slurm reads & and | from left to right, and takes no parentheses within others.
    return "&".join(f"({part})" if "|" in part and not set(part) & set("([") else part for part in (of_queue, of_user))


def sbatch_options(cluster: ClusterSpec, placement: Placement, warning_seconds: int) -> dict[str, str | int | bool]:
    options: dict[str, str | int | bool | None] = {
        "clusters": cluster.slurm_cluster,
        "account": cluster.account,
        "partition": placement.partition,
        "qos": placement.qos,
        "nodes": placement.nodes,
        "ntasks-per-node": placement.ranks_per_node,
        "cpus-per-task": placement.cpus_per_rank,
        "mem": f"{math.ceil(placement.memory_gb)}G" if placement.memory_gb else None,
        "time": placement.minutes,
        "requeue" if cluster.requeue else "no-requeue": True,
        # B: only the batch script is signalled, and it passes the warning on.
        "signal": f"B:USR2@{min(warning_seconds, 65535)}",
        cluster.gpu_option: _gpu_request(cluster, placement),
        "mail-user": cluster.mail,
        # Until the supervisor starts: see launch/job/mail.py.
        "mail-type": "FAIL" if cluster.mail else None,
    }
    passed = _passed_through(cluster)
    if options.get("gres") and isinstance(extra := passed.get("gres"), str) and "gpu" not in extra:
        passed["gres"] = f"{options['gres']},{extra}"
    if placement.queue and placement.queue.constraint:
        passed["constraint"] = _constraint(placement.queue.constraint, passed.get("constraint"))
    if passed.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        del options["mem"]
    return {name: value for name, value in (options | passed).items() if value is not None and value is not False}


def srun_command(cluster: ClusterSpec, placement: Placement) -> list[str]:
    command = ["srun", "--kill-on-bad-exit=1", f"--ntasks={placement.ranks}"]
    if _fills_its_nodes(placement):
        command += cluster.whole_node_srun
    if placement.cpus_per_rank:
        # In Slurm 22.05 and 23.02, srun does not inherit this from sbatch.
        command.append(f"--cpus-per-task={placement.cpus_per_rank}")
    if cluster.gpu_option == "gpus-per-task" and placement.gpus_per_node:
        command.append(f"--gpus-per-task={_gpu_request(cluster, placement)}")
    return command + cluster.srun


def _fills_its_nodes(placement: Placement) -> bool:
    """Return whether the ranks take all the GPUs and cores of their nodes, so that the site's CPU masks apply.

    --cpus-per-task confines a step to that many cores, and Slurm refuses a mask that lies outside them.
    """
    node, ranks, cpus = placement.node, placement.ranks_per_node, placement.cpus_per_rank
    if not node or not takes_whole_nodes(placement) or ranks != node.gpus:
        return False
    return not (cpus and node.cores) or cpus >= node.cores // ranks


def setup_lines(cluster: ClusterSpec, placement: Placement) -> list[str]:
    lines = list(UNSEALING_LINES)
    if _passed_through(cluster).get("export"):
        # srun inherits sbatch's --export, and would hide this script's variables from the ranks.
        lines.append("unset SLURM_EXPORT_ENV")
    variables = (placement.queue.env if placement.queue else {}) | cluster.env
    if placement.cpus_per_rank:
        variables = {"SRUN_CPUS_PER_TASK": str(placement.cpus_per_rank)} | variables
    lines += [*cluster.setup, *activation_lines(cluster.software)]
    return [*lines, *(f"export {name}={shlex.quote(value)}" for name, value in variables.items())]
