"""Choose each step's examples, and split them between ranks and micro-batches.

Only `steps_of_epoch` affects what the model learns, and it does not depend on ranks or micro-batches.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchyard.data_tools.packing import shared_length
from batchyard.data_tools.tokenizing import Tokenized, TokenizedDataset

# Attention keeps a shared token's keys and values for each example: about this share of a token's memory.
_KEPT_OF_SHARED = 0.1
_GROUP_SIZE = 8


@dataclass(frozen=True)
class MicroBatch:
    """The size limit of one forward pass. An example that is longer still goes through, alone."""

    tokens: int | None = None
    examples: int | None = None
    packed: bool = True
    # The output head's work for a token in the loss, as a share of the layers' work for any token.
    head_share: float = 0.0


def steps_of_epoch(examples: int, global_batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Return the indices of each step's examples in one epoch. A short last step is kept."""
    order = _order(examples, seed, epoch)
    return [order[start : start + global_batch_size] for start in range(0, examples, global_batch_size)]


def steps_for_tokens(dataset: TokenizedDataset, global_batch_size: int, seed: int, tokens: int) -> int:
    """Return how many steps it takes to train on at least `tokens` tokens."""
    lengths = dataset.lengths(np.arange(len(dataset)))
    epochs, left = divmod(tokens - 1, int(lengths.sum()))
    so_far = np.cumsum(lengths[_order(len(dataset), seed, epochs)])
    last_example = int(np.searchsorted(so_far, left + 1))
    return epochs * math.ceil(len(dataset) / global_batch_size) + last_example // global_batch_size + 1


def _order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState, because NumPy keeps its stream the same in every release.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def share_of_step(
    dataset: TokenizedDataset, step: np.ndarray, limit: MicroBatch, rank: int, ranks: int
) -> list[Tokenized]:
    """Read one rank's examples of a step.

    The step is first divided by length between groups of ranks, so that each rank reads and balances only its group's.
    """
    groups = math.ceil(ranks / _GROUP_SIZE)
    if groups > 1:
        # Assign the examples from the longest down, in snake order: ranks 0, 1, 2, 2, 1, 0 and so on.
        turn = np.arange(len(step)) % (2 * ranks)
        owners = np.minimum(turn, 2 * ranks - 1 - turn)
        step = step[np.argsort(-dataset.lengths(step), kind="stable")][owners % groups == rank % groups]
    members = range(rank % groups, ranks, groups)
    return _share([dataset[index] for index in step], limit, members.index(rank), len(members))


def count_micro_batches(share: Sequence[Tokenized], limit: MicroBatch) -> int:
    return len(_split(share, limit, limit.tokens))


def into_micro_batches(share: Sequence[Tokenized], limit: MicroBatch, count: int) -> list[list[Tokenized]]:
    """Split a rank's examples evenly into `count` micro-batches, of which some may be empty.

    All ranks must run as many as the rank that needs the most, since ZeRO communicates in each.
    """
    low, high = 0, limit.tokens or sum(len(example.ids) for example in share) ** 2
    while count > 1 and high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_split(share, limit, middle)) <= count else (middle, high)
    batches = _split(share, limit, high)
    return batches + [[] for _ in range(count - len(batches))]


def _share(examples: Sequence[Tokenized], limit: MicroBatch, rank: int, ranks: int) -> list[Tokenized]:
    # Neighbours then share the longest prefixes, or else need the least padding.
    ordered = sorted(examples, key=lambda example: example.ids.tobytes() if limit.packed else len(example.ids))
    return [ordered[index] for index in sorted(_balance(_work(ordered, limit), ranks)[rank])]


def _work(ordered: Sequence[Tokenized], limit: MicroBatch) -> list[float]:
    """Estimate the work that each example adds to a rank, which computes a common prefix only once."""
    shared = [shared_length(one.ids, other.ids) if limit.packed else 0 for one, other in itertools.pairwise(ordered)]
    usual = sorted(shared)[len(shared) // 2] if shared else 0
    return [
        len(example.ids) - min(usual, max(before, after)) + limit.head_share * np.count_nonzero(example.learned)
        for example, before, after in zip(ordered, [0, *shared], [*shared, 0], strict=False)
    ]


def _balance(work: Sequence[float], ranks: int) -> list[list[int]]:
    """Return the indices of each rank's examples, so that all ranks have about the same work.

    The largest go first, each to the idlest rank. Then the busiest rank swaps with the idlest while that helps.
    """
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    heap = [(0.0, rank) for rank in range(ranks)]
    for index in sorted(range(len(work)), key=lambda index: -work[index]):
        load, rank = heap[0]
        assigned[rank].append(index)
        heapq.heapreplace(heap, (load + work[index], rank))
    sizes, loads = np.array(work), [load for load, _ in sorted(heap, key=lambda entry: entry[1])]
    for _ in range(2 * ranks):
        busy, idle = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[busy] - loads[idle]
        if gap < 0.005 * loads[busy] or not assigned[idle]:
            break
        moved = sizes[assigned[busy]][:, None] - sizes[assigned[idle]]
        give, take = np.unravel_index(np.abs(moved - gap / 2).argmin(), moved.shape)
        if not 0 < moved[give, take] < gap:
            break
        assigned[busy][give], assigned[idle][take] = assigned[idle][take], assigned[busy][give]
        loads[busy], loads[idle] = loads[busy] - moved[give, take], loads[idle] + moved[give, take]
    return assigned


def _split(share: Sequence[Tokenized], limit: MicroBatch, tokens: int | None) -> list[list[Tokenized]]:
    batches: list[list[Tokenized]] = []
    size = 0.0
    for example in share:
        length, last = len(example.ids) - 1, batches[-1] if batches else None
        if last and limit.packed:
            size += length - (1 - _KEPT_OF_SHARED) * shared_length(last[-1].ids, example.ids)
        elif last:
            size = length * (len(last) + 1)
        if not last or len(last) == limit.examples or (tokens and size > tokens):
            batches.append([])
            size = length
        batches[-1].append(example)
    return batches
