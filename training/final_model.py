"""Save a trained model for inference, and move it to the run's `model/` folder."""

from pathlib import Path
from typing import Any

from batchyard.models.ancestry import record_maker
from batchyard.runs import files
from batchyard.runs.folder import Run


def save_for_use(trainer: Any, folder: Path) -> None:
    """Save the model without what only training needs. All ranks call this together."""
    # Trainer turns the KV cache off for training, and would save that for everyone who generates with the model.
    config: Any = getattr(trainer.model, "config", None)
    if is_off := getattr(config, "use_cache", None) is False:
        config.use_cache = True
    trainer.save_model(str(folder))
    if is_off:
        config.use_cache = False
    if trainer.args.should_save:
        (folder / "training_args.bin").unlink(missing_ok=True)


def put_in_place(unfinished: Path, run: Run) -> None:
    """Move a completely saved model to `model/`. Only one rank calls this."""
    record_maker(unfinished, run)
    files.remove_folder(run.model_dir)
    unfinished.rename(run.model_dir)
