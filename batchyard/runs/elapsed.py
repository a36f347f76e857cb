"""Work out from an attempt's records how long it ran, and how much of that work was lost."""

import itertools
from collections.abc import Iterator

from batchyard.runs import files
from batchyard.runs.folder import Attempt, Run

# An outcome recorded this long after the last sign of life was written by the next job, so its time is not the end.
_QUIET_SECONDS = 300


def elapsed_seconds(attempt: Attempt, start: float) -> float:
    """Return the time from `start` to the attempt's end, or to its last sign of life if it was killed."""
    outcome, last = attempt.outcome(), start
    for sign in _signs_of_life(attempt, start):
        last = max(last, sign)
        if outcome and 0 <= outcome.time - last < _QUIET_SECONDS:
            return outcome.time - start
    return last - start


def _signs_of_life(attempt: Attempt, start: float) -> Iterator[float]:
    """Yield times at which the attempt was alive, the cheapest to read first."""
    yield start
    yield attempt.progress().get("time", 0)
    yield from (report.time for report in attempt.reports())
    yield from (sample["time"] for sample in files.read_json_lines(attempt.usage_file(0))[-1:])


def unsaved_shares(run: Run) -> dict[Attempt, float]:
    """Return for each attempt the share of its steps that a later attempt had to run again."""
    attempts, shares, saved = run.attempts(), {}, 0
    for attempt, following in itertools.pairwise(attempts):
        progress, outcome = attempt.progress(), attempt.outcome()
        first, last = progress.get("steps_before", saved), progress.get("step", 0)
        # An engine that keeps its own checkpoints shows them only by where it goes on.
        saved = progress.get("saved_step", following.progress().get("steps_before", first))
        if last > first:
            shares[attempt] = min(1, max(0, last - saved) / (last - first))
        else:
            # A script that reports no steps may keep checkpoints of its own, and is trusted to when told to stop.
            shares[attempt] = 0 if "step" not in progress and outcome and outcome.kind == "stopped" else 1
    return shares | dict.fromkeys(attempts[-1:], 0)
