"""What runs have cost by Slurm's accounting, and what those in the queue may still cost."""

import functools
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchyard.console.messages import counted
from batchyard.hpc_tech.billing import allocation_cost
from batchyard.hpc_tech.placement import shared_node
from batchyard.launch.job.policy import requeues_left
from batchyard.launch.job.records import allocation_of
from batchyard.launch.status import Status
from batchyard.runs import files, ledger
from batchyard.runs.folder import Root
from batchyard.runs.ledger import LedgerEntry
from batchyard.slurm.accounting import Allocation, allocations
from batchyard.slurm.commands import SlurmError
from batchyard.slurm.states import JobKey, job_key
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Refused
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

_JOB_LOG = re.compile(r"slurm-(\d+)(?:_\d+)?\.log")
# A node's clock may be behind the controller's.
_CLOCK_SECONDS = 2


@dataclass
class Charge:
    """A part of one run's cost, in its cluster's unit. `failed` and `repeated` are parts of `spent`."""

    run_id: str
    name: str | None
    cluster: ClusterSpec
    spent: float = 0
    failed: float = 0
    repeated: float = 0
    # What it may still cost if it runs to its time limit, and if it also uses all its requeues.
    queued: float = 0
    queued_with_requeues: float = 0


@dataclass
class Usage:
    charges: list[Charge] = field(default_factory=list)
    # Why a figure is not Slurm's, or is missing.
    notes: list[str] = field(default_factory=list)


def usage_of(root: Root, found: Sequence[Status]) -> Usage:
    """Share the cost of each allocation among the runs in it. `found` are all the runs of the root."""
    entries = list(ledger.entries_of_removed_runs(root))
    entries += (entry for status in found for entry in ledger.entries_of(status.run, failed=status.has_failed))
    by_task: dict[JobKey, list[LedgerEntry]] = defaultdict(list)
    for entry in entries:
        by_task[job_key(entry.job, entry.task)].append(entry)
    specs, usage = _specs_of_jobs(root, entries), Usage()
    accounted, unaccounted = _accounted(root, entries, specs, usage.notes), 0
    for key, own in by_task.items():
        if not (spec := specs.get(own[0].job)):
            continue
        periods = accounted.get(key) or _from_run_folders(own)
        unaccounted += bool(periods and key not in accounted)
        for allocation, following in zip(periods, [*periods[1:], None], strict=False):
            ends = following.start - _CLOCK_SECONDS if following else float("inf")
            inside = [entry for entry in own if entry.start and allocation.start - _CLOCK_SECONDS <= entry.start < ends]
            usage.charges += _divide_cost(allocation, spec, inside, own)
    active: dict[tuple[str, int], list[Status]] = defaultdict(list)
    for status in found:
        if status.is_active and (claim := status.run.latest_claim()) and claim["job"] in specs:
            active[claim["job"], claim["lane"]].append(status)
    for (job, _), together in active.items():
        usage.charges += (_future_cost(one, specs[job], _width_of(root.dir / job), len(together)) for one in together)
    if unaccounted:
        usage.notes.append(f"{counted(unaccounted, 'job')} not in Slurm's accounting: the run folders' times are used")
    if lost := {entry.job for entry in entries} - specs.keys():
        usage.notes.append(f"Left out: {counted(len(lost), 'job')} whose runs have no readable spec.yaml")
    return usage


def _specs_of_jobs(root: Root, entries: Sequence[LedgerEntry]) -> dict[str, PlannedSpec]:
    """Return a spec for each job's folder. The runs of a job agree in their cluster and resources."""
    specs: dict[str, PlannedSpec] = {}
    for entry in entries:
        try:
            specs[entry.job] = specs.get(entry.job) or load_spec(root.dir / entry.spec_file)
        except Refused:
            continue
    return specs


def _accounted(
    root: Root, entries: Sequence[LedgerEntry], specs: dict[str, PlannedSpec], notes: list[str]
) -> dict[JobKey, list[Allocation]]:
    """Ask Slurm for the allocations of each job's tasks. Where it cannot be asked, add the reason to `notes`."""
    job_ids: dict[str | None, set[str]] = defaultdict(set)
    for entry in entries:
        if spec := specs.get(entry.job):
            job_ids[spec.cluster.slurm_cluster].update(entry.job_ids)
    for job, spec in specs.items():
        # A job that queued a follow-on before it started any run is known only by its log.
        logs = filter(None, map(_JOB_LOG.fullmatch, files.names_in(root.dir / job)))
        job_ids[spec.cluster.slurm_cluster].update(log[1] for log in logs)
    found: dict[JobKey, list[Allocation]] = {}
    for cluster, ids in job_ids.items():
        try:
            found |= allocations(ids, cluster)
        except SlurmError as error:
            notes.append(f"Slurm's accounting cannot be asked: {error}")
    return found


def _from_run_folders(entries: Sequence[LedgerEntry]) -> list[Allocation]:
    """Return the times in which any of a task's attempts ran, in place of Slurm's records."""
    periods: list[Allocation] = []
    for start, seconds in sorted((entry.start, entry.seconds) for entry in entries if entry.start):
        if periods and start <= periods[-1].start + periods[-1].seconds + _CLOCK_SECONDS:
            last = periods.pop()
            start, seconds = last.start, max(last.seconds, start + seconds - last.start)
        periods.append(Allocation(start, seconds))
    return periods


def _divide_cost(
    allocation: Allocation, spec: PlannedSpec, inside: Sequence[LedgerEntry], of_task: Sequence[LedgerEntry]
) -> Iterator[Charge]:
    """Divide an allocation's cost among the attempts in it, by their times. With no attempt, it counts as failed."""
    width = max(entry.width for entry in of_task)
    placement = shared_node(spec.placement, width) if width > 1 else spec.placement
    given = allocation.gpus_per_node, allocation.memory_gb_per_node
    cost = allocation_cost(spec.cluster, placement, allocation.seconds, *given)
    if not inside:
        # A job that is only just starting its first attempt has not failed.
        is_over = time.time() - allocation.start - allocation.seconds > 2 * _CLOCK_SECONDS or of_task[0].failed
        yield Charge(of_task[0].run_id, of_task[0].name, spec.cluster, spent=cost, failed=cost * is_over)
    weights = [max(entry.seconds, 1e-3) for entry in inside]
    for entry, weight in zip(inside, weights, strict=True):
        share = cost * weight / sum(weights)
        lost = (share, 0) if entry.failed else (0, share * entry.repeated)
        yield Charge(entry.run_id, entry.name, spec.cluster, share, *lost)


@functools.cache
def _width_of(job_folder: Path) -> int:
    return (files.read_json(job_folder / "manifest.json") or {}).get("width", 1)


def _future_cost(status: Status, spec: PlannedSpec, width: int, in_task: int) -> Charge:
    """Return the most that a run may still cost, as one of `in_task` that are pending or running in a job's task."""
    attempt, limit = status.run.attempt(status.attempt), 60 * (spec.placement.minutes or 0)
    began = allocation_of(attempt) if status.state == "running" else None
    left = max(0, limit - (time.time() - began)) if began else limit
    placement = shared_node(spec.placement, width) if width > 1 else spec.placement
    # The allocation costs the same when fewer runs share it.
    rate = allocation_cost(spec.cluster, placement, 1) * math.ceil(in_task / width) / in_task
    most = left + limit * requeues_left(attempt, spec, is_running=bool(began))
    return Charge(status.id, status.name, spec.cluster, queued=left * rate, queued_with_requeues=most * rate)
