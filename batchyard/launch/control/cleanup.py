"""Find the files that batchyard provably made and that nothing needs, and remove them."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from batchyard.hpc_tech.staging import listings
from batchyard.launch import lost_files
from batchyard.launch.control.leftover import Leftover, files_in, source_of
from batchyard.launch.control.needs import Needs
from batchyard.launch.control.select import select_runs
from batchyard.launch.snapshot import digest_of
from batchyard.launch.status import Status, statuses
from batchyard.runs import files
from batchyard.runs.checkpoints import is_whole, listed_files, saved_checkpoints
from batchyard.runs.folder import Root, Run
from batchyard.slurm.executor import SCRIPT_NAME
from batchyard.spec.errors import Refused
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

# A submission in progress may be about to use what was touched this lately.
_RECENT_SECONDS = 3600
# Slurm is asked again when its last answer is this old, or a run has been submitted since.
_ASK_AGAIN_SECONDS = 5
_DIGEST = r"[0-9a-f]{12}"
_CACHE_FILE = re.compile(
    r"tokens-[0-9a-f]{16}(-stopped|-unfinished-\d+-[0-9a-f]{6})?/((train|held-out)\.(tokens|ends)|held-out\.jsonl"
    r"|(manifest|bookmark)\.json)|checked/[0-9a-f]{24}\.json|translations-[0-9a-f]{16}/[0-9a-f]{24}\.(json|claim)"
)
# Folders that have no manifest, and the files that Transformers, PEFT and DeepSpeed write there for our trainer.
_UNLISTED_FOLDER = re.compile(r"unfinished|resharded|best-\d+-\d+|damaged-checkpoint-\d+-\d+")
_TRAINERS_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json"
    r"|(tokenizer|trainer_state|selection)\.json|chat_template\.jinja|training_args\.bin|latest|zero_to_fp32\.py"
    r"|(optimizer|scheduler|scaler|fp32|exp_avg|exp_avg_sq|step|\w+_(model|optim)_states)\.pt"
)
_EVALUATIONS_FILE = re.compile(r"done-\d+-\d+\.jsonl")


class Cleaner:
    """Finds and removes the files that some runs, or the whole root, no longer need.

    Models, results, logs and all that an active run needs are never listed.
    """

    def __init__(self, root: Root, runs: list[Run] | None = None) -> None:
        self._root, self._chosen, self._needs = root, runs, Needs(root)
        self._look()

    def _look(self) -> None:
        """Read the runs' states, and what they need."""
        self._sweeps, self._looked_at = self._root.sweep_ids(), time.monotonic()
        self._statuses = {status.run: status for status in statuses(select_runs(self._root, None))}
        active = [status for status in self._statuses.values() if status.is_active]
        self._is_quiet = not active
        self._code_in_use = {claim["code"] for status in active if (claim := status.run.latest_claim())}
        for run, status in self._statuses.items():
            self._needs.add(run, attempt=status.attempt, is_completed=status.state == "completed")
        scripts = [status.run.attempt(status.attempt).dir / SCRIPT_NAME for status in active]
        for path in (*self._root.staged_dir.glob("environments/*.json"), *scripts):
            with contextlib.suppress(OSError):
                self._needs.add_text(path.read_text(errors="replace"))

    def find(self) -> list[Leftover]:
        chosen = [status for run, status in self._statuses.items() if self._chosen is None or run in self._chosen]
        found = [leftover for status in chosen if not status.is_active for leftover in _of_run(status)]
        if self._chosen is None:
            found += _shared(self._root)
        return [leftover for leftover in found if leftover.files and self._is_free(leftover)]

    def remove(self, leftovers: Iterable[Leftover]) -> Iterator[tuple[Leftover, int, list[OSError]]]:
        """Remove each leftover that is still unneeded by then. Yield it with the bytes freed and any errors."""
        self._look()
        for leftover in leftovers:
            if self._sweeps != self._root.sweep_ids() or time.monotonic() - self._looked_at > _ASK_AGAIN_SECONDS:
                self._look()
            if self._is_free(leftover) and _is_still_spare(leftover, self._statuses.get(self.owner(leftover))):
                yield leftover, *leftover.remove()

    def owner(self, leftover: Leftover) -> Run:
        """Return the run that a leftover is in. For a shared folder, that is a run that does not exist."""
        top, name, *_ = leftover.path.relative_to(self._root.dir).parts
        return self._root.run(name if top == "runs" else "")

    def _is_free(self, leftover: Leftover) -> bool:
        folder = leftover.path
        if self._needs.has(folder):
            return False
        if status := self._statuses.get(self.owner(leftover)):
            return not status.is_active
        is_cache = folder.parent == self._root.cache_dir
        return _is_idle(folder) and folder.name not in self._code_in_use and (self._is_quiet or not is_cache)


def _is_still_spare(leftover: Leftover, status: Status | None) -> bool:
    """Tell whether the copy that makes a leftover spare is still there.

    Only sizes are compared, since the checksums were read for the listing.
    """
    if status is None:
        return True
    return any(other.path == leftover.path for other in _of_run(status, is_sound=_has_its_files))


