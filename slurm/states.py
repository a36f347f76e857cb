"""Ask Slurm for the states of jobs.

Job ids are reused, so a job is identified by the unique folder that it was submitted from, and by its array index.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from batchyard.runs.processes import user_name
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


def array_id(job_id: str) -> str:
    """Return a job's id without its array index."""
    return job_id.partition("_")[0]


def _indices(text: str) -> Iterator[int]:
    """Parse array indices: `7`, or `[1-3,9%2]` and `[0-20:2]`, as Slurm writes the tasks that have not started."""
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", text.partition("%")[0]):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def parse_jobs(text: str) -> dict[JobKey, JobState]:
    jobs: dict[JobKey, JobState] = {}
    # Sorted by id, so that a follow-on job replaces the one before it.
    for job, indices, state, reason, folder in sorted(_RECORD.findall(text), key=lambda record: int(record[0])):
        start, reason = found.groups() if (found := re.fullmatch(r"start=(\S*) (.*)", reason)) else ("", reason)
        reason, start = "" if reason == "None" else reason, int(start) if start.isdigit() else None
        for index in _indices(indices or "0"):
            job_id = f"{job}_{index}" if indices else job
            jobs[job_key(folder, index)] = JobState(job_id, state, reason, start)
    return jobs


def _squeue(users: Collection[str], detail: str, *options: str, cluster: str | None = None) -> str:
    """List the users' jobs in the form that `parse_jobs` reads, with the format `detail` as each job's reason."""
    # Not --array, which leaves out the last task of a range such as 0-20:2.
    command = ["squeue", "--noheader", "--all", f"--user={','.join(sorted(users))}", f"--format=%i|%T|{detail}|%Z"]
    return call(*command, *options, variables=_WHOLE_LISTS | EPOCH_TIMES, cluster=cluster)


def queued_jobs(users: Collection[str], cluster: str | None = None) -> dict[JobKey, JobState]:
    """Return the users' pending and running jobs. Trust this over sacct, which lags and shows a requeued job's past."""
    return parse_jobs(_squeue(users, "start=%S %r", cluster=cluster))


def waiting_jobs() -> dict[JobKey, JobState]:
    """Return this user's pending jobs, each with its dependency as its `reason`."""
    return parse_jobs(_squeue([user_name()], "%E", "--states=PENDING"))


def jobs_from(job_folder: Path, task: int, cluster: str | None) -> list[int]:
    """Return the ids of the queued jobs from a folder that have this array task, the oldest first."""
    records = _RECORD.findall(_squeue([user_name()], "%r", cluster=cluster))
    own = (record for record in records if job_key(record[-1], task) == job_key(job_folder, task))
    return sorted({int(job) for job, indices, *_ in own if task in _indices(indices or "0")})


def ended_jobs(job_ids: Collection[str], cluster: str | None = None) -> dict[JobKey, JobState]:
    """Return these jobs' states from Slurm's accounting, or nothing where the site has none."""
    arrays = ",".join(sorted(set(map(array_id, job_ids))))
    command = ["sacct", "--noheader", "--parsable2", "-X", f"--jobs={arrays}", "--format=JobID,State,Reason,WorkDir"]
    with contextlib.suppress(SlurmError):
        return parse_jobs(call(*command, timeout=20, variables=_WHOLE_LISTS, cluster=cluster))
    return {}
