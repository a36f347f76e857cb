"""Show or start a prepared submission, and wait for it if asked."""

import signal
import subprocess
import sys
import threading

from batchyard.console.messages import STOPPING, print_problems
from batchyard.hpc_tech.ranks import Rank
from batchyard.launch import lost_files
from batchyard.launch.control import submit, summary
from batchyard.launch.control.select import latest_sweep_of, refuse_bad_name
from batchyard.launch.plan.submission import Submission
from batchyard.launch.status import Status, statuses


def carry_out(
    submission: Submission, *, may_run_here: bool = True, scripts: bool = True, report: summary.Reporter | None = None
) -> list[Status] | None:
    """Start a submission, or show it in a dry run. Return the runs' final states if it waited for them, else None."""
    show_notes(submission)
    summary.show_skipped(submission)
    spec = submission.runs[0].spec
    if spec.dry_run:
        summary.show_plan(submission, scripts=scripts)
        return None
    _restore_models(submission)
    submit.rename_earlier_runs(submission)
    is_local = spec.cluster.scheduler == "local"
    waits = is_local if spec.wait is None else spec.wait
    sweep_id, jobs = submit.claim(submission) if submission.jobs else ("", [])
    attempts = [attempt for job in jobs for task in job.attempts for attempt in task]
    handle = submission.runs[0].id if len(submission.runs) == 1 else sweep_id
    handle = handle or latest_sweep_of([run.run for run in submission.runs])
    summary.show_taken(submission, len(attempts))

    supervisor = None
    if is_local and waits and may_run_here and len(attempts) == 1 and jobs[0].job.placement.ranks == 1:
        from batchyard.launch.job.foreground import run_here

        print(f"Running {attempts[0].run.id}", flush=True)
        jobs[0].record_process()
        run_here(attempts[0], Rank())
    elif is_local and jobs:
        supervisor = submit.start_in_background(jobs[0])
        summary.show_started(jobs, handle, waits=waits)
    elif jobs:
        summary.show_queued(submission, jobs, submit.queue_on_slurm(jobs), handle)
    if not waits:
        return None
    final = _wait(submission, supervisor, from_attempt=attempts[0].number if attempts else None)
    summary.show_ends(final, handle, report)
    return final


def show_notes(submission: Submission) -> None:
    """Print a submission's warnings and notes, or refuse a bad `name`. A run may keep any name that it has."""
    for run in submission.runs:
        if run.spec.name and not run.entry and run.spec.name != getattr(submission.earlier.get(run.id), "name", None):
            refuse_bad_name(run.spec.name)
    print_problems(submission.notes)


def _restore_models(submission: Submission) -> None:
    """Restore the lost model of each skipped run from its checkpoint, since a completed run is not run again."""
    for planned in submission.skipped:
        if not planned.spec.learns_noise and lost_files.restore_model(planned.run):
            print(f"Put the lost model of {planned.id} back from its checkpoint.")


def _wait(submission: Submission, supervisor: subprocess.Popen[bytes] | None, from_attempt: int | None) -> list[Status]:
    """Wait for the runs to end. Ctrl-C and SIGTERM are passed on to a local supervisor."""
    from batchyard.launch.control.follow import wait_for

    runs = [run.run for run in submission.runs]
    now = statuses(runs)
    if supervisor is None and not any(status.is_active for status in now):
        return now

    def pass_on(number: int, frame: object) -> None:
        assert supervisor is not None
        supervisor.send_signal(number)
        print(STOPPING, file=sys.stderr)

    passes_on = supervisor and threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM) if passes_on}
    try:
        return wait_for(runs, from_attempt=from_attempt)
    except KeyboardInterrupt:
        print("\nNo longer waiting; the jobs go on.", file=sys.stderr)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
