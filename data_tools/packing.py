"""Lay out a padding-free batch: one row of tokens, which holds a prefix that examples share only once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchyard.data_tools.tokenizing import Tokenized

# Sharing less saves nothing, and costs attention its plain causal kernel.
_LEAST_SHARED = 4


@dataclass(frozen=True)
class Row:
    ids: np.ndarray
    positions: np.ndarray
    # For each example, the row index of each of its input tokens, and how many of those it shares with the one before.
    paths: list[np.ndarray]
    shared: list[int]
    # The row indices whose outputs are needed, example by example, and the tokens that they should predict.
    predicting: np.ndarray
    labels: np.ndarray


def shared_length(earlier: np.ndarray, later: np.ndarray) -> int:
    """Return how many inputs `later` can share with `earlier`. A last token is no input, and one stays unshared."""
    length = min(len(earlier) - 1, len(later) - 2)
    differs = earlier[:length] != later[:length]
    length = int(differs.argmax()) if differs.any() else length
    return length if length >= _LEAST_SHARED else 0


def pack(examples: Sequence[Tokenized]) -> Row:
    """Pack examples into one row. Each shares a prefix with the one before, so sort them by their tokens first."""
    ids, positions, predicting, labels = [], [], [], []
    paths, shared, size = [np.empty(0, np.int64)], [], 0
    for index, example in enumerate(examples):
        taken = shared_length(examples[index - 1].ids, example.ids) if index else 0
        own = np.arange(taken, len(example.ids) - 1)
        paths.append(np.concatenate([paths[-1][:taken], own - taken + size]))
        shared.append(taken)
        size += len(own)
        ids.append(example.ids[own])
        positions.append(own)
        predicting.append(paths[-1][example.learned[1:]])
        labels.append(example.ids[example.learned])
    joined = [np.concatenate(parts).astype(np.int64) for parts in (ids, positions, predicting, labels)]
    return Row(joined[0], joined[1], paths[1:], shared, joined[2], joined[3])
