"""The `Context` that an action receives, through which it logs, reports progress and learns when to stop."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchyard.runs import files
from batchyard.runs.folder import Attempt, Progress, Run, WarningRecord
from batchyard.spec.errors import Interrupted

# Unlike the time limit's warning, these reach a rank's children too.
ORDERS_TO_END = (signal.SIGTERM, signal.SIGINT)
_LATE_SIGNAL_SECONDS = 2
_LOOK_EVERY_SECONDS = 0.05
_PROGRESS_INTERVAL_SECONDS = 0.5
# The thread that saves checkpoints publishes progress too.
_PUBLISHING = threading.RLock()
# The context of the action that this process runs.
CURRENT: ContextVar["Context | None"] = ContextVar("context", default=None)


def recorded_stop_signal(attempt: Attempt) -> int | None:
    """Return the signal that corresponds to the attempt's `stop` record, or None if it was not told to stop."""
    cause = attempt.read("stop")
    return None if cause is None else signal.SIGUSR2 if cause == "time" else signal.SIGTERM


class Peers:
    """How an action's ranks talk to each other. This base class is for a rank that is not connected to others."""

    def any(self, flag: bool) -> bool:
        return flag

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def barrier(self) -> None:
        self.any(False)

    def slow_nodes(self, waited: float) -> list[str]:
        """Return the nodes that hold the others back, given how long this rank has waited between two steps."""
        return []

    def for_another_thread(self) -> "Peers":
        """Return a second channel between the same ranks, whose calls cannot get mixed up with this one's."""
        return self


