"""A Transformers trainer whose steps hold the same examples with any number of ranks and any micro-batch size."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import accelerate
import numpy as np
import torch
import transformers

from batchyard.data_tools import batching
from batchyard.data_tools.tokenizing import Tokenized, TokenizedDataset
from batchyard.models.likelihood import Likelihood
from batchyard.models.work import Work
from batchyard.runs.context import Context
from batchyard.spec.spec import PlannedSpec
from batchyard.training.gradient_sums import summed_locally
from batchyard.training.micro_batch import Choice


@dataclass
class StepLoader:
    """Yields each step's indices on every rank. It must not go through `accelerator.prepare`, which shards."""

    dataset: TokenizedDataset
    global_batch_size: int
    seed: int
    epoch: int = 0
    skipped: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.global_batch_size)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        steps = batching.steps_of_epoch(len(self.dataset), self.global_batch_size, self.seed, self.epoch)
        return ({"step": step} for step in steps[self.skipped :])


@dataclass(frozen=True)
class _Examples:
    """A micro-batch's examples, wrapped so that Trainer does not search them for tensors to move."""

    members: list[Tokenized]


class StepTrainer(transformers.Trainer):
    """A trainer whose loss is the mean over all of a step's learned tokens, however the step is split up."""

    def __init__(self, spec: PlannedSpec, context: Context, *, choice: Choice, packed: bool, **options: Any) -> None:
        super().__init__(**options)
        self.spec, self.context, self._sums_locally = spec, context, choice.sums_locally
        self.loss_is_scaled_for_ga = True
        # Autocast would hold a 16-bit copy of every weight until a forward pass ends, which costs memory.
        self.accelerator.autocast_handler = accelerate.AutocastKwargs(cache_enabled=False)
        self.remove_callback(transformers.PrinterCallback)
        self.likelihood, self._work = Likelihood(self.model, self.args.device, packed=packed), Work.of(self.model)
        head_share = self._work.per_learned_token / max(self._work.per_token, 1) if packed else 0
        examples = spec.trainer.per_device_train_batch_size
        self.micro_batch = batching.MicroBatch(choice.tokens, examples, packed, head_share)
        # The last step's real tokens on all ranks, and its floating-point operations on this rank.
        self.step_tokens, self.step_operations = 0, 0.0
        # What a subclass wants recorded of the last step, beside its loss.
        self.step_figures: dict[str, float] = {}

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        # Accelerate's wrapper for autocast would also copy the logits, the largest tensor, to fp32.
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

    def micro_batches(
        self, dataset: TokenizedDataset, indices: np.ndarray, limit: batching.MicroBatch
    ) -> tuple[list[list[Tokenized]], int]:
        """Return this rank's micro-batches of these examples, and the number of learned tokens on all ranks.

        All ranks call this together, and get equally many micro-batches.
        """
        share = batching.share_of_step(dataset, indices, limit, self.context.rank, self.context.world_size)
        in_loss = sum(int(np.count_nonzero(example.learned)) for example in share)
        own = batching.count_micro_batches(share, limit), in_loss
        passes, learned = zip(*self.context.peers.gather(own), strict=True)
        return batching.into_micro_batches(share, limit, max(passes)), sum(learned)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        # Dropout then depends on the step alone, and a resumed run draws what an unbroken one does.
        entropy = [self.args.seed, self.state.global_step, self.context.rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

        batches, learned_tokens = self.micro_batches(self.train_dataset, inputs["step"], self.micro_batch)
        loss = torch.zeros((), device=self.args.device)
        sums_locally = self._sums_locally and len(batches) > 1
        with self.likelihood.active(), summed_locally(self.model_wrapped) if sums_locally else contextlib.nullcontext():
            for number, batch in enumerate(batches, 1):
                last = number == len(batches) and not sums_locally
                self.accelerator.gradient_state._set_sync_gradients(last)
                with contextlib.nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                    loss += super().training_step(model, {"examples": _Examples(batch)}, learned_tokens)
        self.accelerator.gradient_state._set_sync_gradients(True)
        self.step_tokens = int(self.train_dataset.lengths(inputs["step"]).sum())
        self.step_operations = sum(map(self.operations_of, batches))
        return loss

    def operations_of(self, batch: list[Tokenized]) -> float:
        return self._work.of_batch(batch, packed=self.likelihood.packed)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        losses = self.likelihood.losses(model, inputs["examples"].members, self.args.label_smoothing_factor)
        # Multiply by the number of ranks, because their gradients are averaged.
        return losses.sum() * (self.context.world_size / num_items_in_batch)
