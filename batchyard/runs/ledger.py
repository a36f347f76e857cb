"""The record of each Slurm attempt that `usage` adds up. It is kept when its run is removed."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.elapsed import elapsed_seconds, unsaved_shares
from batchyard.runs.folder import Root, Run

_REMOVED = "removed.jsonl"


@dataclass(frozen=True)
class LedgerEntry:
    run_id: str
    name: str | None
    # The job's folder, relative to the root, and its task in the job array.
    job: str
    task: int
    job_ids: list[str]
    # None if the attempt never started.
    start: float | None
    seconds: float
    # How many runs shared the node.
    width: int
    # Whether the run ended without a result.
    failed: bool
    # The share of its time whose work had to be done again.
    repeated: float
    # A spec with the job's cluster and resources, relative to the root.
    spec_file: str


def entries_of(run: Run, *, failed: bool) -> Iterator[LedgerEntry]:
    for attempt, unsaved in unsaved_shares(run).items():
        claim, started = attempt.claim(), attempt.read("started") or {}
        if not claim or claim["scheduler"] != "slurm":
            continue
        spec_file = own if (own := attempt.dir / run.spec_file.name).exists() else run.spec_file
        yield LedgerEntry(
            run_id=run.id,
            name=run.name(),
            job=claim["job"],
            task=claim["lane"],
            job_ids=[job["id"] for job in (attempt.job(), attempt.read("next_job")) if job],
            start=started.get("time"),
            seconds=elapsed_seconds(attempt, started["time"]) if started else 0,
            width=started.get("width", 1),
            failed=failed,
            repeated=unsaved,
            spec_file=str(spec_file.relative_to(run.root.dir)),
        )


def keep_entries(run: Run, *, failed: bool) -> None:
    """Copy a run's entries to the folders of its jobs, before the run is removed."""
    for entry in entries_of(run, failed=failed):
        folder, spec_file = run.root.dir / entry.job, run.root.dir / entry.spec_file
        if folder.is_dir() and spec_file.exists():
            if not (folder / spec_file.name).exists():
                files.link_into(folder, spec_file)
            kept = dataclasses.replace(entry, spec_file=str(Path(entry.job, spec_file.name)))
            files.append_json_lines(folder / _REMOVED, [dataclasses.asdict(kept)])


def entries_of_removed_runs(root: Root) -> Iterator[LedgerEntry]:
    for path in root.sweeps_dir.glob(f"*/*/{_REMOVED}"):
        yield from (files.as_record(LedgerEntry, row) for row in files.JsonLines(path))
