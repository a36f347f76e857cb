"""Estimate the time of a planned training run from that of an earlier one."""

import math

from batchyard.data_tools.checks import check_data
from batchyard.models.lengths import Lengths
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.trainer import TrainerSpec

# A validation token needs no backward pass, so it costs this share of a training token.
_VALIDATION_SHARE = 1 / 3
# If the examples' mean lengths differ by more than this factor, the earlier tokens per second do not carry over.
_MOST_LENGTH_RATIO = 1.5


def scale(spec: PlannedSpec, earlier: Run, seconds: float) -> float | None:
    """Return the seconds that `spec` will take, or None if the earlier run, which took `seconds`, cannot tell.

    That is the earlier run's time to start and end, plus this run's tokens at the earlier run's speed.
    """
    result, trainer = earlier.metrics(), spec.trainer
    if not (speed := result.get("tokens_per_second")) or not (sizes := _sizes(spec)):
        return None
    examples, held_out, length = sizes
    an_epoch = math.ceil(examples / trainer.global_batch_size)
    a_step = examples * length / an_epoch
    steps = _steps(trainer, an_epoch, a_step) - spec.first_step
    rows = files.read_json_lines(earlier.metrics_file)
    if not 1 / _MOST_LENGTH_RATIO < a_step * len(rows) / result["tokens"] < _MOST_LENGTH_RATIO:
        return None
    validations = _validations(trainer, steps, an_epoch) * bool(held_out)
    earlier_validations = 2 + sum("eval_loss" in row for row in rows[:-1])
    if trainer.eval_translations and (validations != earlier_validations or held_out < trainer.eval_translations):
        # The time spent on translating is not recorded separately, so it cannot be scaled.
        return None
    earlier_work = result["tokens"] + _VALIDATION_SHARE * earlier_validations * result.get("eval_tokens", 0)
    work = steps * a_step + _VALIDATION_SHARE * validations * held_out * length
    return max(0, seconds - earlier_work / speed) + work / speed


def _sizes(spec: PlannedSpec) -> tuple[int, int, float] | None:
    """Return the numbers of training and held-out examples and their mean length, if they can be counted here."""
    if spec.data.random_examples:
        return spec.data.random_examples, 0, spec.data.block_length
    counts = Lengths(spec, check_data(spec, split=True)[0], split=True).counts
    return (counts.examples, counts.held_out, counts.tokens / counts.examples) if counts and counts.examples else None


def _steps(trainer: TrainerSpec, an_epoch: int, tokens_a_step: float) -> int:
    if trainer.max_steps > 0:
        return trainer.max_steps
    return math.ceil(trainer.max_tokens / tokens_a_step if trainer.max_tokens else trainer.num_train_epochs * an_epoch)


def _validations(trainer: TrainerSpec, steps: int, an_epoch: int) -> int:
    """Count the validations: before the first step, after the last, and those between."""
    every = an_epoch if trainer.eval_strategy == "epoch" else trainer.eval_steps or steps
    return 1 + math.ceil(steps / (every * steps if every < 1 else every))
