"""Checkpoint the harness's cache of the model's answers, so that a stopped run can resume."""

import contextlib
import shutil
import sqlite3
import time
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.context import Context

_PUBLISH_EVERY_SECONDS = 30


class Answers:
    """The harness's SQLite cache of answers, which is copied to the run's folder at intervals and on a stop.

    The live database is on the node's own disk, since SQLite needs file locks.
    """

    def __init__(self, scratch: Path, context: Context, save_every_seconds: float) -> None:
        self._context, self._save_every = context, save_every_seconds
        # The harness is given `prefix` as `use_cache`, and adds "_rank0.db" to it.
        self.prefix, self._live = str(scratch / "answers"), scratch / "answers_rank0.db"
        self._kept = context.run.checkpoints_dir / "answers.db"
        self._saved_at = self._published_at = time.monotonic()
        if self._kept.exists():
            shutil.copyfile(self._kept, self._live)
            print(f"Going on after {(count := _count(self._live)):,} answers.")
            context.resume_from(count)

    def before_each_pass(self, *_: object) -> None:
        """Save if it is time or the run must stop, and tell the watchdog that the run is alive.

        It is a forward hook.
        """
        if self._context.should_stop() or time.monotonic() - self._saved_at > self._save_every:
            self._save()
            self._context.stop_if_asked()
        if time.monotonic() - self._published_at > _PUBLISH_EVERY_SECONDS:
            self._published_at = time.monotonic()
            self._context.begin("answering")

    def _save(self) -> None:
        copy = self._live.with_name("copy.db")
        with _opened(self._live) as live, _opened(copy) as target:
            live.backup(target)
        self._kept.parent.mkdir(exist_ok=True)
        files.write_bytes(self._kept, copy.read_bytes())
        self._context.saved(_count(copy))
        self._saved_at = time.monotonic()

    def discard(self) -> None:
        self._kept.unlink(missing_ok=True)


def _opened(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(path))


def _count(path: Path) -> int:
    with _opened(path) as database:
        # sqlitedict's name for its table.
        return int(database.execute("SELECT COUNT(*) FROM unnamed").fetchone()[0])
