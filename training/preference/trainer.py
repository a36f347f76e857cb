"""The trainer of a preference run, which uses a preference loss in place of the next-token loss."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import disable_dropout_in_model

from batchyard.data_tools.tokenizing import Tokenized
from batchyard.models.likelihood import Likelihood
from batchyard.training.preference.losses import FIGURES, Dpo, Loss
from batchyard.training.preference.reference import Reference
from batchyard.training.preference.scoring import PAIRS_PER_RANK_AT_ONCE, in_row_order, score
from batchyard.training.preference.settings import PreferenceSpec
from batchyard.training.run_trainer import RunTrainer
from batchyard.training.validation import Validator


class _Mean:
    """Adds micro-batches up to the loss and figures that TRL would give for all of these pairs in one batch."""

    def __init__(self, trainer: "PreferenceTrainer", pairs: Sequence[Tokenized]) -> None:
        self._trainer, self._pairs, self._tokens = trainer, len(pairs), _chosen_tokens(pairs)
        self._figures = defaultdict[str, float](float)

    def share_of(self, model: Any, pairs: Sequence[Tokenized]) -> torch.Tensor:
        """Run one micro-batch, and return its part of the loss."""
        trainer = self._trainer
        replies = score(trainer.likelihood, model, pairs)
        if not pairs:
            return replies.log_probs.sum()
        share, token_share = len(pairs) / self._pairs, _chosen_tokens(pairs) / self._tokens
        reference = trainer.reference.of(pairs) if trainer.reference else None
        loss, figures = trainer.loss(replies, reference, token_share / share)
        self._figures["loss"] += share * loss.item()
        for trl_name, name in FIGURES.items():
            self._figures[name] += share * figures[trl_name]
        return share * loss

    def of_all_ranks(self) -> dict[str, float]:
        parts = self._trainer.context.peers.gather(dict(self._figures))
        return {name: sum(part.get(name, 0) for part in parts) for name in ("loss", *FIGURES.values())}


def _chosen_tokens(pairs: Sequence[Tokenized]) -> int:
    return sum(int(np.count_nonzero(pair.sides()[0].learned)) for pair in pairs)


class _PairValidator(Validator):
    _trainer: "PreferenceTrainer"

    def losses(self, model: Any) -> dict[str, float]:
        trainer, held_out = self._trainer, self._trainer.eval_dataset
        mean, at_once = _Mean(trainer, held_out), PAIRS_PER_RANK_AT_ONCE * self._context.world_size
        with trainer.likelihood.active():
            for start in range(0, len(held_out), at_once):
                indices = np.arange(start, min(start + at_once, len(held_out)))
                for pairs in trainer.micro_batches(held_out, indices, self.micro_batch)[0]:
                    mean.share_of(model, pairs)
        return {f"eval_{name}": value for name, value in mean.of_all_ranks().items()}


class PreferenceTrainer(RunTrainer):
    """A `RunTrainer` whose examples are preference pairs."""

    validator_class = _PairValidator

    def __init__(self, *args: Any, loss: Loss, packed: bool, **options: Any) -> None:
        super().__init__(*args, packed=packed, **options)
        self.loss, self.reference = loss, Reference(self, loss) if isinstance(loss, Dpo) else None
        # The router's loss would be taken for a part of the log-probabilities.
        self.likelihood = Likelihood(self.model, self.args.device, packed=packed, with_router_loss=False)
        if PreferenceSpec.of(self.spec).disable_dropout:
            disable_dropout_in_model(self.model)

    def before_steps(self) -> None:
        if self.reference:
            self.reference.fill()
        super().before_steps()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self._mean = _Mean(self, [self.train_dataset[index] for index in inputs["step"]])
        loss = super().training_step(model, inputs)
        self.step_figures = {name: value for name, value in self._mean.of_all_ranks().items() if name != "loss"}
        return loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        # Multiply by the number of ranks, because their gradients are averaged.
        return self._mean.share_of(model, inputs["examples"].members).to(self.args.device) * self.context.world_size

    def operations_of(self, batch: list[Tokenized]) -> float:
        return super().operations_of(in_row_order(batch))
