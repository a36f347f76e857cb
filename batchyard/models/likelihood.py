"""Compute per-token losses under a model, by the cheapest exact means that its architecture allows."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from batchyard.data_tools.packing import pack
from batchyard.data_tools.tokenizing import Tokenized
from batchyard.models import attention
from batchyard.models.attention import to_device
from batchyard.models.memory import LOSS_CHUNK
from batchyard.models.routing import RouterLoss

# A rank with nothing to do must still go through the model, since ZeRO communicates there.
_STAND_IN = Tokenized(np.zeros(2, np.int32), np.array([False, True]))
# Logits are processed this many at a time: what a CPU's cache holds, and what keeps a GPU busy.
_CHUNK = {"cpu": 1 << 19, "cuda": LOSS_CHUNK}


class Likelihood:
    def __init__(self, model: Any, device: torch.device, *, packed: bool, with_router_loss: bool = True) -> None:
        self._model, self._device, self.packed = model, device, packed
        self._router_loss = RouterLoss.of(model) if with_router_loss else None

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Return the context to run the model in. It must cover the backward pass, which may recompute layers."""
        return attention.by_layout(self._model) if self.packed else contextlib.nullcontext()

    def losses(self, model: Any, examples: Sequence[Tokenized], smoothing: float = 0.0) -> torch.Tensor:
        """Return the fp32 loss of each token in the loss, example by example. `model` may be wrapped, as by DDP."""
        batch, balancing = examples or [_STAND_IN], None
        if self.packed:
            logits, labels = self.packed_logits(model, batch)
        else:
            logits, labels, balancing = self.padded_logits(model, batch)
        losses = _CrossEntropy.apply(logits, to_device(labels, self._device), smoothing)
        losses = losses if balancing is None else losses + balancing
        return losses if examples else losses[:0]

    def packed_logits(self, model: Any, examples: Sequence[Tokenized]) -> tuple[torch.Tensor, np.ndarray]:
        row = pack(examples)
        output = model(
            input_ids=to_device(row.ids[None], self._device),
            position_ids=to_device(row.positions[None], self._device),
            layout=attention.RowLayout(row, self._device),
            logits_to_keep=to_device(row.predicting, self._device),
            use_cache=False,
        )
        return output.logits.squeeze(0), row.labels

    def padded_logits(self, model: Any, examples: Sequence[Tokenized]) -> tuple[torch.Tensor, np.ndarray, Any]:
        """Return the logits, their labels, and in training a mixture's router loss or else None.

        Padding is on the right, where no earlier token can see it, so no mask is needed.
        """
        shape = (len(examples), max(len(example.ids) for example in examples))
        ids, learned = np.zeros(shape, np.int64), np.zeros(shape, bool)
        for index, example in enumerate(examples):
            ids[index, : len(example.ids)], learned[index, : len(example.ids)] = example
        router = self._router_loss if self._model.training else None
        asked = {"output_router_logits": True} if router else {}
        output = model(input_ids=to_device(ids[:, :-1].copy(), self._device), use_cache=False, **asked)
        balancing = router.by_token(output.router_logits, examples) if router and output.router_logits else None
        predicting = to_device(np.flatnonzero(learned[:, 1:]), self._device)
        return output.logits.flatten(0, 1).index_select(0, predicting), ids[learned], balancing


class _CrossEntropy(torch.autograd.Function):
    """Cross-entropy that writes its gradient over the logits. PyTorch's holds three more fp32 arrays that size."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, labels: torch.Tensor, smoothing: float) -> torch.Tensor:
        rows = max(1, _CHUNK[logits.device.type] // logits.shape[1])
        # Not through save_for_backward, which would refuse the write.
        context.logits, context.rest = logits.detach(), (labels, smoothing, rows)
        return torch.cat(
            [
                functional.cross_entropy(chunk.float(), label, reduction="none", label_smoothing=smoothing)
                for chunk, label in zip(logits.split(rows), labels.split(rows), strict=True)
            ]
        )

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logits, (labels, smoothing, rows) = context.logits.data, context.rest
        del context.logits
        columns = (values[:, None].split(rows) for values in (labels, weights))
        for chunk, label, weight in zip(logits.split(rows), *columns, strict=True):
            gradient = chunk.softmax(1, torch.float32)
            gradient.scatter_add_(1, label, torch.full_like(weight, smoothing - 1))
            if smoothing:
                gradient.sub_(smoothing / logits.shape[1])
            torch.mul(gradient, weight, out=chunk)
        return logits, None, None
