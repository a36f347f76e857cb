"""Work out the state of runs from their folders and one query to the scheduler."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from batchyard.runs import files, processes, rates
from batchyard.runs.folder import Attempt, Claim, JobRecord, Progress, Run, excluded_nodes
from batchyard.runs.outcome import first_cause
from batchyard.slurm import limits, states
from batchyard.slurm.commands import SlurmError

State = Literal["pending", "running", "completed", "failed", "cancelled", "interrupted"]
_STATES: dict[str, State] = {
    "done": "interrupted",
    "stopped": "interrupted",
    "cancelled": "cancelled",
    "error": "failed",
    "fault": "failed",
}
# How long a submitter on another machine is given to get from its claim to sbatch.
_SUBMIT_SECONDS = 600


@dataclass
class Status:
    run: Run
    state: State = "interrupted"
    job_id: str | None = None
    step: int | None = None
    reason: str | None = None
    point: str = ""
    attempt: int = 0
    submitted: float = 0.0
    # The scheduler could not be asked, so the state is the last one known.
    doubtful: bool = False
    slurm_cluster: str | None = None
    name: str | None = None
    # The ids of the runs that it waits for.
    after: Sequence[str] = ()
    # What the user should know, whatever the state.
    warnings: Sequence[str] = ()
    total: int | None = None
    loss: float | None = None
    # For a running run, the time until its last step at the pace so far.
    seconds_left: float | None = None
    # For a pending run, when Slurm expects it to start, in seconds since the epoch.
    expected_start: float | None = None
    shell_line: str | None = None

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def has_failed(self) -> bool:
        """Whether the run failed or was cancelled, unlike one that was only interrupted."""
        return self.state in ("failed", "cancelled")

    def as_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("id", "state", "job_id", "step", "reason", "point", "name")},
            "dir": str(self.run.dir),
            "after": list(self.after),
            "warnings": list(self.warnings),
            "total": self.total,
            "loss": rates.finite(self.loss),
            "seconds_left": self.seconds_left and round(self.seconds_left),
            "expected_start": self.expected_start and time.strftime("%FT%T%z", time.localtime(self.expected_start)),
        }

    def become(self, state: State, reason: str | None = None) -> None:
        self.state, self.reason = state, reason or None
        if state != "pending":
            self.expected_start = None


@dataclass
class _Unsettled:
    """A run whose folder does not say that it has ended."""

    status: Status
    attempt: Attempt
    claim: Claim
    job: JobRecord | None
    submitting: bool

    @property
    def key(self) -> states.JobKey:
        return states.job_key(self.claim["job"], self.claim["lane"])


def statuses(runs: Sequence[Run]) -> list[Status]:
    """Return each run's status.

    Folders are read before Slurm is asked, and again for a job that is gone, so that no race shows a false end.
    """
    found, unsettled, to_read = dict[Run, Status](), list[_Unsettled](), list(runs)
    for run in to_read:
        if run not in found:
            status = found[run] = Status(run)
            unsettled += filter(None, [_read_folder(status)])
            to_read += map(run.root.run, status.after) if status.state != "completed" else ()
    on_slurm = [entry for entry in unsettled if entry.claim["scheduler"] == "slurm"]
    for entry in unsettled:
        if entry.claim["scheduler"] == "local":
            _ask_process(entry)
    for cluster in {entry.status.slurm_cluster for entry in on_slurm}:
        _ask_slurm([entry for entry in on_slurm if entry.status.slurm_cluster == cluster], cluster)
    causes: dict[Run, Run | None] = {}
    for run in runs:
        _explain_waiting(found[run], found, causes)
    return [found[run] for run in runs]


def dropped_for(run_id: str) -> str:
    return f"dropped, because {run_id} did not complete"


def _explain_waiting(status: Status, found: Mapping[Run, Status], causes: dict[Run, Run | None]) -> Run | None:
    """Set the reason of a run that waits for others, and return the run that keeps it from ever completing, if any.

    A run that waits in vain counts as dropped at once, though Slurm may take a while to drop its job.
    """
    run = status.run
    if run in causes or status.state == "completed":
        return causes.get(run)
    causes[run] = None if status.is_active else run
    attempt = run.attempt(status.attempt)
    if not status.after or attempt.has_started():
        return causes[run]
    waited = [one for one in map(found.__getitem__, map(run.root.run, status.after)) if one.state != "completed"]
    ended = {one.id: cause for one in waited if (cause := _explain_waiting(one, found, causes))}
    if ended:
        first, cause = next(iter(ended.items()))
        status.become("cancelled", dropped_for(cause.id) + ("" if first == cause.id else f", and it waits for {first}"))
        causes[run] = cause
    elif waited and status.is_active and not status.doubtful:
        more = f" and {len(waited) - 1} more" if len(waited) > 1 else ""
        status.become("pending", f"waiting for {waited[0].id}{more}")
    return causes[run]


def _read_folder(status: Status) -> _Unsettled | None:
    attempt = status.run.latest_attempt()
    claim = attempt.claim() if attempt else None
    if attempt is None or claim is None:
        status.attempt = attempt.number if attempt else 0
        if status.run.is_completed():
            status.become("completed")
        else:
            status.become("interrupted", "it has no readable record of a submission")
        return None
    job = attempt.read("next_job") or attempt.job()
    submitting = job is None and _is_submitting(claim)
    # The submitter may have written it and ended in between.
    job = job or attempt.job()
    status.attempt, status.point, status.submitted = attempt.number, claim["point"], claim["time"]
    status.name, status.after, status.shell_line = status.run.name(claim), claim["after"], claim.get("shell_line")
    status.job_id, status.slurm_cluster = job["id"] if job else None, claim.get("slurm_cluster")
    progress = attempt.progress()
    status.step, status.warnings = progress.get("step"), _warnings(attempt, claim, progress)
    if status.step is None and attempt.number > 1:
        latest_first = [earlier.progress() for earlier in reversed(status.run.attempts())]
        progress = max(latest_first, key=lambda one: one.get("saved_step", 0))
        status.step = progress.get("saved_step") or None
    status.total, status.loss = progress.get("total"), progress.get("loss")
    return None if _has_ended(status, attempt) else _Unsettled(status, attempt, claim, job, submitting)


def _warnings(attempt: Attempt, claim: Claim, progress: Progress) -> list[str]:
    found = [f"node {node} is slow, and holds the others back" for node in progress.get("slow_nodes", ())]
    if attempt.number > 1:
        blamed = excluded_nodes((attempt.run.root.dir / claim["job"]).parent).get(attempt.run.id, ())
        found += [f"ranks kept failing on node {node}, which is avoided where others will do" for node in blamed]
    return attempt.run.warnings() + found


def _is_submitting(claim: Claim) -> bool:
    alive = processes.is_alive(claim["submitter"])
    return time.time() - claim["time"] < _SUBMIT_SECONDS if alive is None else alive


def _has_ended(status: Status, attempt: Attempt) -> bool:
    if status.run.is_completed():
        status.become("completed")
    elif (outcome := attempt.outcome()) and not outcome.goes_on:
        status.become(_STATES[outcome.kind], outcome.describe())
    elif attempt.cancel_requested() and (outcome or not attempt.has_started()):
        status.become("cancelled", "cancelled by its user")
    else:
        return False
    return True


def _set_active(entry: _Unsettled, *, running: bool, why_waiting: str = "") -> None:
    outcome = entry.attempt.outcome()
    if running and not outcome and entry.attempt.has_started():
        cancelling, progress = entry.attempt.cancel_requested(), entry.attempt.progress()
        entry.status.become("running", "being cancelled" if cancelling else progress.get("phase"))
        if pace := progress.get("mean_step_seconds"):
            entry.status.seconds_left = max(0, progress["total"] - progress["step"]) * pace
    elif outcome:
        why = f" ({why_waiting})" if why_waiting else ""
        entry.status.become("pending", f"{outcome.describe()}; it will go on{why}")
    else:
        entry.status.become("pending", "waiting for its turn" if running else why_waiting)


def _set_ended(entry: _Unsettled, state: State, reason: str) -> None:
    """Set the state of a run whose job is over, though no outcome was recorded."""
    attempt = entry.status.run.latest_attempt() or entry.attempt
    if _has_ended(entry.status, attempt):
        return
    cause = first_cause(attempt.reports())
    if entry.submitting:
        entry.status.become("pending", "being submitted")
    elif attempt.cancel_requested():
        entry.status.become("cancelled", "cancelled by its user")
    elif cause and cause.kind == "error":
        entry.status.become("failed", cause.describe())
    elif entry.job is None:
        who = "the job before it ended" if entry.claim.get("relayed") else "its submitter died"
        entry.status.become("interrupted", f"{who} before the job was queued")
    else:
        entry.status.become(state, reason)


def _ask_process(entry: _Unsettled) -> None:
    process = entry.job.get("process") if entry.job else None
    alive = processes.is_alive(process) if process else False
    if alive is False:
        reason = "its process was killed" if entry.attempt.has_started() else "it never started"
        _set_ended(entry, "interrupted", reason)
        return
    _set_active(entry, running=True)
    if process and alive is None:
        entry.status.reason = f"last seen on {process['host']}; ask there to be sure"


def _set_doubtful(entry: _Unsettled, reason: str) -> None:
    _set_active(entry, running=entry.attempt.has_started())
    entry.status.reason, entry.status.doubtful = reason, True


def is_elsewhere(claim: Claim) -> bool:
    """Return whether the run's job went to a different cluster from the one asked, where its id means nothing."""
    asked = limits.of(claim.get("slurm_cluster"))
    return bool(claim.get("cluster")) and asked.cluster_name not in (None, claim.get("cluster"))


