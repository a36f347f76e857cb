"""Greedy decoding with continuous batching: a finished sentence frees its slot, and a common prefix is run once."""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from batchyard.models.attention import Settings, by_layout, causal_mask, padded_attention, to_device
from batchyard.models.graphs import Graphs, can_capture

# New prompts come in once this share of the slots is free, since their prefill holds up all other sentences.
_REFILL_AT = 0.125
# A graph has one shape, so its passes read a multiple of this many keys.
_KEYS_IN_STEPS_OF = 128


@dataclass
class _Sentence:
    index: int
    prompt: list[int]
    generated: list[int] = field(default_factory=list)


class _Slots:
    """The KV cache, with a slot for each sentence. It is also the attention layout of a pass over adjacent slots."""

    def __init__(self, model: Any, slots: int, capacity: int, *, graphs: bool) -> None:
        self._model, self._device, self._shape = model, model.device, (slots, capacity)
        # By layer, as (keys or values, slot, head, position, width).
        self._caches: dict[int, torch.Tensor] = {}
        self._graphs = Graphs() if graphs and can_capture(model) else None
        # Each slot's token and position, where a graph reads them.
        self._latest = torch.zeros(2, slots, dtype=torch.int64, device=self._device)

    def feed(self, first_slot: int, tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> torch.Tensor:
        """Add tokens to each of these slots, and return the logits that follow them."""
        counts = np.array([len(part) for part in tokens])[:, None]
        offsets, ends = np.arange(counts.max()), counts.cumsum()
        is_own, grid = offsets < counts, np.array(starts)[:, None] + np.minimum(offsets, counts - 1)
        self._slots, self._keys = slice(first_slot, first_slot + len(tokens)), int(grid.max()) + 1
        arrays = (
            np.concatenate(tokens)[None],
            grid,
            grid[is_own],
            first_slot + is_own.nonzero()[0],
            np.minimum(ends[:, None] - counts + offsets, ends[:, None] - 1),
            np.flatnonzero(is_own),
            ends - 1,
        )
        ids, self._grid, self._positions, self._owners, self._spread, self._own, last = (
            to_device(array, self._device) for array in arrays
        )
        return self._forward(ids, last)

    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
        """Add one token to each of the first slots, and return the logits that follow."""
        if not (self._graphs and self._graphs.work):
            return self.feed(0, [[token] for token in tokens], positions)
        slots, capacity = self._shape
        # Idle slots repeat the last one's input. It lands past the prefix, where a new sentence writes before it reads.
        inputs = np.pad([tokens, positions], ((0, 0), (0, slots - len(tokens))), "edge")
        self._latest.copy_(torch.from_numpy(inputs), non_blocking=True)
        self._keys = min(capacity, (max(positions) // _KEYS_IN_STEPS_OF + 1) * _KEYS_IN_STEPS_OF)
        return self._graphs.run(self._keys, self._step_all)[: len(tokens)]

    def _step_all(self) -> torch.Tensor:
        ids, self._positions = self._latest
        self._slots, self._grid = slice(len(ids)), self._positions[:, None]
        self._owners = torch.arange(len(ids), device=self._device)
        return self._forward(ids[None], self._owners)

    def _forward(self, ids: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        self._masks: dict[int | None, torch.Tensor] = {}
        with torch.no_grad(), by_layout(self._model):
            inputs = {"input_ids": ids, "position_ids": self._positions[None], "logits_to_keep": last}
            return self._model(**inputs, layout=self, use_cache=False).logits[0]

    def attend(self, query: Any, key: Any, value: Any, settings: Settings) -> torch.Tensor:
        if settings.layer not in self._caches:
            slots, capacity = self._shape
            self._caches[settings.layer] = key.new_zeros(2, slots, key.shape[1], capacity, key.shape[2])
        keys, values = self._caches[settings.layer]
        keys[self._owners, :, self._positions], values[self._owners, :, self._positions] = key, value
        if settings.window not in self._masks:
            self._masks[settings.window] = causal_mask(self._grid, self._keys, settings.window, query.dtype)
        seen = (keys[self._slots, :, : self._keys], values[self._slots, :, : self._keys], self._masks[settings.window])
        if self._grid.shape[1] == 1:
            # Heads that share keys stand in as several queries of one head, so that the keys are read once.
            return padded_attention(query.unflatten(1, (key.shape[1], -1)), *seen, settings).flatten(1, 2)
        output = padded_attention(query[self._spread].transpose(1, 2), *seen, settings)
        return output.transpose(1, 2).flatten(0, 1)[self._own]

    def copy(self, source: int, targets: slice, positions: slice) -> None:
        for cache in self._caches.values():
            cache[:, targets, :, positions] = cache[:, source : source + 1, :, positions].clone()


def decode_greedily(
    model: Any,
    prompts: Mapping[int, list[int]],
    *,
    slots: int,
    max_new_tokens: Mapping[int, int],
    ends: Collection[int],
    never_first: Sequence[int],
    graphs: bool = False,
) -> Iterator[tuple[int, list[int]]]:
    """Yield each prompt's index and new tokens as soon as it is done. `graphs` allows CUDA graphs."""
    waiting = collections.deque(_Sentence(*entry) for entry in prompts.items())
    slots = min(slots, len(waiting))
    capacity = max(len(prompt) + max_new_tokens[index] for index, prompt in prompts.items())
    cache = _Slots(model, slots, capacity, graphs=graphs)
    columns = zip(*(prompt[:-1] for prompt in prompts.values()), strict=False)
    prefix = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    if prefix:
        cache.feed(0, [prefix], [0])
        cache.copy(0, slice(1, slots), slice(len(prefix)))

    active: list[_Sentence] = []
    while active or waiting:
        if waiting and (free := slots - len(active)) >= _REFILL_AT * slots:
            fed = [waiting.popleft() for _ in range(min(free, len(waiting)))]
            logits = cache.feed(len(active), [new.prompt[len(prefix) :] for new in fed], [len(prefix)] * len(fed))
            logits[:, never_first] = -torch.inf
            active += fed
        else:
            fed, starts = active, [len(old.prompt) + len(old.generated) - 1 for old in active]
            logits = cache.step([old.generated[-1] for old in active], starts)
        for sentence, token in zip(fed, logits.argmax(1).tolist(), strict=True):
            sentence.generated.append(token)
        for slot in reversed(range(len(active))):
            sentence = active[slot]
            if sentence.generated[-1] in ends or len(sentence.generated) == max_new_tokens[sentence.index]:
                # The last one fills the gap, so that the slots in use stay side by side.
                active[slot] = last = active[-1]
                active.pop()
                if last is not sentence:
                    own_positions = slice(len(prefix), len(last.prompt) + len(last.generated))
                    cache.copy(len(active), slice(slot, slot + 1), own_positions)
                yield sentence.index, sentence.generated