def _has_its_files(checkpoint: Path) -> bool:
    return is_whole(checkpoint, by_size=True)


def _is_idle(folder: Path) -> bool:
    try:
        return time.time() - folder.stat().st_mtime > _RECENT_SECONDS
    except OSError:
        return False


def _folders(parent: Path, pattern: str = r".*") -> list[Path]:
    paths = (parent / name for name in sorted(files.names_in(parent)) if re.fullmatch(pattern, name))
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def _shared(root: Root) -> Iterator[Leftover]:
    """Yield the leftovers outside the runs: snapshots, caches, and what `stage` has replaced."""
    for folder in filter(_is_idle, _folders(root.code_dir, _DIGEST)):
        yield Leftover.of(folder, "snapshot that no job uses", _snapshots_files(folder))
    for folder in _folders(root.cache_dir, r"(tokens|translations)-.*|checked"):
        made = (path for path in files_in(folder) if _CACHE_FILE.fullmatch(str(path.relative_to(root.cache_dir))))
        yield Leftover.of(folder, "cache", made)
    for folder in _folders(root.staged_dir / "environments", _DIGEST):
        made_files = listings.listed(folder / listings.OF_ENVIRONMENT)
        yield Leftover.of(folder, "environment that a newer one replaced", made_files)
    for source in _folders(root.staged_dir / "inputs", _DIGEST):
        for folder in sorted(_folders(source, _DIGEST), key=lambda version: version.stat().st_mtime)[:-1]:
            made_files = listings.listed(folder / listings.OF_VERSION)
            yield Leftover.of(folder, "input that a newer version replaced", made_files)


def _snapshots_files(folder: Path) -> list[Path]:
    """List a snapshot's files if its name is still their digest, which proves them ours. Otherwise list none."""
    paths = [path for path in files_in(folder) if not source_of(path)]
    with contextlib.suppress(OSError):
        if all(path.is_file() and not path.is_symlink() for path in paths):
            contents = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
            return paths if digest_of(contents) == folder.name else []
    return []


def _of_run(status: Status, is_sound: Callable[[Path], bool] = is_whole) -> Iterator[Leftover]:
    """Yield a run's spare checkpoints, and the saved batches of a completed evaluation."""
    run, spec = status.run, _spec_of(status.run)
    if run.dir.is_symlink() or run.checkpoints_dir.is_symlink() or not run.checkpoints_dir.is_dir():
        return
    # A user's own code may save anything there, under any name.
    is_ours = bool(spec and spec.runs_our_model)
    folders, is_completed = _folders(run.checkpoints_dir), status.state == "completed"
    if is_completed and ((is_ours and spec and spec.learns_noise) or lost_files.has_model(run)):
        spare = dict.fromkeys(folders, "checkpoint of a completed run")
    else:
        saved = [folder for folder in saved_checkpoints(run).values() if folder in folders]
        last_good = next((folder for folder in reversed(saved) if is_sound(folder)), None)
        spare = {}
        if last_good:
            spare = dict.fromkeys(saved[: saved.index(last_good)], f"older than {last_good.name}")
            # A script's trainer goes back to its best checkpoint at the end.
            best = (files.read_json(last_good / "trainer_state.json") or {}).get("best_global_step")
            spare.pop(run.checkpoints_dir / f"checkpoint-{best}", None)
            broken = _folders(run.checkpoints_dir, r"damaged-checkpoint-.*|unfinished|resharded")
            spare |= dict.fromkeys(broken, "damaged or unfinished")
    # Where the spec is lost, any of them may be meant to stay.
    kept = [folder for step, folder in saved_checkpoints(run).items() if not spec or spec.trainer.keeps(step)]
    if (before_rise := run.last_good_step()) is not None:
        kept.append(run.model_at(before_rise))
    for folder, why in spare.items():
        if folder not in kept:
            yield Leftover.of(folder, why, _checkpoints_files(folder, is_ours))
    if is_completed and is_ours:
        batches = (path for path in run.checkpoints_dir.iterdir() if _EVALUATIONS_FILE.fullmatch(path.name))
        output = run.dir / spec.action.data_file if spec and spec.action.data_file else run.predictions_file
        if made := [path for path in batches if output.exists() or "perplexity" in run.metrics()]:
            yield Leftover.of(run.checkpoints_dir, "batches of a completed evaluation", made)


def _checkpoints_files(folder: Path, is_ours: bool) -> list[Path]:
    """List the files that batchyard provably wrote in a checkpoint's folder."""
    if re.fullmatch(r"(damaged-)?checkpoint-[\d-]+", folder.name) and (listed := listed_files(folder)):
        return listed
    if is_ours and _UNLISTED_FOLDER.fullmatch(folder.name):
        return [path for path in files_in(folder) if _TRAINERS_FILE.fullmatch(path.name)]
    return []


def _spec_of(run: Run) -> PlannedSpec | None:
    try:
        return load_spec(run.spec_file)
    except Refused:
        return None
