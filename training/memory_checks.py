"""Check that a training run fits in its devices' memory, and estimate the disk space that it needs."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from batchyard.models.checks import model_shape
from batchyard.models.device_memory import DeviceMemory, fit_unknown, in_half_precision
from batchyard.models.lengths import Lengths
from batchyard.models.memory import (
    DEFAULT_BUCKET_SIZE,
    GIB,
    MemorySettings,
    adapter_parameters,
    offloaded_bytes,
    peak_bytes,
)
from batchyard.models.shape import ModelShape
from batchyard.models.source import ModelSource
from batchyard.spec.errors import Problem
from batchyard.spec.model import PeftSpec
from batchyard.spec.spec import PlannedSpec
from batchyard.training.steps import last_step

_LENGTH_STEP = 64


def memory_settings(spec: PlannedSpec, shape: ModelShape, length: int, *, on_gpu: bool) -> MemorySettings:
    """Return the settings that decide a run's memory. Those left to the worker get their most frugal value."""
    trainer, deepspeed, ranks = spec.trainer, spec.deepspeed, spec.placement.ranks
    bucket = deepspeed.zero.get("reduce_bucket_size", DEFAULT_BUCKET_SIZE)
    summed_in = ((deepspeed.config or {}).get("data_types") or {}).get("grad_accum_dtype")
    examples = trainer.per_device_train_batch_size or max(1, (trainer.micro_batch_tokens or 0) // length)
    return MemorySettings(
        ranks=ranks,
        micro_batch=min(examples, math.ceil(trainer.global_batch_size / ranks)),
        length=length,
        half_precision=in_half_precision(spec, on_gpu=on_gpu),
        zero_stage=None if deepspeed.config is None else deepspeed.stage,
        offload_optimizer=on_gpu and deepspeed.offloads("optimizer"),
        offload_parameters=on_gpu and deepspeed.offloads("param"),
        # Transformers fills in "auto" like this.
        bucket_size=bucket if isinstance(bucket, int | float) else shape.hidden**2,
        half_gradients=summed_in not in ("fp32", None),
        recompute=trainer.activation_checkpointing is not False,
        eager_attention=spec.model.attention == "eager",
        adapter_parameters=None if spec.peft.method == "none" else adapter_parameters(shape, spec.peft),
        quantization=ModelSource(spec).quantization,
        optimizer_bytes=0 if trainer.optim in ("sgd", "adafactor") else 2 if "8bit" in trainer.optim else 8,
    )


def check_memory(spec: PlannedSpec, lengths: Lengths) -> Iterator[Problem]:
    shape, memory = model_shape(spec), DeviceMemory.of(spec)
    if shape is None or memory is None:
        yield fit_unknown(shape)
        return
    host = DeviceMemory.of_host(spec)
    settings_at = functools.partial(memory_settings, spec, shape, on_gpu=memory.on_gpu)

    def on_host(settings: MemorySettings) -> float:
        return offloaded_bytes(shape, settings) * spec.placement.ranks_per_node

    def fits(settings: MemorySettings) -> bool:
        return memory.holds(peak_bytes(shape, settings)) and (host is None or host.holds(on_host(settings)))

    if fits(settings_at(lengths.at_most)) or fits(settings := settings_at(lengths.longest)):
        return
    fix = _setting_that_fits(shape, settings, fits, on_gpu=memory.on_gpu)
    steps = range(_LENGTH_STEP, settings.length, _LENGTH_STEP)
    if fitting := bisect.bisect(steps, False, key=lambda length: not fits(settings_at(length))):
        loss = "" if lengths.is_blocks else ", which leaves out longer examples"
        fix = f"It fits with data.max_length={steps[fitting - 1] // lengths.sequences}{loss}. {fix}"
    if not memory.holds(needed := peak_bytes(shape, settings)):
        yield memory.too_small(spec, "training", needed, settings.length, fix)
    if host and not host.holds(needed := on_host(settings)):
        yield host.too_small(spec, "offloading", needed, None, fix)


def _setting_that_fits(
    shape: ModelShape, settings: MemorySettings, fits: Callable[[MemorySettings], bool], *, on_gpu: bool
) -> str:
    """Return advice that names the first overrides with which the run fits.

    Those that cost the least speed are tried first, and those that change what is trained last.
    """
    lora = {"adapter_parameters": settings.adapter_parameters or adapter_parameters(shape, PeftSpec())}
    offload = {"offload_optimizer": True, "offload_parameters": False}
    on_device = dict.fromkeys(offload, False)
    strategies: dict[str, dict[str, Any]] = {"": {}}
    if on_gpu and not settings.quantization:
        strategies |= {
            "deepspeed=zero2": {"zero_stage": 2, **on_device},
            "deepspeed=zero3": {"zero_stage": 3, **on_device},
            "deepspeed=zero2_offload": {"zero_stage": 2, **offload},
            "deepspeed=zero3_offload": {"zero_stage": 3, **offload, "offload_parameters": True},
        }
    strategies |= {
        "peft=lora": lora,
        "peft=qlora deepspeed=none": {"quantization": "4bit", "zero_stage": None, **on_device, **lora},
    }
    for strategy, changes in strategies.items():
        for recompute in sorted({settings.recompute, True}):
            for micro_batch in range(int(settings.micro_batch), 0, -1):
                trial = dataclasses.replace(settings, **changes, recompute=recompute, micro_batch=micro_batch)
                if fits(trial):
                    overrides = strategy.split()
                    if recompute != settings.recompute:
                        overrides.append("trainer.activation_checkpointing=true")
                    if micro_batch != settings.micro_batch:
                        overrides.append(f"trainer.per_device_train_batch_size={micro_batch}")
                    return f"With {' '.join(overrides)} it needs about {peak_bytes(shape, trial) / GIB:.0f}."
    return "No setting fits at this length: use more GPUs under deepspeed=zero3, or a smaller model."


def disk_bytes(spec: PlannedSpec) -> int:
    """Estimate the bytes of the kept checkpoints, one more that is being written, and the final model."""
    shape, trainer = model_shape(spec), spec.trainer
    if shape is None or (spec.learns_noise and trainer.save_strategy == "no"):
        return 0
    trained = shape.parameters if spec.peft.method == "none" else adapter_parameters(shape, spec.peft)
    per_checkpoint = 12 if spec.deepspeed.config is None else 16
    kept = 1 if trainer.save_strategy == "no" else (trainer.save_total_limit or 2) + 1
    if isinstance(steps := trainer.keep_steps, int):
        kept += max(1, (last_step(spec) or 0) // steps - spec.first_step // steps)
    else:
        kept += len(steps or ())
    return trained * (4 + kept * per_checkpoint)
