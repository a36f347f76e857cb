"""Build Transformers' arguments and DeepSpeed's config from the spec."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from batchyard.spec import keys
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.trainer import OWN


def training_arguments(
    spec: PlannedSpec, device: torch.device, precision: str, output_dir: Path, *, recompute: bool, universal: bool
) -> TrainingArguments:
    trainer = spec.trainer
    done_here = {"save_total_limit", "load_best_model_at_end", "metric_for_best_model"}
    options = trainer.model_dump(exclude=OWN | done_here, exclude_none=True)
    options.setdefault("per_device_train_batch_size", 1)
    options.setdefault("run_name", spec.name or output_dir.parents[1].name)
    options.setdefault("eval_strategy", "steps" if trainer.eval_steps else "no")
    if trainer.save_strategy == "steps" and trainer.save_steps is None:
        # `Recovery` then saves only by time.
        options["save_steps"] = sys.maxsize
    options |= {
        "output_dir": str(output_dir),
        # A step's micro-batches are looped over inside `training_step`, since their number varies.
        "gradient_accumulation_steps": 1,
        # Without this, ranks on the CPU each train alone.
        "use_cpu": device.type == "cpu",
        "activation_checkpointing": recompute,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "deepspeed": _deepspeed_config(spec, device, universal),
    }
    try:
        arguments = TrainingArguments(**options)
    except (TypeError, ValueError) as error:
        raise RunError(f"Transformers refused the trainer's settings: {error}") from None
    # A lone rank that sees several GPUs would be wrapped in DataParallel, and lose its mixed precision.
    arguments._n_gpu = min(arguments._n_gpu, 1)
    return arguments


def _deepspeed_config(spec: PlannedSpec, device: torch.device, universal: bool) -> dict[str, Any] | None:
    if spec.deepspeed.config is None:
        return None
    # A config that leaves these out must still follow the spec.
    defaults = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        # Offloading uses the trainer's optimizer: DeepSpeed's own takes minutes to compile, on every new node type.
        "zero_force_ds_cpu_optimizer": False,
    }
    # Accumulate gradients in fp32. Not with offloading, where the sums would stay on the GPU, nor under ZeRO-1, where
    # DeepSpeed would switch to another optimizer with another checkpoint format.
    if spec.deepspeed.stage >= 2 and not spec.deepspeed.offloads("optimizer"):
        defaults["data_types"] = {"grad_accum_dtype": "fp32"}
    if kind := keys.get(spec.deepspeed.config, "optimizer.type"):
        names = ("lr", "weight_decay", *(("betas", "eps") if "adam" in str(kind).lower() else ()))
        defaults["optimizer"] = {"params": dict.fromkeys(names, "auto")}
    config = keys.merged(defaults, copy.deepcopy(spec.deepspeed.config))
    if spec.deepspeed.stage == 3:
        # Otherwise the saved model is empty.
        config = keys.with_value(config, "zero_optimization.stage3_gather_16bit_weights_on_model_save", True)
    if device.type == "cpu":
        for part in ("optimizer", "param"):
            config = keys.without(config, f"zero_optimization.offload_{part}.pin_memory")
    return keys.with_value(config, "checkpoint.load_universal", True) if universal else config
