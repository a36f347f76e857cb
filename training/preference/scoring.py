"""Run a model on preference pairs, with each pair's prompt computed once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchyard.data_tools.tokenizing import Tokenized
from batchyard.models.likelihood import Likelihood
from batchyard.training.preference.losses import Replies

PAIRS_PER_RANK_AT_ONCE = 128


def in_row_order(pairs: Sequence[Tokenized]) -> list[Tokenized]:
    """List both sides of each pair next to each other, so that a padding-free batch holds their prompt once."""
    return [side for pair in pairs for side in pair.sides()]


def score(likelihood: Likelihood, model: Any, pairs: Sequence[Tokenized]) -> Replies:
    """Return the log-probability of each token of these pairs' replies.

    The result is on the CPU, since TRL reads a dozen metrics from it and would wait for a GPU at each.
    """
    sides = in_row_order(pairs)
    counts = torch.tensor([np.count_nonzero(side.learned) for side in sides], dtype=torch.int64)
    mask = torch.arange(int(counts.max()) if sides else 0) < counts[:, None]
    log_probs = torch.zeros(mask.shape).masked_scatter(mask, -likelihood.losses(model, sides).cpu())
    return Replies(*(torch.cat([rows[::2], rows[1::2]]) for rows in (log_probs, mask)))
