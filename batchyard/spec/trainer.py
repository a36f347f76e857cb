"""The `trainer` keys. They restate Transformers' `TrainingArguments`, because importing that class takes seconds.

Each of its arguments is either a field here or in `REFUSED`, and a test compares both with the library.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from batchyard.spec.section import Count, Fraction, NonNegative, Number, Positive, Section, Text, Whole

Seed = Annotated[int, Field(ge=0, lt=2**32), Number]
Strategy = Literal["no", "steps", "epoch"]
LogLevel = Literal["debug", "info", "warning", "error", "critical", "passive"]
Scheduler = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt",
    "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay",
]  # fmt: skip
Optimizer = Literal[
    "adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd", "adamw_8bit", "adamw_bnb_8bit",
    "paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit", "lion_32bit", "ademamix", "ademamix_8bit",
]  # fmt: skip


class TrainerSpec(Section):
    """How a model is trained. A key with no description is that of Transformers' `TrainingArguments`.

    Left unset, such a key keeps Transformers' default.
    """

    global_batch_size: Count = 32
    """The number of examples in one optimizer step, over all ranks."""
    per_device_train_batch_size: Count | None = None
    """The most examples in one micro-batch."""
    micro_batch_tokens: Count | None = None
    """The most tokens in one micro-batch. If neither limit is set, the device's memory decides."""
    per_device_eval_batch_size: Count | None = None
    gradient_accumulation_steps: Count | None = None
    num_train_epochs: Positive = 1
    max_steps: Count | Literal[-1] = -1
    max_tokens: Count | None = None
    """Train on this many tokens, such as `2e9`, instead of steps or epochs. The step that reaches it is the last."""
    cooldown_steps: Positive | None = None
    """Continue from `model.name=RUN@STEP` with its optimizer state, and lower the learning rate to zero over this many
    steps. A value below 1 is a share of all steps."""
    seed: Seed = 42
    data_seed: Seed | None = None

    learning_rate: NonNegative = 5e-5
    lr_scheduler_type: Scheduler = "linear"
    lr_scheduler_kwargs: dict[str, Any] | None = None
    warmup_steps: NonNegative = 0
    optim: Optimizer = "adamw_torch_fused"
    optim_args: str | None = None
    weight_decay: NonNegative = 0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: NonNegative = 1
    label_smoothing_factor: Fraction = 0
    neftune_noise_alpha: Positive | None = None

    logging_steps: Positive = 1
    eval_strategy: Strategy | None = None
    eval_steps: Positive | None = None
    eval_delay: NonNegative | None = None
    eval_translations: Count | None = None
    """How many held-out pairs are translated and scored at each validation."""
    load_best_model_at_end: bool | None = None
    metric_for_best_model: Text | None = None
    """The score that decides which model is the best: `loss`, or one of `metrics`."""
    save_strategy: Strategy = "steps"
    save_steps: Positive | None = None
    """Save a checkpoint every this many steps. Unset, checkpoints are saved only by time (`recovery.save_every`)."""
    save_total_limit: Count | None = 2
    keep_steps: list[Count] | Count | None = None
    """The steps whose checkpoints are saved and kept, for use as `RUN@STEP`: a list, or N for every Nth step."""
    report_to: list[str] | str | None = None
    """The trackers to log to: any of `tensorboard`, `mlflow` and `wandb`."""
    run_name: str | None = None
    project: str | None = None
    log_level: LogLevel | None = None
    log_level_replica: LogLevel | None = None

    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass to save memory. Unset, it is on only if memory is short."""
    activation_checkpointing_kwargs: dict[str, Any] | None = None
    tf32: bool | None = None
    torch_compile: bool | None = None
    torch_compile_backend: str | None = None
    torch_compile_mode: str | None = None
    torch_empty_cache_steps: Count | None = None
    full_determinism: bool | None = None
    ddp_find_unused_parameters: bool = False
    ddp_bucket_cap_mb: Whole | None = None
    ddp_broadcast_buffers: bool | None = None
    peak_tflops: Positive | None = None
    """The peak TFLOPS of one device. Set it to get the MFU on a device that batchyard does not know."""

    def steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.global_batch_size)

    def keeps(self, step: int) -> bool:
        """Return whether `keep_steps` names this step."""
        kept = self.keep_steps
        return step > 0 and step % kept == 0 if isinstance(kept, int) else step in (kept or ())

    @property
    def trackers(self) -> list[str]:
        names = [self.report_to] if isinstance(self.report_to, str) else self.report_to or []
        return [name for name in names if name != "none"]

    @property
    def needs_bitsandbytes(self) -> bool:
        return "bit" in self.optim or self.optim == "ademamix"

    @property
    def deciding_score(self) -> str:
        """The name of the validation score that picks the best model, such as `eval_loss`."""
        return "eval_" + (self.metric_for_best_model or "loss").removeprefix("eval_")


# The keys that Transformers does not have.
OWN = {
    "global_batch_size", "micro_batch_tokens", "max_tokens", "cooldown_steps", "eval_translations", "keep_steps",
    "peak_tflops",
}  # fmt: skip

RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps (a value below 1 is a share of all steps)",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
}

_REASONS = {
    "it would change which examples make a step. The seed and trainer.global_batch_size fix that, on any layout": (
        "train_sampling_strategy group_by_length length_column_name packing packing_strategy padding_free "
        "dataloader_drop_last ignore_data_skip auto_find_batch_size average_tokens_across_devices accelerator_config"
    ),
    "use model.precision": "bf16 fp16 bf16_full_eval fp16_full_eval",
    "use data.max_length": "max_length max_seq_length",
    "use the deepspeed group, such as deepspeed=zero3": "deepspeed fsdp fsdp_config parallelism_config",
    "the run folder decides this. Use root to move it, and fresh=true to start anew": (
        "output_dir logging_dir overwrite_output_dir resume_from_checkpoint save_on_each_node save_safetensors"
    ),
    "every checkpoint is whole, and one is saved when a job is told to stop": (
        "save_only_model enable_jit_checkpoint restore_callback_states_from_checkpoint"
    ),
    "it follows from trainer.metric_for_best_model": "greater_is_better",
    "compute nodes may be offline. Upload the run's model folder afterwards": (
        "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision "
        "trackio_space_id trackio_bucket_id trackio_static_space_id"
    ),
    "every step is recorded in metrics.jsonl as it is": (
        "logging_strategy logging_first_step logging_nan_inf_filter log_on_each_node disable_tqdm "
        "include_num_input_tokens_seen skip_memory_metrics debug"
    ),
    "batches are made from the token cache, with no data loader": (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names"
    ),
    "validation is the loss over all held-out tokens, and always runs before and after training": (
        "eval_on_start prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps "
        "include_for_metrics batch_eval_metrics do_train do_eval do_predict"
    ),
    "the worker sets up devices and ranks. Use resources.gpus_per_node=0 to stay on the CPU": (
        "use_cpu no_cuda local_rank ddp_backend ddp_timeout ddp_static_graph"
    ),
    "it serves optimizers that cannot be resumed on any layout": "optim_target_modules",
    "batchyard makes the model's forward call and computes the loss": "use_cache use_liger_kernel liger_kernel_config",
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
