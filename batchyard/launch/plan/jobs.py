"""Group runs into jobs.

Runs that ask for the same resources share a job array, normally with one task for each run. If the site allows fewer
tasks than there are runs, a task has several runs, and requeues itself for each further round of them. A run that waits
for others is in a later job than they are, unless it is a follow-up (`then`), which shares its job.
"""

import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.hpc_tech.billing import job_cost
from batchyard.hpc_tech.placement import shared_node
from batchyard.launch.job.policy import max_requeues, warning_seconds
from batchyard.launch.plan.environment import rank_command
from batchyard.launch.plan.planned import PlannedRun
from batchyard.launch.snapshot import Snapshot, entry_command, snapshot_of
from batchyard.slurm import limits, options
from batchyard.slurm.executor import write_script
from batchyard.spec.cluster import Placement
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import PlannedSpec

_SLURM_DEFAULT_ARRAY_SIZE = 1001
# A partition and a QOS.
_Queue = tuple[str | None, str | None]
# The runs of one job, as chains. A chain is a run and its follow-ups.
_Group = list[list[PlannedRun]]


@dataclass(frozen=True)
class Job:
    """One Slurm job array, or one local process. `tasks` has the runs of each array task."""

    tasks: list[list[PlannedRun]]
    # How many runs of a task run side by side, sharing a node.
    width: int
    placement: Placement
    snapshot: Snapshot
    script: str
    # Whether the job before it queues it, because the site's submit limit cannot take all jobs at once.
    is_deferred: bool = False

    @property
    def runs(self) -> list[PlannedRun]:
        return [run for task in self.tasks for run in task]

    @property
    def spec(self) -> PlannedSpec:
        """The first run's spec. The job's runs agree in everything that the job depends on."""
        return self.tasks[0][0].spec

    @property
    def cost(self) -> float:
        """The cost if every run takes its whole time limit."""
        counts = (count for task in self.tasks for count in Counter(follow_up_depths(task).values()).values())
        return sum(math.ceil(count / self.width) for count in counts) * job_cost(self.spec.cluster, self.placement)

    @property
    def cost_with_requeues(self) -> float:
        return self.cost * (1 + max_requeues(self.spec))


def follow_up_depths(task: Sequence[PlannedRun]) -> dict[str, int]:
    """Return each run's position in its chain: 0 for a run that follows none here, 1 for its follow-up, and so on."""
    depths: dict[str, int] = {}
    for run in task:
        depths[run.id] = depths.get(run.follows or "", -1) + 1
    return depths


def lay_out(runs: Sequence[PlannedRun], *, ask_slurm: bool) -> list[Job]:
    """Return the jobs, each after those that it waits for. With `ask_slurm`, the live cluster's limits count too."""
    if runs and runs[0].spec.cluster.scheduler == "local":
        return [_job([[run] for run in runs], tasks=1, width=1)]
    groups = _groups(runs)
    is_alone = sum(map(len, groups)) == 1
    if not is_alone and _must_defer(groups, ask_slurm):
        return [_deferred_job(group, ask_slurm, is_first=group is groups[0]) for group in groups]
    jobs: dict[int, Job] = {}
    # The smallest first, so that the others get the places that those leave.
    order = sorted(range(len(groups)), key=lambda number: len(groups[number]))
    for place, number in enumerate(order):
        spec, rivals = groups[number][0][0].spec, [groups[other][0][0].spec for other in order[place:]]
        most = 1 if is_alone else _most_tasks(spec, list(jobs.values()), rivals, ask_slurm)
        jobs[number] = _job_within(groups[number], most)
    return [jobs[number] for number in range(len(groups))]


def _groups(runs: Sequence[PlannedRun]) -> list[_Group]:
    """Group the runs that ask for the same resources and have equally many jobs before them."""
    groups: dict[tuple[int, object], _Group] = {}
    chains: dict[str, list[PlannedRun]] = {}
    depths: dict[str, int] = {}
    for run in runs:
        if run.follows in chains:
            chains[run.id], depths[run.id] = chains[run.follows], depths[run.follows]
        else:
            chains[run.id], depths[run.id] = [], 1 + max((depths.get(one, -1) for one in run.after), default=-1)
            groups.setdefault((depths[run.id], _request_of(run.spec)), []).append(chains[run.id])
        chains[run.id].append(run)
    return [groups[key] for key in sorted(groups, key=lambda key: (key[0], len(groups[key])))]


def _job_within(group: _Group, most_tasks: int) -> Job:
    spec = group[0][0].spec
    node = spec.placement.node
    width = min(len(group), node.gpus) if spec.sweep.share_node and node and node.gpus else 1
    return _job(group, min(math.ceil(len(group) / width), most_tasks), width)


