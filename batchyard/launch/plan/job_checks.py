"""Check a submission as a whole: its cost, its disk space, and whether Slurm accepts its jobs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.hpc_tech.secrets import telltale_values
from batchyard.hpc_tech.storage import check_disk_space
from batchyard.launch.job.policy import max_requeues
from batchyard.launch.plan.jobs import Job, follow_up_depths
from batchyard.launch.plan.planned import PlannedRun
from batchyard.launch.snapshot import check_contents
from batchyard.runs.checkpoints import saved_checkpoints
from batchyard.slurm import commands, limits
from batchyard.slurm.executor import test_submission
from batchyard.spec.durations import to_text
from batchyard.spec.errors import Problem
from batchyard.spec.functions import import_function, why_unusable
from batchyard.spec.spec import PlannedSpec

# Patterns in Slurm's refusal, each with the key that is then at fault.
_BLAMED_KEYS = {
    "--cluster": "cluster.slurm_cluster",
    "invalid account": "cluster.account",
    "invalid qos": "cluster.qos",
    "invalid partition": "cluster.partition",
    "wall|time limit": "resources.time",
    "gres|gpu": "resources.gpus_per_node",
    "node ?count|nodeper|nodelimit": "resources.nodes",
    "memory": "resources.memory_gb",
    "cpu|processors": "resources.cpus_per_rank",
    "option|feature": "cluster.sbatch",
}


def is_on_site(spec: PlannedSpec) -> bool:
    """Return whether this machine's Slurm is the one that the spec is for. Only a dry run checks its partitions."""
    if spec.cluster.scheduler == "local" or not commands.is_installed():
        return False
    if not spec.dry_run:
        return True
    offered = limits.of(spec.cluster.slurm_cluster).partitions
    known = {queue.partition for queue in spec.cluster.queues} - {None}
    return bool(known & offered.keys() if known else offered)


def check_totals(jobs: Sequence[Job]) -> Iterator[Problem]:
    spec, runs = jobs[0].spec, [run for job in jobs for run in job.runs]
    yield from check_disk_space(Path(spec.root), list(map(_bytes_to_write, runs)))
    if spec.budget and (most := sum(job.cost_with_requeues for job in jobs)) > spec.budget:
        once, unit = sum(job.cost for job in jobs), spec.cluster.billing.unit
        reason = f"this can cost {most:,.6g} {unit} with {max_requeues(spec)} requeues a run, and {once:,.6g} with none"
        fix = "Ask for less time, fewer nodes or fewer points, or raise the budget."
        if once <= spec.budget:
            fix = f"Set recovery.max_requeues={int(spec.budget // once) - 1}, or raise the budget."
        yield Problem("budget", f"{spec.budget:g}", reason, fix, "budget")
    secrets = telltale_values(spec.cluster.secrets)
    for snapshot in {job.snapshot.dir: job.snapshot for job in jobs}.values():
        yield from check_contents(snapshot.contents, snapshot.left_out, secrets)
    yield from _check_chains(jobs)


def _bytes_to_write(planned: PlannedRun) -> int:
    """Return the action's estimate of a run's disk space, less the checkpoints that a resumed run already has."""
    if not (name := planned.spec.action.disk) or why_unusable(name):
        return 0
    saved = (path for folder in saved_checkpoints(planned.run).values() for path in folder.rglob("*") if path.is_file())
    return max(0, import_function(name)(planned.spec) - sum(path.stat().st_size for path in saved))


def _check_chains(jobs: Sequence[Job]) -> Iterator[Problem]:
    holders = {run.id: job for job in jobs for run in job.runs}
    for job in jobs:
        queue, cluster = job.placement.queue, job.spec.cluster.slurm_cluster
        before = [other for run in job.runs for one in run.after if (other := holders.get(one, job)) is not job]
        if any(other.spec.cluster.slurm_cluster != cluster for other in before):
            reason = "differs between runs that wait for each other, and a job can wait only on its own cluster"
            yield Problem("cluster.slurm_cluster", cluster, reason, "Submit them one after the other.")
        if queue is None or queue.chaining:
            continue
        if any(list(follow_up_depths(task).values()).count(0) > job.width for task in job.tasks):
            reason = "this queue forbids chains of jobs, and the sweep needs several jobs in a row"
            yield Problem("cluster.qos", queue.qos, reason, "Submit fewer points.", "chaining")
        elif any(other.placement.queue == queue for other in before):
            reason = "this queue forbids chains of jobs, and these runs wait for each other"
            yield Problem("cluster.qos", queue.qos, reason, "Choose another, or join them with then.", "chaining")


def check_with_slurm(jobs: Sequence[Job], on_site: bool) -> Iterator[Problem]:
    for job in jobs:
        spec = job.spec
        if spec.cluster.scheduler == "local":
            continue
        if on_site:
            yield from _test_only(job)
        elif spec.dry_run:
            reason = f"The account, QOS and live limits, as {spec.cluster.name}'s Slurm is not on this machine"
            yield Problem("", None, reason, check="slurm", level="unchecked")
        else:
            fix = "Submit from a login node. Here, dry_run=true shows the plan."
            yield Problem("cluster", spec.cluster.name, "this machine has no sbatch", fix)


def _test_only(job: Job) -> Iterator[Problem]:
    try:
        test_submission(job.script)
    except commands.SlurmError as error:
        cluster, placement, message = job.spec.cluster, job.placement, str(error)
        # The first part names the limit; the rest lists all that it might have been.
        key = next((key for text, key in _BLAMED_KEYS.items() if re.search(text, message.split(";")[0], re.I)), "")
        if key == "resources.gpus_per_node" and cluster.gpu_type:
            key = "cluster.gpu_type"
        queue = placement.queue
        if "feature" in message and queue and queue.constraint and not cluster.sbatch.get("constraint"):
            key = "cluster.queues"
            message += f" ({queue.constraint})"
        asked = {
            "cluster.slurm_cluster": cluster.slurm_cluster,
            "cluster.account": cluster.account,
            "cluster.qos": placement.qos,
            "cluster.partition": placement.partition,
            "resources.time": to_text(60 * (placement.minutes or 0)),
            "resources.nodes": placement.nodes,
            "resources.gpus_per_node": placement.gpus_per_node,
            "cluster.gpu_type": cluster.gpu_type,
            "resources.cpus_per_rank": placement.cpus_per_rank,
            "resources.memory_gb": placement.memory_gb,
        }
        reason = f"Slurm refuses it: {message}"
        if not key:
            request = " ".join(f"{name}={value}" for name, value in asked.items() if value)
            reason = f"Slurm refuses a job with {request}: {message}"
        live = limits.of(cluster.slurm_cluster)
        limit = live.explain_refusal(message, cluster.account, placement.partition, placement.qos)
        yield Problem(key, asked.get(key), reason, limit, "slurm")
