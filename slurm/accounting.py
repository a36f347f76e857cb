"""Read what jobs were given, and for how long, from Slurm's accounting."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from batchyard.slurm.commands import call
from batchyard.slurm.states import EPOCH_TIMES, JobKey, array_id, job_key

_FIELDS = "JobID,Start,ElapsedRaw,AllocTRES,WorkDir"
# Jobs that never started have no number as their start. A folder's name may hold any character.
_RECORD = re.compile(r"^\d+(?:_(\d+))?\|(\d+)\|(\d+)\|([^|\n]*node=[^|\n]*)\|(?:.|\n(?!\d\S*\|))*/(job-\w+)$", re.M)
_GIB = {"K": 2**-20, "M": 2**-10, "": 2**-10, "G": 1, "T": 2**10, "P": 2**20}
_JOBS_IN_A_CALL = 500


@dataclass(frozen=True)
class Allocation:
    """One period in which a job held its nodes. A job that was requeued has several."""

    start: float
    seconds: float
    # These two are None where the site does not account for them.
    gpus_per_node: int | None = None
    memory_gb_per_node: float | None = None


def allocations(job_ids: Collection[str], cluster: str | None = None) -> dict[JobKey, list[Allocation]]:
    """Return the allocations of these jobs and job arrays, the oldest first. Raises `SlurmError`."""
    arrays, found = sorted(set(map(array_id, job_ids))), defaultdict(list)
    # Without --duplicates, a requeued job shows only its last allocation.
    command = ["sacct", "--noheader", "--parsable2", "--allocations", "--duplicates", f"--format={_FIELDS}"]
    for first in range(0, len(arrays), _JOBS_IN_A_CALL):
        jobs = ",".join(arrays[first : first + _JOBS_IN_A_CALL])
        text = call(*command, f"--jobs={jobs}", variables=EPOCH_TIMES, cluster=cluster)
        for task, start, seconds, resources, folder in _RECORD.findall(text):
            found[job_key(folder, int(task or 0))].append(_allocation(int(start), int(seconds), resources))
    return {key: sorted(own, key=lambda allocation: allocation.start) for key, own in found.items()}


def _allocation(start: int, seconds: int, resources: str) -> Allocation:
    counts = dict(entry.split("=", 1) for entry in resources.split(","))
    nodes, gpus = int(counts["node"]), counts.get("gres/gpu")
    memory = re.fullmatch(r"([\d.]+)([KMGTP]?)", counts.get("mem", ""))
    memory_gb = float(memory[1]) * _GIB[memory[2]] / nodes if memory else None
    return Allocation(start, seconds, int(gpus) // nodes if gpus else None, memory_gb)
