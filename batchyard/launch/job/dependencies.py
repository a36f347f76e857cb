"""Give each job a Slurm dependency on the jobs whose runs it waits for, and keep that up to date."""

import contextlib
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from batchyard.launch.job import bad_nodes
from batchyard.launch.job.manifest import Manifest
from batchyard.launch.status import Status, statuses
from batchyard.runs.folder import Attempt, Root, Run
from batchyard.slurm import commands, executor, states


def dependencies_of(tasks: Sequence[Sequence[Run]]) -> list[list[str]]:
    """Return each array task's dependencies in Slurm's syntax, such as `afterok:12_3`."""
    needs = [_needs(task) for task in tasks]
    awaited = {run for task in needs for own in task for run in own if not run.is_completed()}
    holders = {status.run: status for status in statuses(list(awaited)) if status.is_active and status.job_id}
    read_manifest = functools.cache(Manifest.read)

    def runs_in_its_task(status: Status) -> set[Run]:
        root, claim = status.run.root, status.run.latest_claim()
        assert claim is not None
        return set(map(root.run, read_manifest(root.dir / claim["job"]).lanes[claim["lane"]]))

    def terms(task: list[set[Run]]) -> list[str]:
        needed_by_all = set.intersection(*task) if task else set()
        jobs = {holders[run].job_id: holders[run] for own in task for run in own if run in holders}
        # A job fails if any of its runs does. So afterok fits only where every run here needs every run there.
        return sorted(
            f"{'afterok' if runs_in_its_task(one) <= needed_by_all else 'afterany'}:{job}" for job, one in jobs.items()
        )

    return list(map(terms, needs))


def _needs(task: Sequence[Run]) -> list[set[Run]]:
    """Return for each unfinished run of a task the runs of other tasks that it waits for, directly or indirectly."""
    found: dict[Run, set[Run]] = {}
    for run in task:
        found[run] = {outer for earlier in run.waits_for() for outer in found.get(earlier, {earlier})}
    return [own for run, own in found.items() if not run.is_completed()] if any(found.values()) else []


def submit_tasks(folder: Path, tasks: Mapping[int, Sequence[Attempt]], variables: dict[str, str | None]) -> str:
    """Queue these tasks of a job array, each after the jobs that it waits for, and return the job's id."""
    manifest, options = Manifest.read(folder), bad_nodes.sbatch_options(folder)
    if len(tasks) < len(manifest.lanes):
        throttle = f"%{manifest.throttle}" if manifest.throttle else ""
        options.append(f"--array={','.join(map(str, tasks))}{throttle}")
    dependencies = dependencies_of([[attempt.run for attempt in task] for task in tasks.values()])
    is_alike = all(terms == dependencies[0] for terms in dependencies)
    # sbatch takes one dependency for the whole array. Where the tasks' own differ, they are set afterwards.
    whole = sorted({f"afterany:{states.array_id(term.partition(':')[2])}" for terms in dependencies for term in terms})
    options += executor.waiting_for(dependencies[0] if is_alike else whole)
    first, (attempt, *_) = next(iter(tasks.items()))
    cluster = claim.get("slurm_cluster") if (claim := attempt.claim()) else None
    job_id = executor.submit(folder, *options, variables=variables, task=first, cluster=cluster)
    task_ids = [f"{job_id}_{number}" if len(manifest.lanes) > 1 else job_id for number in tasks]
    for task_id, attempts in zip(task_ids, tasks.values(), strict=True):
        for attempt in attempts:
            attempt.write("job", {"id": task_id})
    if not is_alike:
        with contextlib.suppress(commands.SlurmError):
            commands.update_jobs("Dependency", dict(zip(task_ids, dependencies, strict=True)), cluster)
    return job_id


def move_waiting_jobs(root: Root, job_id: str, runs: Collection[Run]) -> None:
    """Point the jobs that wait for this one at its follow-on job.

    One that is missed starts, and queues itself again.
    """
    names_it = re.compile(rf":{states.array_id(job_id)}(?!\d)")
    waiting = {key: job for key, job in states.waiting_jobs().items() if names_it.search(job.reason)}
    folders = {name: found for name, _ in waiting if (found := next(root.sweeps_dir.glob(f"*/{name}"), None))}
    manifests = {name: Manifest.read(folder) for name, folder in folders.items()}
    tasks = {
        job.id: task
        for (name, number), job in waiting.items()
        if name in manifests
        and (task := list(map(root.run, manifests[name].lanes[number])))
        and any(earlier in runs for own in _needs(task) for earlier in own)
    }
    # Another job that they wait for may be doing the same right now, so repeat until nothing changes.
    written = None
    while (current := dict(zip(tasks, dependencies_of(list(tasks.values())), strict=True))) != written:
        commands.update_jobs("Dependency", written := current)
