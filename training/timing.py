"""Estimate the time of a planned training run from that of an earlier one."""

import math

from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.trainer import TrainerSpec
from batchyard.training.steps import data_size, last_step

# A validation token needs no backward pass, so it costs this share of a training token.
_VALIDATION_SHARE = 1 / 3
# If the examples' mean lengths differ by more than this factor, the earlier tokens per second do not carry over.
_MOST_LENGTH_RATIO = 1.5


def scale(spec: PlannedSpec, earlier: Run, seconds: float) -> float | None:
    """Return the seconds that `spec` will take, or None if the earlier run, which took `seconds`, cannot tell.

    That is the earlier run's time to start and end, plus this run's tokens at the earlier run's speed.
    """
    result, trainer = earlier.metrics(), spec.trainer
    if not (speed := result.get("tokens_per_second")) or not (size := data_size(spec)) or not (last := last_step(spec)):
        return None
    steps, an_epoch = last - spec.first_step, trainer.steps_per_epoch(size.examples)
    held_out, length, step_tokens = size.held_out, size.tokens / size.examples, size.tokens / an_epoch
    rows = files.read_json_lines(earlier.metrics_file)
    if not 1 / _MOST_LENGTH_RATIO < step_tokens * len(rows) / result["tokens"] < _MOST_LENGTH_RATIO:
        return None
    validations = _validations(trainer, steps, an_epoch) if held_out else 0
    earlier_validations = 2 + sum("eval_loss" in row for row in rows[:-1])
    if trainer.eval_translations and (validations != earlier_validations or held_out < trainer.eval_translations):
        # The time spent on translating is not recorded separately, so it cannot be scaled.
        return None
    earlier_work = result["tokens"] + _VALIDATION_SHARE * earlier_validations * result.get("eval_tokens", 0)
    work = steps * step_tokens + _VALIDATION_SHARE * validations * held_out * length
    return max(0, seconds - earlier_work / speed) + work / speed


def _validations(trainer: TrainerSpec, steps: int, an_epoch: int) -> int:
    """Count the validations: before the first step, after the last, and those between."""
    every = an_epoch if trainer.eval_strategy == "epoch" else trainer.eval_steps or steps
    return 1 + math.ceil(steps / (every * steps if every < 1 else every))
