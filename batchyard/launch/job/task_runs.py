"""Track which runs of one task of a job array still have work to do."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.launch.status import dropped_for, statuses
from batchyard.runs import files
from batchyard.runs.folder import Attempt, Claim, Root, Run
from batchyard.runs.outcome import Outcome
from batchyard.slurm.executor import SCRIPT_NAME


class TaskRuns:
    """The runs of one array task: usually one run, or several that go one after the other or share a node."""

    def __init__(self, job_folder: Path, run_ids: Sequence[str]) -> None:
        self._folder, self.root = job_folder, Root(job_folder.parents[2])
        self.runs = [self.root.run(run_id) for run_id in run_ids]
        self._unfinished = list(self.runs)
        claims = {run: claim for run in self.runs if self._holds(claim := run.latest_claim()) and claim}
        self._after = {run: list(map(self.root.run, claim["after"])) for run, claim in claims.items()}
        # For each follow-up, the first run of its chain.
        self._heads: dict[Run, Run] = {}
        for run, claim in claims.items():
            if follows := claim.get("follows"):
                self._heads[run] = self._heads.get(first := self.root.run(follows), first)
        self.refresh_awaited()

    def _holds(self, claim: Claim | None) -> bool:
        return bool(claim and claim["job"].endswith(self._folder.name))

    def refresh_awaited(self) -> None:
        """Look up which of the runs that this task waits for are still pending or running in other jobs."""
        outside = {run for own in self._after.values() for run in own} - self._after.keys()
        found = statuses([run for run in outside if not run.is_completed()])
        self._active_elsewhere = {status.run for status in found if status.is_active}

    def open_attempt(self, run: Run) -> Attempt | None:
        """Return a run's latest attempt if it is this job's and unfinished. One that waits in vain is cancelled."""
        attempt = run.latest_attempt()
        if not attempt or not self._holds(attempt.claim()) or run.is_completed():
            return None
        outcome = attempt.outcome()
        if (outcome and not outcome.goes_on) or attempt.cancel_requested():
            return None
        for first in self._after.get(run, ()):
            if not (first in self._active_elsewhere or first.is_completed() or self.open_attempt(first)):
                attempt.end(Outcome("cancelled", dropped_for(first.id)))
                return None
        return attempt

    def unfinished(self) -> Iterator[Attempt]:
        for run in list(self._unfinished):
            if attempt := self.open_attempt(run):
                yield attempt
            else:
                self._unfinished.remove(run)

    def is_ready(self, run: Run) -> bool:
        return all(first.is_completed() for first in self._after.get(run, ()))

    def with_dependents(self, runs: Sequence[Run]) -> list[Run]:
        """Return these runs, and all runs of this task that wait for them."""
        found = list(runs)
        for later, own in self._after.items():
            if any(first in found for first in own):
                found.append(later)
        return found

    def next_follow_up(self, ended: Run, running: Sequence[Run]) -> Run | None:
        """Return the follow-up to start in the place of a run that has ended, if one is ready."""
        chain = (run for run, head in self._heads.items() if head == self._heads.get(ended, ended))
        waiting = (run for run in chain if run not in running and self.open_attempt(run))
        return next(filter(self.is_ready, waiting), None)

    def next_attempt(self, last: Attempt) -> Attempt | None:
        """Add the attempt after `last`, for the same job. Returns None if another process has added it first."""
        claim = last.claim()
        assert claim is not None
        attempt = last.run.add_attempt(last.number + 1, claim, last.job())
        if attempt and claim["scheduler"] == "slurm":
            files.link_into(attempt.dir, self._folder / SCRIPT_NAME)
        return attempt
