"""Decide which examples are held out, by their content, so that none of their sentences is trained on."""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from batchyard.data_tools.examples import Example
from batchyard.data_tools.sentences import Identifying, SentenceSearch, TaskOf, parts_of

# Up to this many examples, exactly the validation share is held out.
LOOK_AHEAD = 10_000
_KEYS = 1 << 64
# A sentence with more translations than this is held out last, as it would crowd out all others.
_MANY_TRANSLATIONS = 20


def key_of(example: Example) -> int:
    """Hash an example, alike in either direction. There is no seed, so all runs hold out the same examples."""
    if example.rejected:
        return _hash(f"{key_of(example._replace(rejected=None))} {key_of(example.rejected)}")
    if example.messages:
        return _hash(repr(example.messages) + example.details)
    source, target = example.source, example.target
    return _hash(f"{source}\0{target}" if source < target else f"{target}\0{source}")


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class SentenceSplit:
    """Chooses a share of a corpus to hold out, and finds the other examples that share a sentence with those."""

    def __init__(
        self, examples: Iterator[Example], share: float, validation: Sequence[Example], task_of: TaskOf
    ) -> None:
        first = list(itertools.islice(examples, LOOK_AHEAD + 1))
        self._task_of, self._identifying = task_of, Identifying(task_of, (*first, *validation))
        self._keys = set[int]()
        if share and len(first) > LOOK_AHEAD:
            texts = self._texts_of(self._by_chance(first, self._learning_labels(examples), share))
        elif share:
            texts = self._texts_of(self._exactly(first, share))
        else:
            if any(map(self._identifying.has_replies, validation)):
                collections.deque(self._learning_labels(examples), maxlen=0)
            # Not the sentences of prompts or documents, since most training examples may share a stock one.
            paragraphs = self._texts_of(one for one in validation if task_of(one) == "translation")
            texts = itertools.chain(self._texts_of(validation), *map(parts_of, paragraphs))
        self._search = SentenceSearch(texts)

    def holds_out(self, key: int) -> bool:
        return key in self._keys

    def gives_away(self, example: Example) -> bool:
        return bool(self._search.found_in(example, self._task_of(example)))

    def _learning_labels(self, examples: Iterator[Example]) -> Iterator[Example]:
        """Yield the examples, each after the labels among its neighbours are known. Later sources have their own."""
        while block := list(itertools.islice(examples, LOOK_AHEAD)):
            self._identifying.learn(block)
            yield from block

    def _texts_of(self, chosen: Iterable[Example]) -> Iterator[str]:
        for example in chosen:
            self._keys.add(key_of(example))
            yield from self._identifying(example)

    def _by_chance(self, first: list[Example], rest: Iterator[Example], share: float) -> Iterator[Example]:
        """Choose by a hash of the source, so that its translations stay together."""

        def drawn(example: Example) -> int:
            return _hash(text) if (text := self._identifying.first(example)) else key_of(example)

        highest = max(min(map(drawn, first)), int(share * _KEYS))
        return (example for example in itertools.chain(first, rest) if drawn(example) <= highest)

    def _exactly(self, examples: list[Example], share: float) -> list[Example]:
        """Choose examples together with those that share their sentences, which could not be trained on anyway."""
        by_key = {key_of(example): example for example in examples}
        texts = {key: self._identifying(by_key[key]) for key in sorted(by_key)}
        sharers: dict[str, list[int]] = {}
        for key, own in texts.items():
            for text in set(own):
                sharers.setdefault(text, []).append(key)

        def with_sharers_up_to(most: int) -> set[int]:
            return {key for key, own in texts.items() if all(len(sharers[text]) <= most for text in own)}

        wanted, half = max(1, round(share * len(by_key))), max(1, len(by_key) // 2)
        if len(pool := with_sharers_up_to(min(half, _MANY_TRANSLATIONS))) < wanted:
            pool = with_sharers_up_to(half)
        chosen = list[int]()
        for seed in sorted(pool):
            group = [seed]
            for key in group:
                if key in pool and len(chosen) < wanted:
                    pool.remove(key)
                    chosen.append(key)
                    group += [other for text in sorted(texts[key]) for other in sharers.pop(text, ())]
        return [by_key[key] for key in chosen]


class Format1Split:
    """The split of format 1, by a hash of the whole pair. Its runs resume and are checked with it."""

    def __init__(
        self, examples: Iterator[Example], share: float, validation: Sequence[Example], task_of: TaskOf
    ) -> None:
        first = list(itertools.islice(examples, LOOK_AHEAD + 1 if share else 0))
        keys, self._highest = sorted(set(map(key_of, first))), -1
        if len(first) > LOOK_AHEAD:
            self._highest = max(keys[0], int(share * _KEYS))
        elif first:
            self._highest = keys[max(1, round(share * len(keys))) - 1]

    def holds_out(self, key: int) -> bool:
        return key <= self._highest

    def gives_away(self, example: Example) -> bool:
        return False
