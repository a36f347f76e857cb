"""Check that the checkpoint which `RUN@STEP` names exists, holds a model and will be kept."""

from collections.abc import Iterator
from pathlib import Path

from batchyard.models import locate
from batchyard.runs.checkpoints import is_whole, listed_files, saved_checkpoints
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem
from batchyard.spec.model import ModelSpec
from batchyard.spec.spec import PlannedSpec

_MOST_NAMED = 8


def check_step(spec: PlannedSpec) -> Iterator[Problem]:
    model, root = spec.model, Root(Path(spec.root))
    if model.step is None or not (maker := locate.model_maker(spec, root)):
        return
    is_kept, fix = maker.trainer.keeps(model.step), f"Train with trainer.keep_steps=[{model.step}]."
    if model.run_name in spec.awaited:
        if not is_kept or not maker.action.trains or 0 < maker.trainer.max_steps < model.step:
            yield Problem("model.name", model.name, f"{maker.name or 'that run'} keeps no such step", fix, "model")
    elif fault := find_fault(run := root.run(model.run_name), model):
        yield fault
    elif not is_kept and not run.is_completed():
        reason = "is not in trainer.keep_steps, so it is deleted if that run goes on"
        yield Problem("model.name", model.name, reason, check="model", level="warning")


def find_fault(run: Run, model: ModelSpec, *, thorough: bool = False) -> Problem | None:
    """Check a checkpoint's weights against their saved sizes, or with `thorough` against their checksums."""
    if model.step is None:
        return None
    if not (folder := run.model_at(model.step)).is_dir():
        fix = f"{offer(run)} trainer.keep_steps says which are saved and stay.".strip()
        return Problem("model.name", model.name, f"this run has no checkpoint of step {model.step}", fix, "model")
    # A user's own action may save with no manifest.
    weights = [path.name for path in {*locate.weight_files(folder)} & {*listed_files(folder)}]
    if weights and not is_whole(folder, only=weights, by_size=not thorough):
        reason = f"the weights in {folder} are not as they were saved"
        return Problem("model.name", model.name, reason, "Restore them, or name another step.", "model")
    return None


def offer(run: Run) -> str:
    """Name the run's last checkpoints in a sentence, if it has any."""
    named = [f"@{step}" for step in saved_checkpoints(run)]
    return f"It has {'…, ' * (len(named) > _MOST_NAMED)}{', '.join(named[-_MOST_NAMED:])}." if named else ""
