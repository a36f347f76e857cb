"""A Transformers trainer whose step is the same examples on any layout."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from batchyard.data_tools import batching
from batchyard.data_tools.tokenizing import Tokenized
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


class StepTrainer(transformers.Trainer):
    """A step's loss is the mean over all its learned tokens, however they fall into ranks and micro-batches."""

    def __init__(self, spec: PlannedSpec, context: Context, **options: Any) -> None:
        super().__init__(**options)
        self.spec, self.context = spec, context
        self.loss_is_scaled_for_ga = True
        self.remove_callback(transformers.PrinterCallback)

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

        learned_tokens = sum(example.learned for example in inputs["examples"])
        batches = self._my_batches(inputs["examples"], self.args.per_device_train_batch_size)
        loss = torch.zeros((), device=self.args.device)
        for batch in batches:
            last = batch is batches[-1]
            self.accelerator.gradient_state._set_sync_gradients(last)
            with contextlib.nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                loss += super().training_step(model, batch, learned_tokens)
        return loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        # Times the ranks, because their gradients are averaged.
        summed = self._summed_loss(model, inputs, self.args.label_smoothing_factor)
        return summed * (self.context.world_size / num_items_in_batch)

    def validation_loss(self) -> float:
        """Over tokens, unlike `Trainer.evaluate`, whose mean over batches depends on their size."""
        model = self.model_wrapped if self.is_deepspeed_enabled else self.model
        model.eval()
        total = torch.zeros((), dtype=torch.float64, device=self.args.device)
        with torch.no_grad(), self.context.busy("validating"):
            for batch in self._my_batches(self.eval_dataset, self.args.per_device_eval_batch_size):
                total += self._summed_loss(model, self._prepare_inputs(batch))
        return sum(self.context.peers.gather(total.item())) / sum(example.learned for example in self.eval_dataset)

    def save_final_model(self, folder: Path) -> None:
        # Trainer turns the cache off for training, and would save that for everyone who generates with the model.
        self.model.config.use_cache = True
        self.save_model(str(folder))
        if self.context.rank == 0:
            (folder / "training_args.bin").unlink(missing_ok=True)

    def _my_batches(self, examples: Sequence[Tokenized], micro_batch: int) -> list[dict[str, torch.Tensor]]:
        pad_id = self.processing_class.eos_token_id
        shares = batching.deal(examples, micro_batch, self.context.rank, self.context.world_size)
        return [
            {name: torch.from_numpy(rows) for name, rows in batching.pad(share, pad_id).items()} for share in shares
        ]

    @staticmethod
    def _summed_loss(model: Any, batch: dict[str, torch.Tensor], smoothing: float = 0.0) -> torch.Tensor:
        logits = model(input_ids=batch["input_ids"], use_cache=False).logits
        learned = batch["labels"] != batching.IGNORED_LABEL
        return torch.nn.functional.cross_entropy(
            logits[learned].float(), batch["labels"][learned], reduction="sum", label_smoothing=smoothing
        )
