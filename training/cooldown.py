"""Find where a cooldown continues in its data, and check it before the queue. This module imports no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchyard.console.messages import counted
from batchyard.data_tools.corpus import without_places
from batchyard.models.locate import model_maker
from batchyard.runs import files
from batchyard.runs.checkpoints import is_whole
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec

# These schedules end with a learning rate above zero. So does any that is given a `min_lr_ratio`.
_NEVER_ZERO = ("constant", "constant_with_warmup", "inverse_sqrt", "cosine_with_min_lr", "cosine_warmup_with_min_lr")


def parent_checkpoint(spec: PlannedSpec) -> Path:
    """Return the folder of the checkpoint that a cooldown branches from."""
    return Root(Path(spec.root)).run(spec.model.run_name).model_at(spec.model.step)


def steps_before_data(spec: PlannedSpec) -> int:
    """Count the steps that were taken on other data, before the first epoch of this run's data began."""
    parent = _parent(spec)
    if parent and _order_of_examples(parent) == _order_of_examples(spec):
        return steps_before_data(parent)
    return spec.first_step


def _parent(spec: PlannedSpec) -> PlannedSpec | None:
    return model_maker(spec, Root(Path(spec.root))) if spec.first_step else None


def _order_of_examples(spec: PlannedSpec) -> tuple[Any, ...]:
    """Return the settings that decide which examples make each step."""
    trainer, prompt = spec.trainer, spec.prompt.model_dump(exclude={"name", "language", "examples"})
    seed = trainer.seed if trainer.data_seed is None else trainer.data_seed
    data = spec.format_version, spec.fingerprints.get("data"), without_places(spec.data)
    return *data, prompt, trainer.global_batch_size, seed


def check_cooldown(spec: PlannedSpec) -> Iterator[Problem]:
    if not (parent := _parent(spec)):
        return
    yield from _check_checkpoint(spec, parent)
    yield from _check_deepspeed(spec, parent)
    first, last = spec.first_step, spec.trainer.max_steps
    is_same_data = steps_before_data(spec) < first
    if spec.data == parent.data and spec.fingerprints.get("data") != parent.fingerprints.get("data"):
        reason = f"has changed since {spec.model.run_name} read it, so its place in the data is lost"
        yield Problem("data", None, reason, "Restore it, to go on from there.", "data", "warning")
    where = "at that run's place in the data"
    if not is_same_data:
        where = "from the start of its own data, as the data, prompt, batch size or seed differs from that run's"
    reason = f"It cools down from step {first:,} for {counted(last - first, 'step')}, {where}"
    yield Problem("", None, reason, level="note")


def _check_checkpoint(spec: PlannedSpec, parent: PlannedSpec) -> Iterator[Problem]:
    folder, trainer, name = parent_checkpoint(spec), parent.trainer, spec.model.name
    if folder.is_dir() and not is_whole(folder, by_size=True):
        reason = f"files in {folder} are missing or cut short, and a cooldown needs its optimizer state"
        yield Problem("model.name", name, reason, "Restore them, or name another step.", "model")
    last = (files.read_json(folder / "trainer_state.json") or {}).get("max_steps", trainer.max_steps)
    has_floor = trainer.lr_scheduler_type in _NEVER_ZERO or keys.get(trainer.lr_scheduler_kwargs, "min_lr_ratio")
    if spec.first_step == last and not has_floor:
        reason = f"is that run's last step, where its {trainer.lr_scheduler_type} schedule leaves no rate to lower"
        fix = "Name an earlier step, or train with trainer.lr_scheduler_type=constant_with_warmup."
        yield Problem("model.name", name, reason, fix)


def _check_deepspeed(spec: PlannedSpec, parent: PlannedSpec) -> Iterator[Problem]:
    def kind_of_state(one: PlannedSpec) -> str:
        optimizer = keys.get(one.deepspeed.config, "optimizer.type")
        kind = f"ZeRO-{one.deepspeed.stage}" if one.deepspeed.config is not None else "training without DeepSpeed"
        return f"{kind} with {optimizer}" if optimizer else kind

    if (own := kind_of_state(spec)) != (theirs := kind_of_state(parent)):
        reason = f"{own} cannot read the optimizer state of {theirs}"
        yield Problem("deepspeed", None, reason, "Leave it out, to take the earlier run's.")
    elif kind := keys.get(parent.deepspeed.config, "scheduler.type"):
        reason = f"was trained with DeepSpeed's {kind}, from which no cooldown can branch"
        yield Problem("model.name", spec.model.name, reason, "Train with no scheduler in the JSON.")
