"""Have Slurm send one mail when a whole submission is over.

Slurm mails about jobs, and a submission may take many, each of which may be requeued. So a job is queued to mail only
if it fails, which covers a script that dies before the supervisor starts. The supervisor turns that off, and the last
one to finish asks for a mail about its own job, which it first names after the outcome.
"""

import contextlib
import re
from collections import Counter
from pathlib import Path

from batchyard.launch.status import Status, statuses
from batchyard.runs.folder import Root
from batchyard.slurm import commands, this_job


def turn_off() -> None:
    _update_this_job("MailType=NONE")


def send_if_all_is_over(job_folder: Path) -> None:
    """Ask Slurm to mail when this job ends, if no run of its submission is still pending or running."""
    root, sweep_dir = Root(job_folder.parents[2]), job_folder.parent
    found = statuses([run for run in map(root.run, root.runs_of_sweep(sweep_dir.name)) if run.dir.exists()])

    def is_still_to_end(status: Status) -> bool:
        # A run that was already queued, or has been resumed since, belongs to another submission.
        claim = status.run.latest_claim() if status.is_active else None
        return bool(claim and Path(claim["job"]).parent.name == sweep_dir.name)

    if not found or any(map(is_still_to_end, found)):
        return
    try:
        # If several jobs finish together, only one can make this folder.
        (sweep_dir / "mailed").mkdir()
    except FileExistsError:
        return
    except OSError:
        # The quota may be full, and then the user needs the mail all the more.
        pass
    names = {status.name for status in found}
    shared_name = names.pop() if len(names) == 1 else None
    name = shared_name or root.sweep_record(sweep_dir.name).get("name")
    title = name or (found[0].id if len(found) == 1 else sweep_dir.name)
    counts = Counter(status.state for status in found)
    outcome = found[0].state if len(found) == 1 else ",".join(f"{count}-{state}" for state, count in counts.items())
    # Sites' mail programs split the subject at spaces. Without ARRAY_TASKS, Slurm would wait for the whole array.
    job_name = re.sub(r"[^\w.+-]+", "-", title)[:100]
    _update_this_job(f"JobName={job_name}:{outcome}", "MailType=END,FAIL,ARRAY_TASKS")


def _update_this_job(*fields: str) -> None:
    with contextlib.suppress(commands.SlurmError):
        commands.call("scontrol", "update", f"JobId={this_job.job_id()}", *fields)
