"""Restore the spec or the model of a completed run that has lost it, for example to a site's purge."""

import contextlib
import re
from pathlib import Path

from batchyard.models import locate
from batchyard.models.shape import read_header
from batchyard.runs import files
from batchyard.runs.checkpoints import is_whole, listed_files
from batchyard.runs.folder import Run
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import dump_spec, load_spec

_ONLY_FOR_TRAINING = re.compile(
    r".*\.(pt|pth|py)|(training_args|optimizer|.*_fsdp)\.bin|(manifest|\w+_state|selection)\.json|latest"
)


def _is_sound(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            read_header(path)
        return path.stat().st_size > 0
    except (OSError, ValueError):
        return False


def _saved_copy(run: Run) -> list[Path]:
    """Return the model's files in the checkpoint that the result was measured on. Others hold a different model."""
    metrics = run.metrics()
    step = metrics.get("best_step", metrics.get("steps"))
    if "best_step" in metrics and (records := sorted(run.checkpoints_dir.glob(f"best-{step}-*/selection.json"))):
        paths = list(records[-1].parent.iterdir())
    else:
        folder = run.checkpoints_dir / f"checkpoint-{step}"
        paths = [path for path in listed_files(folder) if path.parent == folder]
    return [path for path in paths if not _ONLY_FOR_TRAINING.fullmatch(path.name) and not path.is_dir()]


def _lost(run: Run) -> list[Path]:
    return [path for path in _saved_copy(run) if not _is_sound(run.model_dir / path.name)]


def is_loadable(folder: Path) -> bool:
    """Return whether a folder has a model's config, tokenizer and weights, and none is cut short."""
    has_config = _is_sound(folder / "config.json") or locate.adapter_base(folder)
    return bool(has_config) and locate.is_whole(folder) and all(map(_is_sound, locate.weight_files(folder)))


def has_model(run: Run) -> bool:
    """Return whether `model/` is whole, and lacks no file that the checkpoint has of it."""
    return is_loadable(run.model_dir) and not _lost(run)


def can_restore_model(run: Run) -> bool:
    """Return whether files of the model are lost, and a checkpoint has all of them."""
    lost = _lost(run)
    if not lost or not locate.is_whole(folder := lost[0].parent) or not all(map(_is_sound, lost)):
        return False
    return not listed_files(folder) or is_whole(folder, only=[path.name for path in lost])


def restore_model(run: Run) -> bool:
    """Restore a model's lost files as hard links to its checkpoint's. Returns whether any were restored."""
    if not can_restore_model(run):
        return False
    try:
        run.model_dir.mkdir(exist_ok=True)
        for path in _lost(run):
            (target := run.model_dir / path.name).unlink(missing_ok=True)
            if path.name == "config.json":
                # Trainer turns the cache off for training.
                files.write_json(target, files.read_json(path) | {"use_cache": True})
            else:
                with contextlib.suppress(FileExistsError):
                    files.link_into(run.model_dir, path)
    except OSError as error:
        reason = f"{run.id} has lost its model, which cannot be put back from its checkpoint: {error.strerror}"
        raise Refused(Problem("", None, reason, f"Make {run.dir} writable, with enough disk space.")) from None
    return True


def restore_spec(run: Run, spec: PlannedSpec) -> bool:
    """Write a run's spec again if it is lost or damaged, and return whether it was. `spec` must have the run's id."""
    text = dump_spec(spec)
    with contextlib.suppress(OSError, Refused):
        # Comparing is quicker than loading, which matters to a sweep.
        if run.spec_file.read_bytes() == text.encode() or load_spec(run.spec_file):
            return False
    try:
        files.write_text(run.spec_file, text)
    except OSError as error:
        raise Refused(Problem(str(run.spec_file), None, f"cannot be written again: {error.strerror}")) from None
    return True
