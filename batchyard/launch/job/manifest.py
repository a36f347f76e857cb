"""The list of a job's runs. It is a file in the job's folder, so that the job script need not name them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.folder import Run


@dataclass(frozen=True)
class Manifest:
    # The run ids of each task of the job array.
    lanes: list[list[str]]
    width: int
    # The folder that the user submitted from, in which the ranks start.
    cwd: str
    env: dict[str, str]
    # The versions of the ranks' packages, if their Python is not the supervisor's.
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
    """Return the folder that a run was last submitted from, or None if its job's manifest is gone."""
    claim = run.latest_claim()
    manifest = claim and files.read_json(run.root.dir / claim["job"] / "manifest.json")
    return Path(manifest["cwd"]) if manifest else None
