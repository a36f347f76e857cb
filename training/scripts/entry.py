"""The one line that a user's script changes."""

from typing import Any

from batchyard.runs.context import CURRENT
from batchyard.runs.scripts import Starter


def train(trainer: Any, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
    """Call this in place of `trainer.train()`, and the run logs, saves, stops and goes on as batchyard's own do.

    A checkpoint of the run wins over `resume_from_checkpoint`. Outside a run this only trains.
    """
    context, starter = CURRENT.get(), Starter.of_this_process()
    if context is None and starter is None:
        return trainer.train(resume_from_checkpoint=resume_from_checkpoint, **options)
    # Only here, so that looking at the name needs no torch.
    from batchyard.training.scripts.process import as_rank_of_run
    from batchyard.training.scripts.training import train_in_run

    start = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
    if context:
        return train_in_run(trainer, context, context.rank, start, options)
    assert starter is not None
    with as_rank_of_run(trainer.args, starter) as context:
        return train_in_run(trainer, context, starter.rank, start, options)