@dataclass
class Context:
    attempt: Attempt
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    peers: Peers = field(default_factory=Peers)
    show_progress: Callable[[Progress], None] = lambda progress: None
    # Gets each row that this rank logs.
    on_log: Callable[[dict[str, Any]], None] = lambda row: None
    # The signal that asked this rank to stop.
    stop_signal: int | None = None
    # Until an action first asks `should_stop`, it has nothing to save and may be ended at once.
    can_stop_cleanly: bool = False
    _progress: Progress = field(default_factory=Progress)
    _published_at: float = -math.inf
    _asked_at: float = -math.inf
    _step_began: float | None = None
    # The first step that this attempt finished, and when.
    _first_step: tuple[int, float] | None = None

    @property
    def run(self) -> Run:
        return self.attempt.run

    @property
    def run_dir(self) -> Path:
        return self.run.dir

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)

    def should_stop(self) -> bool:
        """Return whether to save and raise `Interrupted`. Connected ranks must ask together, and get one answer."""
        self.can_stop_cleanly = True
        if self.rank == 0:
            self.read_stop_record()
        began, stops = time.monotonic(), self.peers.any(self.stop_signal is not None)
        slow = self.peers.slow_nodes(time.monotonic() - began)
        if new := [node for node in slow if node not in self._progress.get("slow_nodes", ())]:
            self._publish({"slow_nodes": [*self._progress.get("slow_nodes", ()), *new]})
            if self.rank == 0:
                print(f"warning: {', '.join(new)} is slow, and holds the others back. See cluster.sbatch.exclude.")
        return stops

    def read_stop_record(self) -> None:
        """Look, at most once a second, for a stop whose signal was lost on its way through Slurm's controller."""
        if time.monotonic() - self._asked_at >= 1:
            self._asked_at = time.monotonic()
            if recorded := recorded_stop_signal(self.attempt):
                self.stop_signal = self.stop_signal or recorded

    def stop_if_asked(self) -> None:
        if self.should_stop():
            raise Interrupted

    def is_being_ended(self, patience: float = _LATE_SIGNAL_SECONDS) -> bool:
        """Return whether the job is being ended, which would explain a dead child process or a lost peer.

        Slurm signals a job's processes one by one and node by node, so this waits `patience` seconds for the rank's
        signal.
        """
        for _ in range(round(patience / _LOOK_EVERY_SECONDS) if "SLURM_JOB_ID" in os.environ else 0):
            if self.stop_signal in ORDERS_TO_END:
                break
            time.sleep(_LOOK_EVERY_SECONDS)
        return self.stop_signal in ORDERS_TO_END or recorded_stop_signal(self.attempt) in ORDERS_TO_END

    def log(self, step: int, **metrics: float) -> None:
        """Add a row to `metrics.jsonl`."""
        row = files.as_plain({"step": step, **metrics})
        if self.rank == 0:
            files.append_json_lines(self.run.metrics_file, [row])
        if isinstance(row.get("loss"), int | float):
            self._progress["loss"] = row["loss"]
        self.on_log(row)

    def warn(self, topic: str, text: str, *, good_until: int | None = None) -> None:
        """Record a warning for `status` and `report`, in place of the last one on that topic.

        `good_until` is the last step whose checkpoint the trouble has not touched.
        """
        if self.rank == 0:
            record = WarningRecord(text=text, good_until=good_until)
            files.write_json(self.run.warnings_file, self.run.warning_records() | {topic: record})

    def withdraw_warning(self, topic: str) -> None:
        if self.rank == 0 and topic in (records := self.run.warning_records()):
            del records[topic]
            files.write_json(self.run.warnings_file, records)

    def resume_from(self, step: int) -> None:
        """Record the step that this attempt starts from. Later rows leave `metrics.jsonl`, as they are run again."""
        if self.rank == 0 and self.run.metrics_file.exists():
            rows = [row for row in files.read_json_lines(self.run.metrics_file) if row["step"] <= step]
            files.write_text(self.run.metrics_file, files.as_json_lines(rows))
        self._publish({"step": step, "saved_step": step})

    def step_done(self, step: int, total: int) -> None:
        """Report a finished step to the progress bar and to the watchdog that looks for hangs."""
        now = time.monotonic()
        if self._step_began is not None:
            self._progress["step_seconds"] = max(self._progress.get("step_seconds", 0), now - self._step_began)
        first_step, since = self._first_step = self._first_step or (step, now)
        self._progress["steps_before"] = first_step - 1
        if step > first_step:
            self._progress["mean_step_seconds"] = (now - since) / (step - first_step)
        first, self._step_began = self._step_began is None, now
        self._publish({"step": step, "total": total, "phase": ""}, throttled=not first and step < total)

    def saved(self, step: int, *, throttled: bool = False) -> None:
        """Record that the work up to this step would survive a kill."""
        self._publish({"saved_step": step}, throttled=throttled)

    def expect_stop_to_take(self, seconds: float) -> None:
        """Record how long a clean stop takes, so that the time-limit warning comes early enough."""
        self._publish({"stop_seconds": seconds})

    def begin(self, phase: str) -> None:
        """Name a slow phase that lasts until the next step, so that the watchdog does not take it for a hang."""
        self._step_began = None
        self._publish({"phase": phase})

    @contextlib.contextmanager
    def busy(self, phase: str) -> Iterator[None]:
        """Name a slow phase between two steps, so that it counts neither as a hang nor as part of a step."""
        before, began = self._progress.get("phase", ""), time.monotonic()
        self._publish({"phase": phase})
        yield
        if self._step_began is not None:
            self._step_began += time.monotonic() - began
        self._publish({"phase": before})
        self._published_at = -math.inf

    def end_steps(self) -> None:
        """Turn the watchdog off, because what follows reports no progress."""
        self._progress.pop("phase", None)
        self.flush()

    def flush(self) -> None:
        if self._progress:
            self._publish({})

    def _publish(self, news: Progress, *, throttled: bool = False) -> None:
        with _PUBLISHING:
            self._progress.update(news)
            now = time.monotonic()
            if self.rank != 0 or (throttled and now - self._published_at < _PROGRESS_INTERVAL_SECONDS):
                return
            self._published_at = now
            self.attempt.write("progress", {**self._progress, "time": time.time()})
            self.show_progress(self._progress)
