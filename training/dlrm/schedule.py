"""DLRM's learning rate: a linear warm-up, and a quadratic decay."""

from batchyard.training.dlrm.settings import DlrmSpec

_LEAST_RATE = 1e-7


def learning_rate_at(step: int, dlrm: DlrmSpec) -> float:
    """Return the learning rate for a step, counting steps from 1."""
    if step < dlrm.warmup_steps:
        return dlrm.learning_rate * step / dlrm.warmup_steps
    if dlrm.decay_steps and step > dlrm.decay_start:
        left = max(0, 1 - (step - dlrm.decay_start) / dlrm.decay_steps)
        return max(_LEAST_RATE, dlrm.learning_rate * left**2)
    return dlrm.learning_rate
