"""Have each job of a pipeline queue the next as it ends, where the site's submit limit cannot take them all at once."""

import time
from pathlib import Path

from batchyard.launch.job.dependencies import submit_tasks
from batchyard.launch.job.manifest import Manifest
from batchyard.launch.job.task_runs import TaskRuns
from batchyard.launch.status import statuses
from batchyard.runs.folder import Root
from batchyard.runs.outcome import Outcome
from batchyard.slurm.commands import SlurmError

# Seconds to wait before each try. Other tasks of the array may have just ended, and still count towards the limit.
_PAUSES = (0, 2, 5, 10, 20)


def queue_next_job(folder: Path, variables: dict[str, str | None]) -> None:
    """Queue the next job that has work, once all the runs of the job in `folder` have ended."""
    root, manifest = Root(folder.parents[2]), Manifest.read(folder)
    runs = [root.run(run_id) for task in manifest.lanes for run_id in task]
    if not manifest.next_job or any(status.is_active for status in statuses(runs)):
        return
    folder = folder.with_name(manifest.next_job)
    try:
        (folder / "taken").mkdir()
    except FileExistsError:
        return
    tasks = (list(TaskRuns(folder, run_ids).unfinished()) for run_ids in Manifest.read(folder).lanes)
    if not (attempts := {number: own for number, own in enumerate(tasks) if own}):
        queue_next_job(folder, variables)
        return
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            submit_tasks(folder, attempts, variables)
            return
        except SlurmError as error:
            reason = f"Slurm refused its job: {error}"
    for attempt in (attempt for own in attempts.values() for attempt in own):
        attempt.end(Outcome("stopped", reason))
