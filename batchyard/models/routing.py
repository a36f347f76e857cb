"""The loss that keeps a mixture's experts evenly used."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from batchyard.data_tools.tokenizing import Tokenized


@dataclass(frozen=True)
class RouterLoss:
    """Transformers' load-balancing loss, taken over each example alone.

    Over a micro-batch, as Transformers takes it, it would depend on how a step is split between ranks.
    """

    coefficient: float
    balance: Callable[[tuple[torch.Tensor, ...]], torch.Tensor]

    @classmethod
    def of(cls, model: Any) -> "RouterLoss | None":
        """Return None for a model that has no router, or whose config turns its loss off."""
        model = getattr(model, "get_base_model", lambda: model)()
        config = model.config.get_text_config()
        balance = getattr(inspect.getmodule(model), "load_balancing_loss_func", None)
        experts = getattr(model, "num_experts", None) or getattr(config, "num_experts", None)
        chosen = getattr(model, "num_experts_per_tok", None) or getattr(config, "num_experts_per_tok", None)
        coefficient = getattr(model, "router_aux_loss_coef", None) or getattr(config, "router_aux_loss_coef", None)
        if not (balance and experts and chosen and coefficient):
            return None
        return cls(coefficient, functools.partial(balance, num_experts=experts, top_k=chosen))

    def by_token(self, router_logits: Sequence[torch.Tensor], examples: Sequence[Tokenized]) -> torch.Tensor:
        """Return its example's router loss for each token in the loss, from the logits of a right-padded batch."""
        rows = torch.cat([layer.reshape(len(examples), -1, 1, layer.shape[-1]) for layer in router_logits], 2)
        losses = [
            self.balance((row[: len(example.ids) - 1].flatten(0, 1),)).expand(int(example.learned.sum()))
            for row, example in zip(rows, examples, strict=True)
        ]
        return self.coefficient * torch.cat(losses)
