"""Ask Slurm what became of jobs.

Job ids are reused, so a job is known by the unique folder that it was submitted from, and by its array index.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from batchyard.slurm.commands import SlurmError, call

JobKey = tuple[str, int]
# Otherwise an array's indices are cut off at 64 characters.
_WHOLE_LISTS = {"SLURM_BITSTR_LEN": "0"}
EPOCH_TIMES = {"SLURM_TIME_FORMAT": "%s"}
_RECORD = re.compile(
    r"^(\d+)(?:_(\d+|\[[^|]*\]))?\|([A-Z_]+)[^|\n]*\|([^|\n]*)\|(.*?)\n(?=\d[^|\n]*\||\Z)", re.M | re.S
)


@dataclass(frozen=True)
class JobState:
    id: str
    state: str
    reason: str
    # When Slurm expects a pending job to start, in seconds since the epoch.
    start: int | None = None

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT")


def job_key(job_folder: str | Path, task: int) -> JobKey:
    return str(job_folder).rpartition("/")[2], task


def _indices(text: str) -> Iterator[int]:
    """Read `7`, or `[1-3,9%2]` and `[0-20:2]` as Slurm writes the tasks that have not started."""
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", text.partition("%")[0]):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def parse_jobs(text: str) -> dict[JobKey, JobState]:
    jobs: dict[JobKey, JobState] = {}
    # By id, so that a follow-on job replaces the one before it.
    for job, indices, state, reason, folder in sorted(_RECORD.findall(text), key=lambda record: int(record[0])):
        start, reason = found.groups() if (found := re.fullmatch(r"start=(\S*) (.*)", reason)) else ("", reason)
        reason, start = "" if reason == "None" else reason, int(start) if start.isdigit() else None
        for index in _indices(indices or "0"):
            job_id = f"{job}_{index}" if indices else job
            jobs[job_key(folder, index)] = JobState(job_id, state, reason, start)
    return jobs


def queued_jobs(users: Collection[str], cluster: str | None = None) -> dict[JobKey, JobState]:
    """Jobs that are pending or running. This is the truth; sacct lags, and shows a requeued job's past."""
    # Not --array, which leaves out the last task of a range such as 0-20:2.
    command = ["squeue", "--noheader", "--all", f"--user={','.join(sorted(users))}", "--format=%i|%T|start=%S %r|%Z"]
    return parse_jobs(call(*command, variables=_WHOLE_LISTS | EPOCH_TIMES, cluster=cluster))


def waiting_jobs(user: str, field: str = "%E") -> dict[JobKey, JobState]:
    """Give the user's pending jobs, each with a field of squeue's as the reason: by default its dependency."""
    command = ["squeue", "--noheader", "--all", f"--user={user}", "--states=PENDING", f"--format=%i|%T|{field}|%Z"]
    return parse_jobs(call(*command, variables=_WHOLE_LISTS))


def jobs_from(job_folder: Path, user: str, task: int, cluster: str | None) -> list[int]:
    """Give the ids of the queued jobs from a folder that hold a task, the oldest first. An array has one id."""
    command = ["squeue", "--noheader", "--all", f"--user={user}", "--format=%i|%T|%r|%Z"]
    records = _RECORD.findall(call(*command, variables=_WHOLE_LISTS, cluster=cluster))
    own = (record for record in records if job_key(record[-1], task) == job_key(job_folder, task))
    return sorted({int(job) for job, indices, *_ in own if task in _indices(indices or "0")})


def ended_jobs(job_ids: Collection[str], cluster: str | None = None) -> dict[JobKey, JobState]:
    """What accounting remembers; nothing where a site has none."""
    arrays = ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))
    command = ["sacct", "--noheader", "--parsable2", "-X", f"--jobs={arrays}", "--format=JobID,State,Reason,WorkDir"]
    with contextlib.suppress(SlurmError):
        return parse_jobs(call(*command, timeout=20, variables=_WHOLE_LISTS, cluster=cluster))
    return {}