def _ask_slurm(entries: list[_Unsettled], cluster: str | None) -> None:
    try:
        queued = states.queued_jobs({entry.claim["user"] for entry in entries}, cluster)
    except SlurmError as error:
        for entry in entries:
            _set_doubtful(entry, f"Slurm does not answer: {error}")
        return
    missing = [entry for entry in entries if entry.key not in queued]
    job_ids = {entry.job["id"] for entry in missing if entry.job}
    ended = states.ended_jobs(job_ids, cluster) if job_ids else {}
    for entry in entries:
        if job := queued.get(entry.key):
            entry.status.job_id, entry.status.expected_start = job.id, None if job.is_running else job.start
            _set_active(entry, running=job.is_running, why_waiting=job.reason)
        elif entry.job is None and entry.claim.get("relayed") and _has_queued_job(entry, queued):
            _set_active(entry, running=False, why_waiting="waiting for a place in the queue")
        elif is_elsewhere(entry.claim):
            _set_doubtful(entry, f"its job is on the cluster {entry.claim['cluster']}; ask there to be sure")
        elif entry.claim["user"] != processes.user_name() and entry.key not in ended:
            _set_doubtful(entry, f"Slurm does not show {entry.claim['user']}'s job")
        else:
            _set_ended(entry, *_explain_end(ended.get(entry.key), entry))


def _has_queued_job(entry: _Unsettled, queued: Mapping[states.JobKey, states.JobState]) -> bool:
    """Return whether any job of the run's submission is still there to queue the next."""
    folders = files.names_in((entry.status.run.root.dir / entry.claim["job"]).parent)
    return any(folder in folders for folder, _ in queued)


def _explain_end(job: states.JobState | None, entry: _Unsettled) -> tuple[State, str]:
    state = job.state if job else ""
    if state == "CANCELLED":
        return "cancelled", "cancelled in Slurm"
    if state in ("FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"):
        return "failed", f"Slurm says {state}; the log may say why"
    if state in ("TIMEOUT", "NODE_FAIL", "PREEMPTED", "DEADLINE"):
        return "interrupted", f"Slurm says {state}"
    stop = entry.attempt.read("stop")
    return "cancelled" if stop == "cancelled" else "interrupted", "its job has left the queue"
