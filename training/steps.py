"""Estimate how many steps a training run takes, before it is queued."""

import math
from typing import NamedTuple

from batchyard.data_tools.checks import check_data
from batchyard.models.lengths import Lengths
from batchyard.spec.spec import PlannedSpec


class DataSize(NamedTuple):
    """The numbers of training examples, of their tokens, and of held-out examples."""

    examples: int
    tokens: int
    held_out: int


def data_size(spec: PlannedSpec) -> DataSize | None:
    """Return the size of the run's data, or None if its tokens cannot be counted here."""
    if examples := spec.data.random_examples:
        return DataSize(examples, examples * spec.data.block_length, 0)
    counts = _lengths(spec).counts
    return DataSize(counts.examples, counts.tokens, counts.held_out) if counts and counts.examples else None


def last_step(spec: PlannedSpec) -> int | None:
    """Estimate the step with which the run ends, or return None if too little is known of its data."""
    trainer, batch_size = spec.trainer, spec.trainer.global_batch_size
    if trainer.max_steps > 0:
        return trainer.max_steps
    size = data_size(spec)
    if trainer.max_tokens and size:
        epochs, share = divmod(trainer.max_tokens / size.tokens, 1)
        return int(epochs) * trainer.steps_per_epoch(size.examples) + math.ceil(share * size.examples / batch_size)
    # Without the tokenizer, the tokens of a block of text are still known, and so is the number of other examples.
    lengths, summary = _lengths(spec), check_data(spec, split=True)[0]
    if trainer.max_tokens:
        return math.ceil(trainer.max_tokens / (batch_size * spec.data.block_length)) if lengths.is_blocks else None
    examples = size.examples if size else summary.examples if summary and not lengths.has_blocks else None
    return math.ceil(trainer.num_train_epochs * trainer.steps_per_epoch(examples)) if examples else None


def _lengths(spec: PlannedSpec) -> Lengths:
    return Lengths(spec, check_data(spec, split=True)[0], split=True)
