"""Carry out a submission: claim its runs, then start their jobs."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batchyard.hpc_tech import secrets
from batchyard.hpc_tech.caches import HUB_VARIABLES
from batchyard.hpc_tech.containers import overriding_copies
from batchyard.launch.control.select import latest_sweep_of
from batchyard.launch.job.dependencies import submit_tasks
from batchyard.launch.job.manifest import Manifest
from batchyard.launch.job.records import recorded_versions
from batchyard.launch.own_code import kept
from batchyard.launch.own_code.finding import code_of
from batchyard.launch.plan.environment import ranks_versions
from batchyard.launch.plan.jobs import Job
from batchyard.launch.plan.planned import PlannedRun
from batchyard.launch.plan.submission import Submission
from batchyard.launch.snapshot import entry_command
from batchyard.runs import files, orphans, processes
from batchyard.runs.folder import Attempt, Claim, JobRecord, Root
from batchyard.runs.outcome import Outcome
from batchyard.slurm import commands, executor, limits
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.storage import dump_spec


@dataclass(frozen=True)
class ClaimedJob:
    """A planned job whose folder is written, with the attempts that it has claimed."""

    job: Job
    dir: Path
    # By task. A run that another shell claimed first is not among them.
    attempts: list[list[Attempt]]

    def record_process(self, pid: int | None = None) -> None:
        """Record the process of a local job in its attempts: by default this one."""
        process = processes.identify(pid)
        record: JobRecord = {"id": f"local-{process['pid']}", "process": process}
        for attempt in self.attempts[0]:
            attempt.write("job", record)


def claim(submission: Submission) -> tuple[str, list[ClaimedJob]]:
    """Write the sweep and the run folders. Returns the sweep's id, and the jobs that have something to run."""
    root = Root(Path(submission.runs[0].spec.root))
    _end_orphans(submission)
    try:
        sweep_dir = _write_sweep(submission, root)
        folders = [sweep_dir / f"job-{os.urandom(5).hex()}" for _ in submission.jobs]
        deferred = [
            folder.name if job.is_deferred else None for job, folder in zip(submission.jobs, folders, strict=True)
        ]
        lost: set[str] = set()
        jobs = [
            _claim_job(job, folder, next_job, submission, lost)
            for job, folder, next_job in zip(submission.jobs, folders, [*deferred[1:], None], strict=True)
        ]
    except OSError as error:
        raise Refused(Problem("root", root.dir, f"cannot be written: {error.strerror}")) from None
    return sweep_dir.name, [job for job in jobs if any(job.attempts)]


def _write_sweep(submission: Submission, root: Root) -> Path:
    folder = root.sweeps_dir / f"sweep-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    folder.mkdir(parents=True)
    record = {"runs": [run.id for run in submission.runs], "name": submission.name, "resumes": submission.resumes}
    files.write_json(folder / "sweep.json", record)
    return folder


def rename_earlier_runs(submission: Submission) -> None:
    """Give the runs that exist already the `name` that they are submitted with. A pipeline renames no named run."""
    root = submission.runs[0].run.root
    if not submission.jobs and submission.name and any(run.entry for run in submission.runs):
        # A pipeline's name is its sweep's, and `claim` writes none when nothing is left to run.
        latest = latest_sweep_of([run.run for run in submission.runs])
        if root.sweep_record(latest).get("name") != submission.name:
            _write_sweep(submission, root)
    for run in submission.runs:
        earlier, name = submission.earlier.get(run.id), run.spec.label
        if earlier and name and name != earlier.name and not (run.entry and earlier.name):
            run.run.rename(name)


def _end_orphans(submission: Submission) -> None:
    """End the programs that a killed local attempt left running, so that the next does not run beside them."""
    again = (submission.earlier.get(run.id) for job in submission.jobs for run in job.runs)
    last = [status.run.attempt(status.attempt) for status in again if status]
    orphans.end({str(attempt.dir) for attempt in last if "process" in (attempt.job() or {}) and not attempt.outcome()})


def _claim_job(job: Job, folder: Path, next_job: str | None, submission: Submission, lost: set[str]) -> ClaimedJob:
    """Write a job's folder, and claim an attempt of each of its runs.

    A run that another shell claimed first is added to `lost`, and the runs that wait for it are left to that shell too.
    """
    folder.mkdir()
    job.snapshot.write()
    kept.keep(folder, {run.id: code_of(run.spec) for run in job.runs})
    cluster, queue, carried = job.spec.cluster, job.placement.queue, _hub_variables(job)
    carried |= overriding_copies(cluster.software.container, (queue.env if queue else {}) | cluster.env | carried)
    tasks, versions = [[run.id for run in task] for task in job.tasks], ranks_versions(job.spec)
    versions = versions and recorded_versions(versions)
    throttle, mails = job.spec.sweep.throttle, bool(cluster.mail and job.script)
    Manifest(tasks, job.width, str(Path.cwd()), carried, versions, throttle, next_job, mails).write(folder)
    if job.script:
        files.write_text(folder / executor.SCRIPT_NAME, job.script)
    shared: Claim = {
        "job": "/".join(folder.parts[-3:]),
        "lane": 0,
        "scheduler": job.spec.cluster.scheduler,
        "code": job.snapshot.dir.name,
        "user": processes.user_name(),
        "submitter": processes.identify(),
        "time": time.time(),
        "after": [],
        "point": "",
        "cluster": limits.of(cluster.slurm_cluster).cluster_name if job.script else None,
        "slurm_cluster": cluster.slurm_cluster,
        "relayed": job.is_deferred,
    }
    attempts: list[list[Attempt]] = [[] for _ in job.tasks]
    for task, runs in enumerate(job.tasks):
        for run in runs:
            # Two shells that saw the same last attempt ask for the same number, and only one gets it.
            number = earlier.attempt + 1 if (earlier := submission.earlier.get(run.id)) else 1
            own: Claim = {
                **shared,
                "lane": task,
                "after": list(run.after),
                "follows": run.follows,
                "point": run.point,
                "name": run.spec.label or (earlier.name if earlier else None),
                "in_pipeline": bool(run.entry),
                "shell_line": run.spec.shell_line,
            }
            if lost.isdisjoint(run.after) and (attempt := _claim_run(run, number, own, folder)):
                attempts[task].append(attempt)
            else:
                lost.add(run.id)
    return ClaimedJob(job, folder, attempts)