def _must_defer(groups: Sequence[_Group], ask_slurm: bool) -> bool:
    """Return whether each job must queue the next: they are a pipeline, and two fit the submit limit but not all."""
    specs = [group[0][0].spec for group in groups]
    ids = {run.id for group in groups for chain in group for run in chain}
    waits = [any(not ids.isdisjoint(chain[0].after) for chain in group) for group in groups]
    # A job passes its environment, and its key to the sealed credentials, on to the job that it queues.
    handed_on = {spec.cluster.model_dump_json(include={"software", "env", "secrets", "sbatch"}) for spec in specs}
    if not any(waits) or len(handed_on) > 1:
        return False
    needed = Counter[_Queue]()
    for spec, does_wait in zip(specs, waits, strict=True):
        # A job that starts at once and may not requeue needs a second place, for its follow-on job.
        needed[_queue_of(spec)] += 1 if does_wait or spec.cluster.requeue else 2
    free = {_queue_of(spec): found[0] - found[1] for spec in specs if (found := _submit_limit(spec, ask_slurm))}
    return any(free[queue] < needed[queue] for queue in free) and min(free.values()) >= 2


def _deferred_job(group: _Group, ask_slurm: bool, *, is_first: bool) -> Job:
    """Return a job that may fill the queue, except for one place for the job that queues it."""
    spec = group[0][0].spec
    job = _job_within(group, _most_tasks(spec, [], [spec], ask_slurm, spare=1))
    return dataclasses.replace(job, is_deferred=not is_first)


def sample_jobs(runs: Sequence[PlannedRun]) -> list[Job]:
    """Return one job for each distinct request, to test with `sbatch --test-only`."""
    return [_job([[run]], tasks=1, width=1) for run in {_request_of(run.spec): run for run in runs}.values()]


def _request_of(spec: PlannedSpec) -> object:
    if spec.cluster.scheduler == "local":
        return "local"
    keys: Any = {"cluster": True, "placement": True, "sweep": {"throttle", "share_node"}, "action": {"code"}}
    return spec.model_dump_json(include=keys), warning_seconds(spec), max_requeues(spec)


def _queue_of(spec: PlannedSpec) -> _Queue:
    return spec.placement.partition, spec.placement.qos


def _submit_limit(spec: PlannedSpec, ask_slurm: bool) -> tuple[int, int] | None:
    """Return how many jobs the user may have in the spec's queue and how many are there, or None without a limit."""
    cluster, queue, live = spec.cluster, spec.placement.queue, limits.of(spec.cluster.slurm_cluster)
    known = [cluster.max_submitted, queue and queue.max_submitted]
    known.append(live.max_submitted(cluster.account, *_queue_of(spec)) if ask_slurm else None)
    limit = min((most for most in known if isinstance(most, int)), default=None)
    return None if limit is None else (limit, live.jobs_in_queue(*_queue_of(spec)) if ask_slurm else 0)


def _most_tasks(
    spec: PlannedSpec, laid_out: list[Job], to_lay_out: list[PlannedSpec], ask_slurm: bool, spare: int = 0
) -> int:
    """Return how many array tasks a job may have, given the array size and its share of the submit limit."""
    cluster = spec.cluster
    live_size = ask_slurm and limits.of(cluster.slurm_cluster).max_array_size
    array_size = cluster.max_array_size or live_size or _SLURM_DEFAULT_ARRAY_SIZE
    if not (found := _submit_limit(spec, ask_slurm)):
        return array_size
    limit, queued = found
    free = limit - queued - sum(len(job.tasks) for job in laid_out if _queue_of(job.spec) == _queue_of(spec))
    jobs = sum(_queue_of(other) == _queue_of(spec) for other in to_lay_out)
    if free < jobs:
        reason = f"the queue takes {limit} jobs from you at once, {queued} are there, and this needs {jobs} more"
        fix = "Wait for some to end, or sweep fewer kinds of resources at once."
        raise Refused(Problem("cluster.max_submitted", limit, reason, fix))
    # A follow-on job is submitted while its task still holds a place.
    return min(array_size, max(1, (free - spare) // jobs // (1 if cluster.requeue else 2)))


def _job(chains: list[list[PlannedRun]], tasks: int, width: int) -> Job:
    rounds = [chains[start : start + width] for start in range(0, len(chains), width)]
    by_task = [[run for one in rounds[task::tasks] for chain in one for run in chain] for task in range(tasks)]
    first = chains[0][0]
    spec, cluster = first.spec, first.spec.cluster
    snapshot = snapshot_of(frozenset(run.spec.action.code for chain in chains for run in chain), Path(spec.root))
    supervisor = entry_command(sys.executable, snapshot.dir, "supervisor")
    if cluster.scheduler == "local":
        return Job(by_task, 1, spec.placement, snapshot, script="")

    placement = shared_node(spec.placement, width) if width > 1 else spec.placement
    sbatch = {"job-name": first.id if len(chains) == 1 else first.id.rpartition("-")[0], "output": "slurm-%j.log"}
    if tasks > 1:
        throttle = f"%{spec.sweep.throttle}" if spec.sweep.throttle else ""
        sbatch |= {"array": f"0-{tasks - 1}{throttle}", "output": "slurm-%A_%a.log"}
    # Runs that share a node are started by the supervisor itself, each on its own GPU and cores.
    srun = options.srun_command(cluster, placement) if width == 1 else []
    container, worker = rank_command([run.spec for chain in chains for run in chain], snapshot.dir)
    script = write_script(
        {**sbatch, **options.sbatch_options(cluster, placement, warning_seconds(spec))},
        options.setup_lines(cluster, placement),
        [supervisor, srun, *container, worker],
    )
    return Job(by_task, width, placement, snapshot, script)
