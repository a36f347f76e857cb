"""Find held-out and test sentences in training examples, whatever their side, letter case and spacing."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from batchyard.data_tools.examples import Example

# In characters. A shorter text turns up inside others by chance.
_SHORTEST_INSIDE = 20
# Searching inside texts takes most of a kilobyte for each, so further ones are only compared with whole texts.
_MOST_INSIDE = 200_000
_SENTENCE_END = re.compile(r"[.!?…。！？](?:[\"'”“»«)]? |(?<=[。！？])(?=.))")

TaskOf = Callable[[Example], str]


def plain(text: str) -> str:
    """Normalize a text for comparison: its Unicode form, letter case and spacing."""
    text = unicodedata.normalize("NFC", text.strip()).casefold()
    # Splitting takes longer than all the rest, and few texts need it.
    return text if text.isprintable() and "  " not in text else " ".join(text.split())


def parts_of(text: str) -> list[str]:
    """Split a normalized paragraph into its longer sentences. A text with under three has no parts."""
    bounds = itertools.pairwise([0, *(end.end() for end in _SENTENCE_END.finditer(text)), len(text)])
    parts = [part for start, end in bounds if len(part := text[start:end].strip()) >= _SHORTEST_INSIDE]
    return parts if len(parts) >= 3 else []


def prompt_of(example: Example) -> str:
    """Return an example's source, or all that the user says in a conversation."""
    return " ".join(text for role, text in example.messages if role == "user") if example.messages else example.source


class Identifying:
    """Finds the normalized texts that identify an example: a pair's sides, a document, or a prompt and its replies.

    A label or a stock reply is right for many prompts, so it identifies none. `sample` shows which those are.
    """

    def __init__(self, task_of: TaskOf, sample: Iterable[Example]) -> None:
        self._task_of, self._stock = task_of, set[str]()
        self.learn(sample)

    def learn(self, sample: Iterable[Example]) -> None:
        """Note the labels and stock replies of a further sample."""
        distinct = {tuple(self._exchange(example)) for example in sample if self.has_replies(example)}
        prompts = Counter(texts[0] for texts in distinct)
        replies = Counter(reply for texts in distinct for reply in set(texts[1:]))
        self._stock |= {text for text, count in prompts.items() if count > max(3, len(distinct) / 2)}
        self._stock |= {text for text, count in replies.items() if count > 3}

    def __call__(self, example: Example) -> list[str]:
        if not self.has_replies(example):
            # A held-out preference pair is scored against its reference, which is the other direction's source.
            return [plain(text) for text in (example.source, example.target, example.reference) if text.strip()]
        prompt, *replies = self._exchange(example)
        texts = (prompt, *(reply for reply in replies if len(reply) >= _SHORTEST_INSIDE))
        return [text for text in texts if text and text not in self._stock]

    def first(self, example: Example) -> str | None:
        """Return the first identifying text, without working out the others where that is possible."""
        if self.has_replies(example):
            return next(iter(self(example)), None)
        return plain(example.source or example.target)

    def has_replies(self, example: Example) -> bool:
        return self._task_of(example) in ("completion", "chat")

    @staticmethod
    def _exchange(example: Example) -> list[str]:
        replies = [text for role, text in example.messages if role == "assistant"] or [example.target]
        return [plain(text) for text in (prompt_of(example), *replies)]


class SentenceSearch:
    """Searches examples for normalized texts, as a whole side or turn and inside a longer one."""

    def __init__(self, texts: Iterable[str]) -> None:
        import ahocorasick

        # By hash, since what is held out of a large corpus may be gigabytes.
        self._numbers: dict[int, int] = {}
        lengths_by_opening: dict[str, set[int]] = {}
        for number, text in enumerate(texts):
            self._numbers[hash(text)] = number
            if len(text) >= _SHORTEST_INSIDE and number < _MOST_INSIDE:
                lengths_by_opening.setdefault(text[:_SHORTEST_INSIDE], set()).add(len(text))
        self._openings = ahocorasick.Automaton()
        for opening, lengths in lengths_by_opening.items():
            self._openings.add_word(opening, tuple(sorted(lengths)))
        self._openings.make_automaton()

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def found_in(self, example: Example, task: str) -> list[int]:
        """Return the indices of the texts that occur in this example."""
        if not self._numbers:
            return []
        found = []
        texts: Sequence[str] = example[:2]
        if example.messages:
            texts = [prompt_of(example), *(text for _, text in example.messages)]
        if example.rejected:
            texts = [*texts, example.rejected.target]
        for text in map(plain, texts):
            if (number := self._numbers.get(hash(text))) is not None:
                found.append(number)
            # "I think that Tom is at home." is another sentence than "Tom is at home.", with another translation.
            if len(self._openings) and (task != "translation" or _SENTENCE_END.search(text)):
                found += self._inside(text)
        return found

    def _inside(self, text: str) -> Iterable[int]:
        for last, lengths in self._openings.iter(text):
            start = last + 1 - _SHORTEST_INSIDE
            for length in lengths:
                if (end := start + length) > len(text):
                    break
                number = self._numbers.get(hash(text[start:end]))
                if number is not None and not _splits_a_word(text, start) and not _splits_a_word(text, end):
                    yield number


def _splits_a_word(text: str, position: int) -> bool:
    return 0 < position < len(text) and text[position - 1 : position + 1].isalnum()
