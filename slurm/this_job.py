"""Ask Slurm about the job that this process runs in."""

import contextlib
import os
import signal
import subprocess
import time
from typing import Literal

from batchyard.slurm.commands import SlurmError, call, fields_of, is_in_outage, start
from batchyard.spec.durations import to_seconds

Fate = Literal["running", "requeued", "cancelled", "timeout", "preempted", "node_fail"]
_FATES: dict[str, Fate] = {
    **dict.fromkeys(("TIMEOUT", "TimeLimit"), "timeout"),
    **dict.fromkeys(("NODE_FAIL", "NodeDown"), "node_fail"),
    **dict.fromkeys(("REQUEUED", "PENDING"), "requeued"),
    "PREEMPTED": "preempted",
}


def job_id() -> str:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def array_index() -> int:
    return int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))


def nodes() -> list[str]:
    with contextlib.suppress(SlurmError):
        return call("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    return []


def _describe(*, at_once: bool = False) -> dict[str, str]:
    with contextlib.suppress(SlurmError):
        timeout = 5 if at_once else 20
        return fields_of(call("scontrol", "--oneliner", "show", "job", job_id(), timeout=timeout, once=at_once))
    return {}


def seconds_left(*, at_once: bool = False) -> float | None:
    """Return the time until the job's limit, or None if it is not known. `at_once` does not wait out an outage."""
    job = _describe(at_once=at_once)
    with contextlib.suppress(KeyError, ValueError):
        return to_seconds(job["TimeLimit"]) - to_seconds(job["RunTime"])
    return None


def signal_steps(number: signal.Signals) -> subprocess.Popen[bytes]:
    """Start an scancel that signals every process of the ranks. The caller must kill it once they have ended.

    On a job that is ending, scancel tries again for a minute, and would then hit the ranks of its next start.
    """
    return start("scancel", f"--signal={number.name}", job_id())


def fate() -> Fate:
    """Find out why this job was signalled. While its processes live, Slurm shows every way of ending as COMPLETING."""
    job = _describe()
    if int(job.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return "requeued"
    # While the controller stays away, nobody can have cancelled it.
    if job.get("JobState") == "RUNNING" or (not job and is_in_outage()):
        return "running"
    if job.get("Reason") in _FATES:
        return _FATES[job["Reason"]]
    for _ in range(8):
        try:
            state = call("sacct", "--noheader", "--parsable2", "-X", f"--jobs={job_id()}", "--format=State", timeout=5)
        except SlurmError:
            break
        if not state.startswith("RUNNING") and state.strip():
            return _FATES.get(state.split()[0], "cancelled")
        time.sleep(0.25)
    # Only a job that is known to have been taken away comes back: one that its user cancelled must not.
    return "preempted" if job.get("PreemptTime", "None") != "None" else "cancelled"
