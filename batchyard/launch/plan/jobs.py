"""Lay runs out in jobs.

Runs with the same request share a job array. Each task of the array is a *lane*: a list of runs. Normally that is one
run, but when the site allows fewer tasks than there are runs, a lane requeues itself for its next turn.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batchyard.hpc_tech.billing import job_cost
from batchyard.hpc_tech.placement import shared_node
from batchyard.launch.job.policy import max_requeues, warning_seconds
from batchyard.launch.plan.environment import rank_command
from batchyard.launch.plan.planner import PlannedRun
from batchyard.launch.snapshot import Snapshot, entry_command, snapshot_of
from batchyard.slurm import limits, options
from batchyard.slurm.executor import write_script
from batchyard.spec.cluster import Placement
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import PlannedSpec

_SLURM_DEFAULT_ARRAY_SIZE = 1001


@dataclass(frozen=True)
class Job:
    lanes: list[list[PlannedRun]]
    # How many runs of a lane run side by side, sharing a node.
    width: int
    placement: Placement
    snapshot: Snapshot
    script: str

    @property
    def runs(self) -> list[PlannedRun]:
        return [run for lane in self.lanes for run in lane]

    @property
    def spec(self) -> PlannedSpec:
        """Any run's: they agree in all that the job depends on."""
        return self.lanes[0][0].spec

    @property
    def cost(self) -> float:
        """If every run takes its whole time limit."""
        stages = (
            [run for run in lane if bool(run.after) == follows] for lane in self.lanes for follows in (False, True)
        )
        return sum(math.ceil(len(runs) / self.width) for runs in stages) * job_cost(self.spec.cluster, self.placement)

    @property
    def cost_with_requeues(self) -> float:
        return self.cost * (1 + max_requeues(self.spec))


def lay_out(runs: Sequence[PlannedRun], *, ask_slurm: bool) -> list[Job]:
    """With `ask_slurm`, the live cluster's limits count as well as the profile's."""
    groups: dict[object, list[list[PlannedRun]]] = {}
    chains: dict[str, list[PlannedRun]] = {}
    for run in runs:
        if run.after in chains:
            chains[run.after].append(run)
        else:
            chains[run.id] = [run]
            groups.setdefault(_request_of(run.spec), []).append(chains[run.id])
    jobs: list[Job] = []
    for index, group in enumerate(sorted(groups.values(), key=len)):
        spec = group[0][0].spec
        if spec.cluster.scheduler == "local":
            jobs.append(_job(group, lanes=1, width=1))
            continue
        node = spec.placement.node
        width = min(len(group), node.gpus) if spec.sweep.share_node and node and node.gpus else 1
        lanes = math.ceil(len(group) / width)
        if len(chains) > 1:
            rivals = [other[0][0].spec for other in sorted(groups.values(), key=len)[index:]]
            lanes = min(lanes, _most_lanes(spec, jobs, rivals, ask_slurm))
        jobs.append(_job(group, lanes, width))
    return jobs


def sample_jobs(runs: Sequence[PlannedRun]) -> list[Job]:
    """One job for each distinct request, for Slurm to pass judgement on."""
    return [_job([[run]], lanes=1, width=1) for run in {_request_of(run.spec): run for run in runs}.values()]


def _request_of(spec: PlannedSpec) -> object:
    if spec.cluster.scheduler == "local":
        return "local"
    return spec.model_dump_json(
        include={"cluster": True, "placement": True, "sweep": {"throttle", "share_node"}, "action": {"code"}}
    ), (warning_seconds(spec), max_requeues(spec))


def _queue_of(spec: PlannedSpec) -> tuple[str | None, str | None]:
    return spec.placement.partition, spec.placement.qos


def _most_lanes(spec: PlannedSpec, laid_out: list[Job], to_lay_out: list[PlannedSpec], ask_slurm: bool) -> int:
    """This job's share of what the array size and the submit limit allow."""
    cluster, placement = spec.cluster, spec.placement
    live = limits.of(cluster.slurm_cluster)
    array_size = cluster.max_array_size or (ask_slurm and live.max_array_size) or _SLURM_DEFAULT_ARRAY_SIZE
    known = [cluster.max_submitted, placement.queue and placement.queue.max_submitted]
    known.append(live.max_submitted(cluster.account, *_queue_of(spec)) if ask_slurm else None)
    limit = min((most for most in known if isinstance(most, int)), default=None)
    if limit is None:
        return array_size
    queued = live.jobs_in_queue(*_queue_of(spec)) if ask_slurm else 0
    free = limit - queued - sum(len(job.lanes) for job in laid_out if _queue_of(job.spec) == _queue_of(spec))
    jobs = sum(_queue_of(other) == _queue_of(spec) for other in to_lay_out)
    if free < jobs:
        reason = f"the queue takes {limit} jobs from you at once, {queued} are there, and this needs {jobs} more"
        fix = "Wait for some to end, or sweep fewer kinds of resources at once."
        raise Refused(Problem("cluster.max_submitted", limit, reason, fix))
    # A follow-on job is submitted while its lane still holds a place.
    return min(array_size, max(1, free // jobs // (1 if cluster.requeue else 2)))


def _job(chains: list[list[PlannedRun]], lanes: int, width: int) -> Job:
    turns = [
        [run for chain in chains[start : start + width] for run in chain] for start in range(0, len(chains), width)
    ]
    by_lane = [[run for turn in turns[lane::lanes] for run in turn] for lane in range(lanes)]
    first = chains[0][0]
    spec, cluster = first.spec, first.spec.cluster
    snapshot = snapshot_of(frozenset(run.spec.action.code for chain in chains for run in chain), Path(spec.root))
    supervisor = entry_command(sys.executable, snapshot.dir, "supervisor")
    if cluster.scheduler == "local":
        return Job(by_lane, 1, spec.placement, snapshot, script="")

    placement = shared_node(spec.placement, width) if width > 1 else spec.placement
    sbatch = {"job-name": first.id if len(chains) == 1 else first.id.rpartition("-")[0], "output": "slurm-%j.log"}
    if lanes > 1:
        throttle = f"%{spec.sweep.throttle}" if spec.sweep.throttle else ""
        sbatch |= {"array": f"0-{lanes - 1}{throttle}", "output": "slurm-%A_%a.log"}
    # Runs that share a node are started by the supervisor itself, each on its own GPU and cores.
    srun = options.srun_command(cluster, placement) if width == 1 else []
    container, worker = rank_command([run.spec for chain in chains for run in chain], snapshot.dir)
    script = write_script(
        {**sbatch, **options.sbatch_options(cluster, placement, warning_seconds(spec))},
        options.setup_lines(cluster, placement),
        [supervisor, srun, *container, worker],
    )
    return Job(by_lane, width, placement, snapshot, script)
