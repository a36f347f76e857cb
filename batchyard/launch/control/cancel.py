"""Cancel runs, so that they are not requeued."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from batchyard.launch.control.select import with_those_after
from batchyard.launch.job.manifest import Manifest
from batchyard.launch.status import Status, is_elsewhere, statuses
from batchyard.runs import processes
from batchyard.runs.folder import Run
from batchyard.slurm import commands
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered

_WAIT_SECONDS = 90


@commands.waiting_out_outages()
def cancel(runs: Sequence[Run]) -> list[Status]:
    """Cancel the active runs and all that wait for them, and return their new states.

    It waits up to 90 s for them to stop, so that a `resume` can follow.
    """
    active = [status for status in statuses(runs) if status.is_active]
    # The runs that wait for them could never start.
    later = with_those_after([status.run for status in active])[len(active) :]
    active += [status for status in statuses(later) if status.is_active]
    # The mark comes first: a job that finds it does not go on, whatever Slurm does.
    attempts = [status.run.attempt(status.attempt) for status in active]
    unmarked: dict[Run, OSError] = {}
    for attempt in attempts:
        try:
            attempt.request_cancel()
        except OSError as error:
            # With the quota full there is no mark, so the job itself must be ended.
            unmarked[attempt.run] = error
    spared = []
    job_ids: dict[str | None, set[str]] = {}
    for status, attempt in zip(active, attempts, strict=True):
        claim, job = attempt.claim(), attempt.job()
        assert claim is not None
        if claim["scheduler"] == "slurm" and status.job_id and not is_elsewhere(claim):
            # A job that holds other runs stays; its supervisor sees the mark.
            tasks = _tasks(status.run.root.dir / claim["job"])
            task = [status.run.root.run(run_id) for run_id in tasks[claim["lane"]]] if tasks else []
            if not any(_is_wanted(run) for run in task if run not in unmarked):
                job_ids.setdefault(status.slurm_cluster, set()).add(status.job_id)
            elif status.run in unmarked:
                spared.append(status)
        elif job and "process" in job and processes.is_alive(job["process"]):
            if not (attempt.read("foreground") or status.run in unmarked):
                continue
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(job["process"]["pid"], signal.SIGTERM)
    try:
        for cluster, of_cluster in job_ids.items():
            commands.cancel(sorted(of_cluster), cluster)
    except commands.SlurmError as error:
        fix = "The runs are marked, and end as soon as their jobs see that."
        raise Refused(Problem("", None, f"scancel failed: {error}", fix)) from None
    if spared:
        reason = f"{spared[0].id} cannot be marked as cancelled: {unmarked[spared[0].run].strerror}"
        fix = f"Free some disk space, or cancel all the runs of its job: cancel {spared[0].job_id}."
        raise Refused(Problem("", None, reason, fix))
    deadline, pause = time.monotonic() + _WAIT_SECONDS, 0.2
    while True:
        now = statuses([status.run for status in active])
        if not any(status.is_active for status in now) or time.monotonic() > deadline:
            return now
        time.sleep(pause := min(pause * 1.5, 5))


@remembered
def _tasks(job_folder: Path) -> list[list[str]]:
    return Manifest.read(job_folder).lanes if job_folder.exists() else []


def _is_wanted(run: Run) -> bool:
    """Tell whether a run still needs its job: it is not cancelled, and has not ended for good."""
    attempt = run.latest_attempt()
    return bool(attempt and not attempt.cancel_requested() and ((end := attempt.outcome()) is None or end.goes_on))
