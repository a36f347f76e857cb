"""Compute the reference model's log-probabilities for DPO once, and keep them in the run's folder.

The reference is the model that the run starts from. So it is scored before the first step, and no second model is held.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchyard.data_tools.tokenizing import Tokenized, TokenizedDataset
from batchyard.runs import files
from batchyard.spec.errors import RunError
from batchyard.training.preference.losses import Dpo
from batchyard.training.preference.scoring import PAIRS_PER_RANK_AT_ONCE, score
from batchyard.training.run_trainer import RunTrainer


class Reference:
    def __init__(self, trainer: RunTrainer, loss: Dpo) -> None:
        self._trainer, self._context, self._loss = trainer, trainer.context, loss
        self._file = self._context.run_dir / "reference.jsonl"
        self._known: dict[str, list[float]] = {}

    def of(self, pairs: Sequence[Tokenized]) -> torch.Tensor:
        return torch.tensor([self._known[_key(pair)] for pair in pairs])

    def fill(self) -> None:
        """Read what earlier attempts have scored, and score the rest. All ranks call this together."""
        trainer, context = self._trainer, self._context
        rows = context.peers.gather(self._whole_rows() if context.rank == 0 else [])[0]
        self._known = {key: values for row in rows for key, values in row["pairs"].items()}
        done = {row["part"]: row["done"] for row in rows}
        for part, (dataset, indices) in self._needed().items():
            if done.get(part, 0) < len(indices) and trainer.state.global_step:
                raise RunError(
                    f"{self._file} is gone or incomplete, and the model is no longer the reference. "
                    "Put it back, or start anew with fresh=true."
                )
            at_once = PAIRS_PER_RANK_AT_ONCE * context.world_size
            for start in range(done.get(part, 0), len(indices), at_once):
                context.stop_if_asked()
                context.begin("scoring the reference model")
                found = self._scored(dataset, indices[start : start + at_once])
                self._known |= found
                if context.rank == 0:
                    row = {"part": part, "done": min(start + at_once, len(indices)), "pairs": found}
                    files.append_json_lines(self._file, [row])

    def _whole_rows(self) -> list[dict[str, Any]]:
        """Read the file, and drop a last line that a kill cut short, which would hide those that follow it."""
        rows = files.read_json_lines(self._file)
        files.write_text(self._file, files.as_json_lines(rows))
        return rows

    def _needed(self) -> dict[str, tuple[TokenizedDataset, np.ndarray]]:
        """Return the pairs to score: the training pairs that the run's steps reach, and the held-out pairs."""
        trainer = self._trainer
        steps = zip(trainer.get_train_dataloader(), range(trainer.state.max_steps), strict=False)
        needed = {"train": (trainer.train_dataset, np.concatenate([inputs["step"] for inputs, _ in steps]))}
        held_out = trainer.eval_dataset
        return needed | ({"held-out": (held_out, np.arange(len(held_out)))} if held_out else {})

    def _scored(self, dataset: TokenizedDataset, indices: np.ndarray) -> dict[str, list[float]]:
        trainer, found = self._trainer, dict[str, list[float]]()
        with trainer.validator.without_gradients() as model, trainer.likelihood.active():
            for pairs in trainer.micro_batches(dataset, indices, trainer.validator.micro_batch)[0]:
                replies = score(trainer.likelihood, model, pairs)
                if pairs:
                    found |= zip(map(_key, pairs), self._loss.reference_of(replies).tolist(), strict=True)
        return {key: values for own in self._context.peers.gather(found) for key, values in own.items()}


def _key(pair: Tokenized) -> str:
    return hashlib.blake2b(pair.ids.tobytes() + pair.learned.tobytes(), digest_size=8).hexdigest()
