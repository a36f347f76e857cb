"""What a job is to run. It lies in the job's folder, so the script is the same for any runs with one request."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.folder import Run


@dataclass(frozen=True)
class Manifest:
    # Run ids, for each task of the array.
    lanes: list[list[str]]
    width: int
    # Ranks start where the user was.
    cwd: str
    env: dict[str, str]
    # Of the ranks' packages, where their Python is not the supervisor's.
    versions: dict[str, str] | None = None
    # How many tasks of the array run at once.
    throttle: int | None = None
    # The folder of the job that this one queues as it ends.
    next_job: str | None = None
    # Whether the submission's last job asks Slurm for a mail.
    mails: bool = False

    def write(self, job_folder: Path) -> None:
        files.write_json(job_folder / "manifest.json", dataclasses.asdict(self))

    @classmethod
    def read(cls, job_folder: Path) -> "Manifest":
        return files.as_record(cls, files.read_json(job_folder / "manifest.json"))


def submitted_from(run: Run) -> Path | None:
    """The folder that a run's ranks last started in, if its job's manifest is still there."""
    claim = run.latest_claim()
    manifest = claim and files.read_json(run.root.dir / claim["job"] / "manifest.json")
    return Path(manifest["cwd"]) if manifest else None
