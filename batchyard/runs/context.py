"""What an action is handed besides its spec."""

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
# That of the action which this process runs.
CURRENT: ContextVar["Context | None"] = ContextVar("context", default=None)


def recorded_stop_signal(attempt: Attempt) -> int | None:
    cause = attempt.read("stop")
    return None if cause is None else signal.SIGUSR2 if cause == "time" else signal.SIGTERM


class Peers:
    """How an action's ranks talk to each other. This one is for ranks that do not."""

    def any(self, flag: bool) -> bool:
        return flag

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def barrier(self) -> None:
        self.any(False)

    def slow_nodes(self, waited: float) -> list[str]:
        """Give the nodes that hold the others back, once told how long this rank has waited between two steps."""
        return []

    def for_another_thread(self) -> "Peers":
        """Give the same ranks a channel whose calls cannot cross with this one's."""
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
        """Whether to save and raise `Interrupted`. Connected ranks must ask together, and all get one answer."""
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
        """Whether an order to end explains what this rank has just seen, such as a dead child or a lost peer.

        Slurm signals a job's processes one by one and node by node, so the rank's own turn may be yet to come.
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
        """Say where this attempt starts. Later rows leave `metrics.jsonl`, because their steps are run again."""
        if self.rank == 0 and self.run.metrics_file.exists():
            rows = [row for row in files.read_json_lines(self.run.metrics_file) if row["step"] <= step]
            files.write_text(self.run.metrics_file, files.as_json_lines(rows))
        self._publish({"step": step, "saved_step": step})

    def step_done(self, step: int, total: int) -> None:
        """Feed the progress bar and the watchdog."""
        now = time.monotonic()
        if self._step_began is not None:
            self._progress["step_seconds"] = max(self._progress.get("step_seconds", 0), now - self._step_began)
        first_step, since = self._first_step = self._first_step or (step, now)
        if step > first_step:
            self._progress["mean_step_seconds"] = (now - since) / (step - first_step)
        first, self._step_began = self._step_began is None, now
        self._publish({"step": step, "total": total, "phase": ""}, throttled=not first and step < total)

    def saved(self, step: int, *, throttled: bool = False) -> None:
        """Say that the work up to this step would survive a kill."""
        self._publish({"saved_step": step}, throttled=throttled)

    def expect_stop_to_take(self, seconds: float) -> None:
        """The time-limit warning comes early enough for this."""
        self._publish({"stop_seconds": seconds})

    def begin(self, phase: str) -> None:
        """Name something slow that lasts until the next step, so that the watchdog does not take it for a hang."""
        self._step_began = None
        self._publish({"phase": phase})

    @contextlib.contextmanager
    def busy(self, phase: str) -> Iterator[None]:
        """Like `begin`, for something slow between two steps."""
        before, began = self._progress.get("phase", ""), time.monotonic()
        self._publish({"phase": phase})
        yield
        if self._step_began is not None:
            self._step_began += time.monotonic() - began
        self._publish({"phase": before})
        self._published_at = -math.inf

    def end_steps(self) -> None:
        """Call the watchdog off, as what follows reports no progress."""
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
