"""Perplexity and bits per byte on running text."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from batchyard.data_tools.examples import Example
from batchyard.data_tools.tokenizing import Encoder
from batchyard.evaluation.sharding import run_sharded
from batchyard.models.attention import why_unsuited
from batchyard.models.likelihood import Likelihood
from batchyard.runs.context import Context

# The most tokens in one forward pass, which holds the logits of all of them.
_PASS_TOKENS = {"cpu": 1024, "cuda": 4096}
_RESAMPLES, _SEED = 1000, 12345


def measure(model: Any, encoder: Encoder, documents: Iterable[Example], context: Context) -> list[dict[str, Any]]:
    """Return a row for each test set, with its name, size, perplexity and bits per byte."""
    sizes = Counter[str]()

    def counted() -> Iterator[Example]:
        for document in documents:
            # The end token stands for the line break after a document.
            sizes[document.origin] += len(document.target.encode()) + 1
            yield document

    origins, blocks = zip(*((example.origin, block) for example, block in encoder.encode(counted())), strict=True)
    likelihood = Likelihood(model, model.device, packed=not why_unsuited(model))
    size = max(1, _PASS_TOKENS[model.device.type] // max(len(block.ids) for block in blocks))

    def losses(indices: list[int]) -> Iterator[tuple[int, float]]:
        for start in range(0, len(indices), size):
            batch = [blocks[index] for index in indices[start : start + size]]
            with torch.no_grad(), likelihood.active():
                parts = likelihood.losses(model, batch).double().split([int(block.learned.sum()) for block in batch])
            yield from zip(indices[start:], (part.sum().item() for part in parts), strict=False)

    sets = {name: [index for index, origin in enumerate(origins) if origin == name] for name in sizes}
    nats = run_sharded(list(sets.values()), size, losses, context)
    return [
        {"name": name}
        | _scores(
            np.array([nats[i] for i in members]), np.array([blocks[i].learned.sum() for i in members]), sizes[name]
        )
        for name, members in sets.items()
    ]


def _scores(nats: np.ndarray, tokens: np.ndarray, size_bytes: int) -> dict[str, Any]:
    """Compute perplexity and bits per byte from each block's summed loss and number of tokens.

    With more than one block, 95% intervals are added by resampling the blocks.
    """
    per_token = {"": nats.sum() / tokens.sum()}
    if len(nats) > 1:
        random = np.random.RandomState(_SEED)
        draws = (random.randint(len(nats), size=len(nats)) for _ in range(_RESAMPLES))
        low, high = np.percentile([nats[draw].sum() / tokens[draw].sum() for draw in draws], [2.5, 97.5])
        per_token |= {"_low": low, "_high": high}
    scores: dict[str, Any] = {"tokens": int(tokens.sum()), "bytes": size_bytes}
    for suffix, loss in per_token.items():
        bits = float(loss * tokens.sum() / math.log(2))
        scores |= {f"perplexity{suffix}": float(np.exp(loss)), f"bits_per_byte{suffix}": bits / size_bytes}
    return scores
