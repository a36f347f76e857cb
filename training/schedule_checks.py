"""Check a training run's learning-rate schedule before it is queued."""

import math
from collections.abc import Iterator

from batchyard.console.messages import counted
from batchyard.spec.errors import Problem, nearest
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.trainer import TrainerSpec
from batchyard.training.steps import last_step

_KEY = "trainer.lr_scheduler_kwargs"
_DECAYS = ("linear", "cosine", "1-sqrt")
_MAY_BE_NULL = ("min_lr", "min_lr_rate", "warmup_lr_rate", "timescale")
# What Transformers' schedules take. With any other option they raise, or for the constant ones, ignore it.
OPTIONS = {
    "cosine": ("num_cycles",),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "inverse_sqrt": ("timescale",),
    "cosine_with_min_lr": ("num_cycles", "min_lr", "min_lr_rate"),
    "cosine_warmup_with_min_lr": ("num_cycles", "min_lr", "min_lr_rate", "warmup_lr_rate"),
    "warmup_stable_decay": (
        "num_decay_steps", "num_stable_steps", "warmup_type", "decay_type", "min_lr_ratio", "num_cycles",
    ),
}  # fmt: skip


def check_schedule(spec: PlannedSpec) -> Iterator[Problem]:
    trainer, kind = spec.trainer, spec.trainer.lr_scheduler_type
    options = trainer.lr_scheduler_kwargs or {}
    if kind == "constant" and trainer.warmup_steps:
        reason, fix = "is ignored by the constant schedule", "Use constant_with_warmup, or set it to 0."
        yield Problem("trainer.warmup_steps", f"{trainer.warmup_steps:g}", reason, fix, "warmup", "warning")
    elif trainer.warmup_steps > 1 and 0 < (last := last_step(spec) or 0) < trainer.warmup_steps:
        reason = f"exceeds the run's {counted(last, 'step')}, so the learning rate is never reached"
        yield Problem("trainer.warmup_steps", int(trainer.warmup_steps), reason, "Lower it.", "warmup", "warning")
    if kind.endswith("with_min_lr") and not {"min_lr", "min_lr_rate"} & set(options):
        fix = f"Set {_KEY}.min_lr_rate=0.1, for example."
        yield Problem("trainer.lr_scheduler_type", kind, "needs a lowest rate", fix)
    if kind == "warmup_stable_decay" and "num_decay_steps" not in options:
        fix = f"Set {_KEY}.num_decay_steps."
        yield Problem("trainer.lr_scheduler_type", kind, "needs the length of its decay", fix)
    yield from list(_check_options(trainer)) or _check_decay_fits(spec)


def _check_options(trainer: TrainerSpec) -> Iterator[Problem]:
    known = OPTIONS.get(trainer.lr_scheduler_type, ())
    if trainer.lr_scheduler_type.startswith("constant"):
        # The run's cooldowns inherit these.
        known = ("decay_type", "min_lr_ratio")
    for name, value in (trainer.lr_scheduler_kwargs or {}).items():
        key = f"{_KEY}.{name}"
        if name not in known:
            owners = [kind for kind, own in OPTIONS.items() if name in own]
            fix = f"It is for {' and '.join(owners)}." if owners else nearest(name, known)
            yield Problem(key, value, f"the {trainer.lr_scheduler_type} schedule has no such option", fix, "schedule")
        elif name.endswith("_type"):
            if value not in _DECAYS:
                yield Problem(key, value, "no such shape", nearest(str(value), _DECAYS))
        elif value is None and name in _MAY_BE_NULL:
            continue
        elif not (isinstance(value, int | float) and value >= 0):
            yield Problem(key, value, "must be a number, and not negative")
        elif name.endswith("_steps") and value != int(value):
            yield Problem(key, value, "must be a whole number of steps")


def _check_decay_fits(spec: PlannedSpec) -> Iterator[Problem]:
    """Refuse a decay that would begin during the warm-up, after which Transformers would drop the rate at once."""
    trainer, options = spec.trainer, spec.trainer.lr_scheduler_kwargs or {}
    decay = options.get("num_decay_steps")
    is_whole_run = not (spec.first_step or spec.rehearse or "num_stable_steps" in options)
    if not (decay and is_whole_run and (last := last_step(spec))):
        return
    warmup = math.ceil(trainer.warmup_steps * last if trainer.warmup_steps < 1 else trainer.warmup_steps)
    # Allow for an estimate's error.
    if warmup + decay > (last if trainer.max_steps > 0 else math.ceil(1.05 * last)):
        reason = f"does not fit into the run's {counted(last, 'step')}, of which {warmup:,} warm up"
        yield Problem(f"{_KEY}.num_decay_steps", decay, reason, "Lower it, or train for longer.", "schedule")
