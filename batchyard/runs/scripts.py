"""The records by which a user's script and the rank that started it talk to each other.

They are files in the attempt's folder, since a pipe or a launcher may swallow a signal or an exit status.
"""

import contextlib
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from batchyard.runs import files, processes
from batchyard.runs.folder import Attempt
from batchyard.runs.outcome import Outcome

_STARTER_VARIABLE = "BATCHYARD_STARTER"
# EX_TEMPFAIL: the program has saved its work and wants to be run again.
SAVED_STATUS = 75
# The attempt's record with the figures of a script that has trained to its end.
SUMMARY = "trained"
SHELLS = ("bash", "sh", "dash", "zsh")


@dataclass(frozen=True)
class Starter:
    """The rank that runs a shell line, as the line's processes know it."""

    rank: int
    pid: int

    def as_variables(self) -> dict[str, str]:
        return {_STARTER_VARIABLE: f"{self.rank}:{self.pid}"}

    @classmethod
    def of_this_process(cls) -> "Starter | None":
        value = os.environ.get(_STARTER_VARIABLE)
        return cls(*map(int, value.split(":"))) if value else None


@dataclass(frozen=True)
class Script:
    """A process that has called `batchyard.train`."""

    process: processes.ProcessId
    # Its rank among the script's own ranks, of which a launcher makes several for each of ours.
    rank: int
    # None while it trains.
    outcome: Outcome | None = None

    def write(self, attempt: Attempt, starter: Starter) -> None:
        attempt.write(f"script-{starter.rank}-{self.rank}", dataclasses.asdict(self))

    def running(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.process["pid"]) if processes.is_alive(self.process) else None
        return None


def scripts_of(attempt: Attempt, rank: int | None = None) -> list[Script]:
    """List the scripts that one of the attempt's ranks has started, or that any rank has."""
    records = map(files.read_json, attempt.dir.glob(f"script-{'*' if rank is None else rank}-*.json"))
    return [
        Script(one["process"], one["rank"], one["outcome"] and files.as_record(Outcome, one["outcome"]))
        for one in records
        if one
    ]


def still_training(attempt: Attempt, rank: int | None = None) -> list[psutil.Process]:
    return [process for one in scripts_of(attempt, rank) if not one.outcome and (process := one.running())]


def figures_in(result_file: Path) -> dict[str, Any] | None:
    """Read a script's own `result.json`, which may have its figures at the top or under `metrics`."""
    if not isinstance(written := files.read_json(result_file), dict):
        return None
    figures = written["metrics"] if isinstance(written.get("metrics"), dict) else written
    return files.without_nan(figures)


def take_result(attempt: Attempt, *, is_done: bool) -> dict[str, Any]:
    """Return the figures of a `result.json` that the shell line wrote, and move it so it cannot pass for the run's."""
    run = attempt.run
    if run.latest_attempt() != attempt or not (is_done or run.is_completed()) or not run.result_file.exists():
        return {}
    return figures_in(run.result_file.replace(attempt.dir / run.result_file.name)) or {}
