"""A Transformers trainer whose step is the same examples on any layout."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import torch
import transformers

from batchyard.data_tools import batching
from batchyard.data_tools.tokenizing import Tokenized
from batchyard.models.likelihood import Likelihood
from batchyard.models.work import Work
from batchyard.runs.context import Context
from batchyard.spec.spec import PlannedSpec


@dataclass
class StepLoader:
    """Yields all of a step's examples on every rank. It must not go through `accelerator.prepare`, which shards."""

    dataset: Sequence[Tokenized]
    global_batch_size: int
    seed: int
    epoch: int = 0
    skipped: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.global_batch_size)

    def __iter__(self) -> Iterator[dict[str, list[Tokenized]]]:
        steps = batching.steps_of_epoch(len(self.dataset), self.global_batch_size, self.seed, self.epoch)
        return ({"examples": [self.dataset[index] for index in step]} for step in steps[self.skipped :])


@dataclass(frozen=True)
class _Examples:
    """Keeps Trainer from looking inside for tensors to move."""

    members: list[Tokenized]


class StepTrainer(transformers.Trainer):
    """A step's loss is the mean over all its learned tokens, however they fall into ranks and micro-batches."""

    def __init__(
        self, spec: PlannedSpec, context: Context, *, micro_batch_tokens: int | None, packed: bool, **options: Any
    ) -> None:
        super().__init__(**options)
        self.spec, self.context = spec, context
        self.loss_is_scaled_for_ga = True
        # Autocast would hold a 16-bit copy of every weight until a pass ends, which undoes part of recomputing.
        self.accelerator.autocast_handler = accelerate.AutocastKwargs(cache_enabled=False)
        self.remove_callback(transformers.PrinterCallback)
        self.likelihood, self._work = Likelihood(self.model, self.args.device, packed=packed), Work.of(self.model)
        head_share = self._work.per_learned_token / max(self._work.per_token, 1) if packed else 0
        examples = spec.trainer.per_device_train_batch_size
        self.micro_batch = batching.MicroBatch(micro_batch_tokens, examples, packed, head_share)
        # Of the last step: its real tokens on all ranks, and this rank's floating-point operations.
        self.step_tokens, self.step_operations = 0, 0.0

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        # Accelerate's wrapper for autocast would also copy the logits, a pass's largest tensor, to fp32.
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        return prepared

    def compute_loss_context_manager(self) -> contextlib.AbstractContextManager[None]:
        return self.accelerator.autocast()

    def get_train_dataloader(self) -> StepLoader:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return StepLoader(self.train_dataset, self.spec.trainer.global_batch_size, seed)

    def get_resumed_dataloader(self, loader: StepLoader, steps_done: int) -> StepLoader:
        return StepLoader(loader.dataset, loader.global_batch_size, loader.seed, skipped=steps_done)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.spec.trainer.global_batch_size

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        # Dropout then depends on the step alone, and a resumed run draws what an unbroken one does.
        entropy = [self.args.seed, self.state.global_step, self.context.rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

        examples = inputs["examples"]
        learned_tokens = sum(np.count_nonzero(example.learned) for example in examples)
        batches = batching.deal(examples, self.micro_batch, self.context.rank, self.context.world_size)
        loss = torch.zeros((), device=self.args.device)
        with self.likelihood.active():
            for number, batch in enumerate(batches, 1):
                last = number == len(batches)
                self.accelerator.gradient_state._set_sync_gradients(last)
                with contextlib.nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                    loss += super().training_step(model, {"examples": _Examples(batch)}, int(learned_tokens))
        self.step_tokens = sum(len(example.ids) for example in examples)
        self.step_operations = sum(self._work.of_batch(batch, packed=self.likelihood.packed) for batch in batches)
        return loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        losses = self.likelihood.losses(model, inputs["examples"].members, self.args.label_smoothing_factor)
        # Times the ranks, because their gradients are averaged.
        return losses.sum() * (self.context.world_size / num_items_in_batch)

    def save_for_use(self, folder: Path) -> None:
        # Trainer turns the cache off for training, and would save that for everyone who generates with the model.
        before, self.model.config.use_cache = self.model.config.use_cache, True
        self.save_model(str(folder))
        self.model.config.use_cache = before
        if self.context.rank == 0:
            (folder / "training_args.bin").unlink(missing_ok=True)
