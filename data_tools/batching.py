"""Which examples make each step, and how they are dealt to ranks.

Only `steps_of_epoch` decides what is learned, and it knows nothing of ranks or micro-batches.
"""

import math
from collections.abc import Sequence

import numpy as np

from batchyard.data_tools.tokenizing import Tokenized

IGNORED_LABEL = -100


def steps_of_epoch(examples: int, global_batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Indices of each step's examples. A short last step is kept."""
    # RandomState, because NumPy keeps its stream the same in every release.
    order = np.random.RandomState([seed, epoch]).permutation(examples)
    return [order[start : start + global_batch_size] for start in range(0, examples, global_batch_size)]


def deal(examples: Sequence[Tokenized], micro_batch: int, rank: int, ranks: int) -> list[list[Tokenized]]:
    """One rank's micro-batches. All ranks get equally many, since ZeRO communicates in each; some may be empty."""
    rounds = math.ceil(len(examples) / (micro_batch * ranks))
    # Neighbours in length need little padding, and taking turns gives each rank about as many tokens.
    share = sorted(examples, key=lambda example: -len(example.ids))[rank::ranks]
    return [[share[index] for index in part] for part in np.array_split(np.arange(len(share)), rounds)]


def pad(examples: Sequence[Tokenized], pad_id: int) -> dict[str, np.ndarray]:
    """Padded on the right, where causal attention cannot see it, so no mask is needed. Labels are already shifted."""
    shape = (max(len(examples), 1), max((len(example.ids) - 1 for example in examples), default=1))
    input_ids, labels = np.full(shape, pad_id, np.int64), np.full(shape, IGNORED_LABEL, np.int64)
    for row, (ids, learned_from) in enumerate(examples):
        input_ids[row, : len(ids) - 1] = ids[:-1]
        labels[row, learned_from - 1 : len(ids) - 1] = ids[learned_from:]
    return {"input_ids": input_ids, "labels": labels}
