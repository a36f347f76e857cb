"""Refuse DeepSpeed settings that cannot run, or that would silently override the spec."""

from collections.abc import Iterator
from typing import Any

from batchyard.models.checks import check_installed
from batchyard.models.source import ModelSource
from batchyard.spec import keys
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec

# Each of DeepSpeed's schedulers, and Transformers' name for the same schedule.
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# These settings need several ranks to get the same examples.
_MODEL_PARALLEL = ("tensor_parallel.autotp_size", "tensor_parallel.tp.tp_size", "sequence_parallel_size")


def check_deepspeed(spec: PlannedSpec) -> Iterator[Problem]:
    if spec.deepspeed.config is None:
        return
    yield from check_installed("deepspeed", "deepspeed")
    yield from _check_stage(spec)
    yield from _check_repeated_values(spec)
    # A run of format 1 goes on with the schedule that it began with.
    if "scheduler" in spec.deepspeed.config and spec.format_version > 1:
        yield from _check_scheduler(spec)
    if "optimizer" in spec.deepspeed.config and not spec.trainer.optim.startswith("adamw_torch"):
        yield Problem("trainer.optim", spec.trainer.optim, "has no effect beside the JSON's optimizer", "Drop one.")
    for name in _MODEL_PARALLEL:
        if (size := keys.get(spec.deepspeed.config, name)) not in (None, 0, 1):
            reason = "ranks here take different examples, so only data parallelism works"
            yield Problem(f"deepspeed.config.{name}", size, reason, "Use deepspeed=zero3, or action=primus.")


def _check_stage(spec: PlannedSpec) -> Iterator[Problem]:
    deepspeed, trainer = spec.deepspeed, spec.trainer
    if deepspeed.offloads("param") and deepspeed.stage != 3:
        reason = f"offloading parameters needs ZeRO stage 3, not {deepspeed.stage}"
        yield Problem("deepspeed", deepspeed.file, reason, "Use deepspeed=zero3_offload.", "zero")
    if (bits := ModelSource(spec).quantization) and deepspeed.stage == 3:
        key, value = ("peft", "qlora") if spec.peft.method == "qlora" else ("model.quantization", bits)
        reason = f"ZeRO-3 cannot partition {bits[0]}-bit weights"
        yield Problem(key, value, reason, "Use deepspeed=zero2, or peft=lora unquantized.", "qlora-zero3")
    offloads_8bit = "bit" in trainer.optim and deepspeed.offloads("optimizer")
    if deepspeed.stage and (trainer.optim == "adafactor" or offloads_8bit):
        reason = "this optimizer cannot work on ZeRO's flat or offloaded partitions"
        yield Problem("trainer.optim", trainer.optim, reason, "Use adamw_torch_fused.", "zero")


def _check_repeated_values(spec: PlannedSpec) -> Iterator[Problem]:
    """Refuse a value in DeepSpeed's JSON that disagrees with the same setting in the spec."""
    deepspeed, trainer = spec.deepspeed, spec.trainer
    micro = trainer.per_device_train_batch_size or 1
    owned = {
        "train_batch_size": (micro * spec.placement.ranks, "trainer.global_batch_size"),
        "train_micro_batch_size_per_gpu": (micro, "trainer.per_device_train_batch_size"),
        "gradient_accumulation_steps": (1, "trainer.global_batch_size"),
        "gradient_clipping": (trainer.max_grad_norm, "trainer.max_grad_norm"),
        "optimizer.params.lr": (trainer.learning_rate, "trainer.learning_rate"),
        "optimizer.params.betas": ([trainer.adam_beta1, trainer.adam_beta2], "trainer.adam_beta1 and adam_beta2"),
        "optimizer.params.eps": (trainer.adam_epsilon, "trainer.adam_epsilon"),
        "optimizer.params.weight_decay": (trainer.weight_decay, "trainer.weight_decay"),
        "bf16.enabled": (spec.model.precision == "bf16", "model.precision"),
        "fp16.enabled": (spec.model.precision == "fp16", "model.precision"),
    }
    for name, (expected, key) in owned.items():
        if (value := keys.get(deepspeed.config, name)) not in (None, "auto", expected):
            fix = f'Make it "auto" in the JSON, and set {key}.'
            yield Problem(f"deepspeed.config.{name}", value, f"disagrees with {key}", fix, "deepspeed-config")


def _check_scheduler(spec: PlannedSpec) -> Iterator[Problem]:
    """Refuse a scheduler in DeepSpeed's JSON that differs from the trainer's, which it would replace."""
    trainer, kind = spec.trainer, keys.get(spec.deepspeed.config, "scheduler.type")
    without = "Take the scheduler out of the JSON"
    if (same := _SCHEDULES.get(str(kind))) != trainer.lr_scheduler_type or trainer.lr_scheduler_kwargs:
        reason = f"would replace trainer.lr_scheduler_type={trainer.lr_scheduler_type}"
        fix = f"{without}, or set trainer.lr_scheduler_type={same}." if same else f"{without}."
        yield Problem("deepspeed.config.scheduler.type", kind, reason, fix, "deepspeed-config")
        return
    # DeepSpeed has defaults of its own for these.
    wanted: dict[str, Any] = {"warmup_num_steps": max(1, trainer.warmup_steps)}
    wanted |= {} if kind == "WarmupCosineLR" else {"warmup_max_lr": trainer.learning_rate}
    wanted |= {} if kind == "WarmupLR" else {"total_num_steps": trainer.max_steps}
    for name, expected in wanted.items():
        if (value := keys.get(spec.deepspeed.config, f"scheduler.params.{name}")) not in ("auto", expected):
            reason = "is missing" if value is None else "disagrees with the trainer's keys"
            fix = f'{without}, or make this "auto".'
            yield Problem(f"deepspeed.config.scheduler.params.{name}", value, reason, fix, "deepspeed-config")
