"""Check a training run's spec before it is queued."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from batchyard.console.messages import counted
from batchyard.data_tools.checks import Summary, check_data, describe_sources
from batchyard.data_tools.inputs import SAMPLE_PREFIX, all_inputs
from batchyard.models.ancestry import ancestry
from batchyard.models.checks import check_installed, check_model, model_folder
from batchyard.models.lengths import Lengths
from batchyard.models.memory import matches_target
from batchyard.models.overlap import check_validation_overlap
from batchyard.models.positions import check_positions
from batchyard.models.shape import read_tensors
from batchyard.models.source import ModelSource
from batchyard.models.trial import check_tokenizer
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, has_error, nearest
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec
from batchyard.training.cooldown import check_cooldown
from batchyard.training.deepspeed_checks import check_deepspeed
from batchyard.training.memory_checks import check_memory
from batchyard.training.schedule_checks import check_schedule
from batchyard.training.steps import last_step

# Hundreds of epochs of any shipped sample.
_MOST_SAMPLE_TOKENS = 10_000_000
# Beyond this many epochs, `trainer.max_tokens` was probably meant for a larger corpus.
_MOST_USEFUL_EPOCHS = 5
_TRACKERS = ("tensorboard", "mlflow", "wandb")


def check(spec: PlannedSpec) -> Iterator[Problem]:
    yield from check_installed("train", "torch", "transformers", "accelerate", "peft")
    yield from check_model(spec)
    if spec.model.name is None:
        return
    if spec.data.preferences and "preference" not in spec.action.settings:
        reason = f"action={spec.action.name} would learn the rejected replies too"
        yield Problem("data.preferences", None, reason, "Use action=preference, or leave it out.")
    summary, problems = check_data(spec, split=True)
    lengths = Lengths(spec, summary, split=True)
    max_length = spec.data.block_length if lengths.has_blocks else spec.data.max_length
    yield from check_positions(spec, "data.max_length", max_length)
    yield from problems
    yield from lengths.check()
    yield from check_tokenizer(spec, summary)
    yield from describe_sources(spec, summary)
    yield from lengths.describe()
    yield from _describe_steps(spec, lengths)
    yield from check_validation_overlap(spec) if summary else ()
    yield from _check_batch(spec)
    yield from _check_settings(spec)
    yield from check_schedule(spec)
    yield from _check_budget(spec, lengths)
    yield from _check_kept_steps(spec, lengths)
    yield from check_cooldown(spec)
    yield from _check_validation(spec, summary)
    yield from check_deepspeed(spec)
    yield from (of_adapter := list(_check_adapter(spec)))
    # Memory cannot be estimated for an adapter that is refused.
    yield from () if has_error(of_adapter) else check_memory(spec, lengths)


def _describe_steps(spec: PlannedSpec, lengths: Lengths) -> Iterator[Problem]:
    if spec.dry_run and (counts := lengths.counts) and counts.examples:
        trainer, about = spec.trainer, "" if counts.is_exact else "about "
        length = counted((last_step(spec) or 0) - spec.first_step, "step")
        if trainer.max_tokens:
            length = f"{trainer.max_tokens:,} tokens, in about {length}"
        elif trainer.max_steps < 0:
            length = about + length
        an_epoch = trainer.steps_per_epoch(counts.examples)
        reason = f"It trains for {length} of {trainer.global_batch_size:,} examples; an epoch has {about}{an_epoch:,}"
        yield Problem("", None, reason, level="note")


def _check_budget(spec: PlannedSpec, lengths: Lengths) -> Iterator[Problem]:
    trainer, tokens = spec.trainer, spec.trainer.max_tokens
    if tokens and trainer.max_steps > 0:
        reason = f"and trainer.max_steps={trainer.max_steps} both say when the run ends"
        yield Problem("trainer.max_tokens", tokens, reason, "Leave one out, or set trainer.max_steps=-1.")
    elif tokens and tokens > _MOST_SAMPLE_TOKENS and _has_only_samples(spec):
        # A dry run may still show what the recipe would cost.
        reason = "would be spent on a shipped sample" + ", so a submission will be refused" * spec.dry_run
        level: Literal["warning", "error"] = "warning" if spec.dry_run else "error"
        yield Problem("trainer.max_tokens", tokens, reason, "Name your own data.", "repeats", level)
    elif tokens and (counts := lengths.counts) and 0 < counts.tokens < tokens / _MOST_USEFUL_EPOCHS:
        reason = f"takes {tokens / counts.tokens:,.0f} epochs of the data, which has {counts.tokens:,} tokens"
        yield Problem("trainer.max_tokens", tokens, reason, "Lower it, or add data.", "repeats", "warning")


def _has_only_samples(spec: PlannedSpec) -> bool:
    names = all_inputs(spec.data)
    return bool(names) and not spec.data.random_examples and all(name.startswith(SAMPLE_PREFIX) for name in names)


def _check_batch(spec: PlannedSpec) -> Iterator[Problem]:
    trainer, ranks = spec.trainer, spec.placement.ranks
    size, micro = trainer.global_batch_size, trainer.per_device_train_batch_size
    if size < ranks:
        reason = f"gives {ranks - size} of the {ranks} ranks no example"
        yield Problem("trainer.global_batch_size", size, reason, f"Raise it to {ranks}, or use fewer ranks.", "batch")
    steps, fix = trainer.gradient_accumulation_steps, "Leave it out, since accumulation follows from the rest"
    if steps and not micro:
        reason = "has no effect, as micro-batches are chosen by their tokens"
        fix += f"; trainer.global_batch_size is {size}."
        yield Problem("trainer.gradient_accumulation_steps", steps, reason, fix, "batch")
    elif steps and micro and (product := micro * steps * ranks) != size:
        reason = f"{micro} a device × {steps} × {ranks} ranks is {product}, but trainer.global_batch_size is {size}"
        fix += f"; or set trainer.global_batch_size={product}."
        yield Problem("trainer.gradient_accumulation_steps", steps, reason, fix, "batch")


def _check_settings(spec: PlannedSpec) -> Iterator[Problem]:
    trainer = spec.trainer
    for name in ("logging_steps", "eval_steps", "save_steps", "warmup_steps", "cooldown_steps"):
        if (value := getattr(trainer, name) or 0) > 1 and value != int(value):
            yield Problem(f"trainer.{name}", value, "must be a whole number of steps, or a share below 1")
    if spec.data.max_length == 1:
        yield Problem("data.max_length", spec.data.max_length, "leaves no token to predict", "Raise it.")
    if spec.model.precision == "fp16" and spec.resources.gpus_per_node == 0:
        yield Problem("model.precision", "fp16", "training in fp16 needs a GPU", "Use bf16 or fp32.", "precision")
    if trainer.tf32 and spec.resources.gpus_per_node == 0:
        yield Problem("trainer.tf32", "true", "needs a GPU", "Leave it out.", "precision")
    if trainer.needs_bitsandbytes:
        yield from check_installed("qlora", "bitsandbytes")
    for tracker in trainer.trackers:
        if tracker in _TRACKERS:
            yield from check_installed(tracker, tracker)
        else:
            yield Problem("trainer.report_to", tracker, "not a tracker", nearest(tracker, _TRACKERS), "tracker")


def _check_kept_steps(spec: PlannedSpec, lengths: Lengths) -> Iterator[Problem]:
    if not (kept := spec.trainer.keep_steps) or not (last := last_step(spec)):
        return
    if spec.trainer.max_steps < 0 and (spec.trainer.max_tokens or (lengths.counts and not lengths.counts.is_exact)):
        # Allow for the estimate's error.
        last = math.ceil(1.05 * last)
    if last < (step := kept if isinstance(kept, int) else max(kept)):
        reason = f"step {step:,} is never reached, as the run ends by step {last:,}"
        yield Problem("trainer.keep_steps", kept, reason, "Lower it, or train for longer.")


def _check_validation(spec: PlannedSpec, summary: Summary | None) -> Iterator[Problem]:
    trainer = spec.trainer
    during = trainer.eval_steps or trainer.eval_strategy not in (None, "no")
    if (during or trainer.eval_translations) and not (summary.held_out if summary else spec.data.validation):
        reason = "leaves nothing to validate on during training"
        yield Problem("data.validation", spec.data.validation or 0, reason, "Give it a share or files.")
    if trainer.eval_strategy == "steps" and not trainer.eval_steps:
        yield Problem("trainer.eval_strategy", "steps", "needs an interval", "Set trainer.eval_steps.")
    if trainer.eval_translations and spec.data.task != "translation":
        reason = f"needs translation pairs, and data.task is {spec.data.task}"
        yield Problem("trainer.eval_translations", trainer.eval_translations, reason)
    if trainer.load_best_model_at_end and not during:
        fix = "Set trainer.eval_steps, or trainer.eval_strategy=epoch."
        yield Problem("trainer.load_best_model_at_end", "true", "needs validation during the run", fix)
    if metric := trainer.metric_for_best_model:
        key, name = "trainer.metric_for_best_model", trainer.deciding_score.removeprefix("eval_")
        if name not in (known := ["loss", *spec.metrics]):
            yield Problem(key, metric, "is neither the loss nor in `metrics`", nearest(name, known))
        elif name != "loss" and not trainer.eval_translations:
            yield Problem(key, metric, "needs translations", "Add trainer.eval_translations=200, for example.")
        elif not trainer.load_best_model_at_end:
            yield Problem(key, metric, "has no effect", "Add trainer.load_best_model_at_end=true.")


def _check_adapter(spec: PlannedSpec) -> Iterator[Problem]:
    folder, peft, source = model_folder(spec), spec.peft, ModelSource(spec)
    changed = sorted(peft.model_dump(exclude={"method"}, exclude_defaults=True))
    if source.base and peft.method == "none" and (source.quantization or spec.deepspeed.stage == 3):
        reason = "is an adapter, which cannot be merged into quantized or partitioned weights"
        fix = "Go on training it with action=finetuning, or merge it first with action=prepare prepare.merge=true."
        yield Problem("model.name", spec.model.name, reason, fix)
    if spec.first_step:
        # A cooldown has the settings that its adapter was made with.
        return
    if changed and source.base and peft.method != "none":
        # A key that a pipeline's runs share repeats what the adapter was made with.
        _, earlier = next(ancestry(spec.model.name, Root(Path(spec.root)), spec.awaited), (None, None))
        changed = [key for key in changed if not earlier or getattr(earlier.peft, key) != getattr(peft, key)]
    if changed and (peft.method == "none" or source.base):
        reason, fix = "has no effect without LoRA", "Add peft=lora or action=finetuning."
        if peft.method != "none":
            reason = "has no effect, as the run continues to train the model's own adapter"
            fix = "For a new one, merge it first with action=prepare prepare.merge=true."
        yield Problem(f"peft.{changed[0]}", getattr(peft, changed[0]), reason, fix, "peft")
    elif folder:
        for key in ("target_modules", "exclude_modules", "modules_to_save"):
            if (names := getattr(peft, key)) and names != "all-linear":
                yield from _check_modules(folder, key, names if isinstance(names, str) else tuple(names))


@remembered
def _check_modules(folder: Path, key: str, wanted: str | tuple[str, ...]) -> list[Problem]:
    """Check that each name or pattern under a `peft` key matches a module. PEFT passes over one that does not."""
    tensors = read_tensors(folder)
    if key == "modules_to_save":
        # These may also be norms, or hold other modules.
        modules = {name[: dot.start()] for name in tensors for dot in re.finditer(r"\.", name)}
    else:
        modules = {name.removesuffix(".weight") for name, shape in tensors.items() if len(shape) == 2}
    names, problems = {name for module in modules if not (name := module.rpartition(".")[2]).isdigit()}, []
    for one in [wanted] if isinstance(wanted, str) else wanted:
        # PEFT takes any end of a name for `modules_to_save`, such as `norm`.
        target = f".*{re.escape(one)}" if key == "modules_to_save" else one if isinstance(wanted, str) else [one]
        try:
            # A head that is tied to the embedding has no tensor of its own.
            missing = modules and not any(matches_target(module, target) for module in modules | {"lm_head"})
        except re.error:
            missing = True
        if missing:
            fix = f"Write it as a list: [{one},...]." if one in names else f"It has: {', '.join(sorted(names))}."
            level: Literal["warning", "error"] = "warning" if key == "exclude_modules" else "error"
            problems.append(Problem(f"peft.{key}", one, "the model has no such module", fix, "lora-targets", level))
    return problems
