"""Wait for runs to end, showing what they do."""

import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.console.messages import as_text
from batchyard.console.progress import ProgressDisplay, is_progress_line
from batchyard.launch.status import Status, statuses
from batchyard.runs.folder import Progress, Run
from batchyard.runs.outcome import first_cause

_POLL_SECONDS = 0.25
# Files are cheap to look at; a busy site's controller is not.
_SLURM_POLL_SECONDS = (2, 60)


class LogTail:
    """Reads the new lines of one rank's log, across a run's attempts."""

    def __init__(self, run: Run, rank: int, first_attempt: int) -> None:
        self._run, self._rank, self._first = run, rank, first_attempt
        self._offsets: dict[Path, int] = {}

    def new_lines(self, *, to_the_end: bool = False) -> Iterator[str]:
        for attempt in self._run.attempts():
            path = attempt.rank_log(self._rank)
            if attempt.number < self._first or not path.exists():
                continue
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                data = file.read()
            data = data if to_the_end else data[: data.rfind(b"\n") + 1]
            self._offsets[path] = self._offsets.get(path, 0) + len(data)
            yield from data.decode(errors="replace").splitlines()


def _milestone(run: Run) -> object:
    """Return a value that changes when an attempt starts or ends, which is when Slurm is worth asking."""
    attempt = run.latest_attempt()
    return attempt and (attempt.number, attempt.has_started(), attempt.outcome())


def wait_for(runs: Sequence[Run], *, rank: int = 0, from_attempt: int | None = None) -> list[Status]:
    """Wait for runs to end, and return their states. A single run's log is shown, and of several, each one's end."""
    milestones = {run: _milestone(run) for run in runs}
    current = {status.id: status for status in statuses(runs)}
    watched = runs[0] if len(runs) == 1 else None
    tail = LogTail(watched, rank, from_attempt or current[watched.id].attempt) if watched else None
    live = sys.stderr.isatty()
    display, shown_unit = ProgressDisplay(live=live), "run"
    interval, asked_at, announced = _SLURM_POLL_SECONDS[0], time.monotonic(), None
    try:
        while True:
            active = [status for status in current.values() if status.is_active]
            for line in tail.new_lines(to_the_end=not active) if tail else ():
                if not (live and is_progress_line(line)):
                    display.clear()
                    print(as_text(line, colours=True), flush=True)
            if not active:
                return list(current.values())
            if not watched:
                progress, unit = _progress_of_several(active, len(runs))
                if unit != shown_unit:
                    display.close()
                    display, shown_unit = ProgressDisplay(live=live), unit
                display.show(progress, unit=unit)
            elif active[0].state == "pending" and active[0].reason != announced:
                announced = active[0].reason
                _announce_wait(active[0], display)
            elif live and (attempt := watched.latest_attempt()):
                display.show(attempt.progress())
            time.sleep(_POLL_SECONDS + len(active) / 200)
            due = not _is_on_slurm(active[0]) or time.monotonic() - asked_at > interval
            if due:
                interval, asked_at = min(interval * 3 // 2, _SLURM_POLL_SECONDS[1]), time.monotonic()
            before, milestones = milestones, {status.run: _milestone(status.run) for status in active}
            for status in statuses([run for run in milestones if due or milestones[run] != before[run]]):
                if news := _news(current[status.id], status, is_alone=bool(watched)):
                    display.clear()
                    print(as_text(news), flush=True)
                current[status.id] = status
    finally:
        display.close()


def _news(before: Status, now: Status, *, is_alone: bool) -> str | None:
    """Return the line that announces a run's change of state, if it deserves one."""
    if is_alone:
        has_begun = now.state == "running" and (before.state, before.attempt) != (now.state, now.attempt)
        return f"Running in job {now.job_id}" if has_begun and _is_on_slurm(now) else None
    line = " ".join(filter(None, (now.id, now.point, now.state)))
    if (before.state, now.state) == ("running", "pending"):
        return f"{line}: {now.reason}"
    return None if now.is_active else line


def _is_on_slurm(status: Status) -> bool:
    return not (status.job_id or "").startswith("local")


def _progress_of_several(active: Sequence[Status], total: int) -> tuple[Progress, str]:
    """Return the progress of several runs, and its unit.

    While only one is running its steps are shown, since a count of runs may stand still for hours.
    """
    running = [status.run.latest_attempt() for status in active if status.state == "running"]
    progress = running[0].progress() if len(running) == 1 and running[0] else Progress()
    if "total" in progress:
        return progress, f"run {total - len(active) + 1} of {total}, step"
    return Progress(step=total - len(active), total=total), "run"


def _announce_wait(status: Status, display: ProgressDisplay) -> None:
    if status.reason not in (None, "waiting for its turn"):
        display.clear()
        print(as_text(f"Pending: {status.reason}"), flush=True)


def log_files(run: Run, rank: int | None) -> list[Path]:
    """List a rank's logs. With no rank, list rank 0's, those of a rank that failed, and the job's own."""
    paths = []
    for attempt in run.attempts():
        if rank is not None:
            paths.append(attempt.rank_log(rank))
            continue
        claim, job, cause = attempt.claim(), attempt.job(), attempt.outcome() or first_cause(attempt.reports())
        paths += [attempt.rank_log(0), attempt.rank_log((cause and cause.rank) or 0), attempt.job_log]
        if claim and job:
            folder = run.root.dir / claim["job"]
            paths += [folder / name for name in (f"slurm-{job['id']}.log", "slurm.log", "local.log")]
    return [path for path in dict.fromkeys(paths) if path.exists() and path.stat().st_size]
