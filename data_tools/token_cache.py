"""Cache tokenized data under ROOT/cache, keyed by content. One of the jobs that need it writes it."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchyard.console.progress import ProgressDisplay
from batchyard.data_tools import inputs, token_files
from batchyard.data_tools.corpus import content_key, submitted_corpus
from batchyard.data_tools.token_files import Manifest, StoredExamples, read_manifest
from batchyard.data_tools.tokenizing import Encoder
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.digest import json_digest
from batchyard.spec.spec import PlannedSpec

_HEARTBEAT_SECONDS, _DEAD_AFTER_SECONDS = 2, 15
_PROGRESS_AFTER_SECONDS = 1


class TokenCache:
    def __init__(self, spec: PlannedSpec, tokenizer: Any, positions: int | None = None) -> None:
        self._spec, self._tokenizer, self._positions = spec, tokenizer, positions
        backend = getattr(tokenizer, "backend_tokenizer", None)
        deciding = [
            token_files.VERSION,
            content_key(spec.data, spec.fingerprints["data"], spec.format_version),
            spec.data.max_length or [spec.data.block_length, positions],
            spec.prompt.model_dump(exclude={"name", "language", "examples"}),
            backend.to_str() if backend else tokenizer.get_vocab(),
            [tokenizer("a")["input_ids"], tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.chat_template],
        ]
        self.dir = Root(Path(spec.root)).cache_dir / f"tokens-{json_digest(deciding, 16)}"
        self.held_out_file = self.dir / token_files.HELD_OUT_TEXTS
        self._stopped_dir = self.dir.with_name(f"{self.dir.name}-stopped")

    def examples(self) -> tuple[StoredExamples, StoredExamples]:
        """Return the training examples and the held-out ones."""
        trained, held_out = (StoredExamples(self.dir, part) for part in token_files.PARTS)
        return trained, held_out

    def held_out_by_source(self) -> dict[str, Any]:
        """Return the indices of each source's held-out examples, where there are several sources."""
        return token_files.held_out_by_source(self.dir, inputs.source_names(self._spec.data))

    def fill(self, on_progress: Callable[[int], None] = lambda examples: None) -> Manifest:
        """Tokenize the data unless it is cached. Of several jobs one does it, and the others wait while it is alive.

        `on_progress` is told how many examples are done. A kill loses only the last few seconds of work.
        """
        if manifest := read_manifest(self.dir):
            print(f"Using the tokens in {self.dir}.")
        while manifest is None:
            with self._own_folder() as folder:
                try:
                    manifest = self._fill_in(folder, on_progress)
                except FileNotFoundError:
                    # Try again if this job stalled for so long that another took it for dead and removed its folder.
                    if folder.exists():
                        raise
        # `clean` spares what was used lately. The folder may be another user's.
        with contextlib.suppress(OSError):
            os.utime(self.dir)
        return manifest

    def _fill_in(self, folder: Path, on_progress: Callable[[int], None]) -> Manifest:
        self._wait_for_earlier(folder)
        if (manifest := read_manifest(self.dir)) is None:
            self._take_over_stopped(folder)
            self._take_over_killed(folder)
            manifest = self._write(folder, on_progress)
            self._put_in_place(folder)
        return manifest

    def _earlier_than(self, own: Path) -> list[Path]:
        return [folder for folder in own.parent.glob(f"{self.dir.name}-unfinished-*") if folder.name < own.name]

    @contextlib.contextmanager
    def _own_folder(self) -> Iterator[Path]:
        folder = self.dir.with_name(f"{self.dir.name}-unfinished-{time.time_ns()}-{os.urandom(3).hex()}")
        folder.mkdir(parents=True)
        ended = threading.Event()

        def show_life() -> None:
            while not ended.wait(_HEARTBEAT_SECONDS):
                with contextlib.suppress(OSError):
                    os.utime(folder)

        threading.Thread(target=show_life, daemon=True).start()
        try:
            yield folder
        finally:
            ended.set()
            if (folder / token_files.BOOKMARK).exists():
                with contextlib.suppress(OSError):
                    folder.rename(self._stopped_dir)
            files.remove_folder(folder)

    def _wait_for_earlier(self, own: Path) -> None:
        """Wait for jobs that began to tokenize first. This only saves work: both would write the same tokens."""

        def is_alive(folder: Path) -> bool:
            try:
                return own.stat().st_mtime - folder.stat().st_mtime < _DEAD_AFTER_SECONDS
            except FileNotFoundError:
                return False

        earlier = self._earlier_than(own)
        if any(map(is_alive, earlier)):
            print("Another job is tokenizing the same data; waiting for it.", flush=True)
        while any(map(is_alive, earlier)):
            time.sleep(0.2)

    def _take_over_stopped(self, own: Path) -> None:
        """Continue in the folder that an interrupted job left, if there is one."""
        with contextlib.suppress(OSError):
            os.utime(self._stopped_dir)
            self._stopped_dir.rename(own)

    def _take_over_killed(self, own: Path) -> None:
        """Continue from the dead job that got furthest. Its folder is copied, since it may only look dead."""
        done = {folder: count for folder in self._earlier_than(own) if (count := token_files.examples_done(folder))}
        # It may be another user's, or be taken over by another job meanwhile.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if done and max(done.values()) > token_files.examples_done(own):
                (own / token_files.BOOKMARK).unlink(missing_ok=True)
                token_files.copy_done(max(done, key=done.__getitem__), own)
            for folder in done:
                files.remove_folder(folder)

    def _write(self, folder: Path, on_progress: Callable[[int], None]) -> Manifest:
        corpus, began = submitted_corpus(self._spec, split=True), time.monotonic()
        encoder = Encoder(
            self._tokenizer, self._spec.prompt, self._spec.data, self._positions, self._spec.format_version
        )
        display = ProgressDisplay(live=bool(sys.__stderr__ and sys.__stderr__.isatty()))

        def show(done: int) -> None:
            if time.monotonic() - began > _PROGRESS_AFTER_SECONDS:
                display.show({"step": int(100 * corpus.fraction_read), "total": 100}, unit="tokenizing")
            on_progress(done)

        with contextlib.closing(display):
            return token_files.write(folder, corpus, encoder, show)

    def _put_in_place(self, folder: Path) -> None:
        if self.dir.exists() and read_manifest(self.dir) is None:
            files.remove_folder(self.dir)
        try:
            folder.rename(self.dir)
        except OSError:
            if read_manifest(self.dir) is None:
                raise


def describe(manifest: Manifest) -> str:
    lines = [
        f"{manifest['examples']:,} examples of {manifest['tokens']:,} tokens, and {manifest['held_out']:,} held out."
    ]
    lines += [f"Left out: {count:,} {reason}." for reason, count in manifest["dropped"].items()]
    return "\n".join(lines + [f"warning: {warning}" for warning in manifest["warnings"]])


def counts(manifest: Manifest) -> dict[str, Any]:
    dropped = manifest["dropped"]
    return {"examples": manifest["examples"], "dropped_examples": sum(dropped.values()), "dropped": dropped}
