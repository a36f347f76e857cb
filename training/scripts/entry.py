"""`batchyard.train`, which a user's script calls in place of `trainer.train()`."""

from typing import Any

from batchyard.runs.context import CURRENT
from batchyard.runs.scripts import Starter


def train(trainer: Any, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
    """Train as `trainer.train()` does, but log, save, stop and resume as batchyard's own runs do.

    A checkpoint of the run wins over `resume_from_checkpoint`. Outside a run this only trains.
    """
    context, starter = CURRENT.get(), Starter.of_this_process()
    if context is None and starter is None:
        return trainer.train(resume_from_checkpoint=resume_from_checkpoint, **options)
    # Imported here, so that importing `batchyard.train` needs no torch.
    from batchyard.training.scripts.process import as_rank_of_run
    from batchyard.training.scripts.training import train_in_run

    start = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
    if context:
        return train_in_run(trainer, context, context.rank, start, options)
    assert starter is not None
    with as_rank_of_run(trainer.args, starter) as context:
        return train_in_run(trainer, context, starter.rank, start, options)