def _hub_variables(job: Job) -> dict[str, str]:
    """Return the variables by which the ranks find the same models and data sets as the checks did."""
    # A site may hide the submitter's environment from the job.
    carried = {name: os.environ[name] for name in HUB_VARIABLES if name in os.environ}
    cluster, reads = job.spec.cluster, {name for run in job.runs for name in run.spec.action.reads}
    if "model" in reads and cluster.software.container.image:
        from huggingface_hub.constants import HF_HUB_CACHE

        # An image may name a cache of its own.
        carried["HF_HUB_CACHE"] = HF_HUB_CACHE
    is_model_here = "model" in reads and "offline" not in job.spec.skip_checks
    if ("data" in reads or is_model_here) and not cluster.internet:
        # Otherwise a server or `datasets` would wait for the Hub's timeouts, and may then overlook what was staged.
        carried["HF_HUB_OFFLINE"] = "1"
    return carried


def _claim_run(planned: PlannedRun, number: int, claim: Claim, job_folder: Path) -> Attempt | None:
    """Claim a run's next attempt, and write its spec. Return None if another shell claimed it first."""
    run = planned.run
    if attempt := run.add_attempt(number, claim):
        # Format 1 kept no spec with an attempt, and `usage` prices each by the resources that it had.
        for earlier in run.attempts()[:-1] if number > 1 and run.spec_file.exists() else ():
            if not (earlier.dir / run.spec_file.name).exists():
                files.link_into(earlier.dir, run.spec_file)
        files.write_text(run.spec_file, dump_spec(planned.spec))
        # `load_spec` finds it there if the run's own is lost.
        files.link_into(attempt.dir, run.spec_file)
        if planned.choice:
            planned.choice.write(run)
        kept.record(attempt, planned.spec, code_of(planned.spec))
        if claim["scheduler"] == "slurm":
            files.link_into(attempt.dir, job_folder / executor.SCRIPT_NAME)
    return attempt


@commands.waiting_out_outages()
def queue_on_slurm(jobs: Sequence[ClaimedJob]) -> list[str | None]:
    """Queue all the jobs or none, and return their ids. A job that the one before it will queue has None."""
    job_ids: dict[Path, str] = {}
    try:
        seal = None
        for job in jobs:
            # The job that queues this one has only its own key.
            seal = seal if seal and job.job.is_deferred else secrets.seal(job.job.spec.cluster)
            seal.write(job.dir)
            if not (job.job.is_deferred and job_ids):
                # Tasks that another shell took whole are not queued a second time.
                held = {task: attempts for task, attempts in enumerate(job.attempts) if attempts}
                job_ids[job.dir] = submit_tasks(job.dir, held, seal.variables)
    except commands.Unanswered as error:
        # The claims stay open, so a job that was accepted runs, and `status` finds it by its folder.
        fix = "Submit the same command again when it answers: that queues only what is missing."
        raise Refused(Problem("", None, f"Slurm does not answer, so some jobs may be queued: {error}", fix)) from None
    except (commands.SlurmError, OSError) as error:
        for attempt in (attempt for job in jobs for task in job.attempts for attempt in task):
            attempt.end(Outcome("cancelled", f"sbatch refused the submission: {error}"))
        for job in (job for job in jobs if job.dir in job_ids):
            with contextlib.suppress(commands.SlurmError):
                commands.cancel([job_ids[job.dir]], job.job.spec.cluster.slurm_cluster)
        raise Refused(Problem("", None, f"sbatch refused the submission, and nothing is queued: {error}")) from None
    return [job_ids.get(job.dir) for job in jobs]


def start_in_background(job: ClaimedJob) -> subprocess.Popen[bytes]:
    """Start a local job's supervisor.

    It has a session of its own, so that it outlives the shell, and gets Ctrl-C only when that is passed on.
    """
    supervisor, worker = (
        entry_command(sys.executable, job.job.snapshot.dir, name) for name in ("supervisor", "worker")
    )
    with (job.dir / "local.log").open("ab") as log:
        process = subprocess.Popen(
            [*supervisor, "--local", *worker],
            cwd=job.dir,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    job.record_process(process.pid)
    return process
