"""Summarize a corpus, with as little reading as its size allows.

A small corpus is read and split as a run would. A medium one is read once, and its split is estimated from a sample. Of
a large one, only a sample is read.
"""

import dataclasses
import heapq
import itertools
import operator
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from batchyard.data_tools import waiting
from batchyard.data_tools.corpus import SPLIT_REASONS, Corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.sampling import Sample, Unsplit
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError

_MOST_SAMPLES, _SAMPLE_CHARACTERS = 200, 10_000
# Up to the first two limits, all examples are kept for counting tokens. Tokenizing them takes a few seconds.
_MOST_DRAWN, _MOST_DRAWN_BYTES, _LEAST_DRAWN = 20_000, 4_000_000, 20
_DRAWN_CHARACTERS, _MOST_LONGEST = 1_000_000, 10


@dataclass(frozen=True)
class Part:
    """One source's examples in an epoch, or those that are held out of it."""

    origin: str
    held_out: bool
    count: int
    bytes: int
    # The examples whose tokens are counted: all of them, or a random sample.
    drawn: tuple[Example, ...] = field(hash=False)
    # The few examples with the most bytes, except running text.
    longest: tuple[Example, ...] = field(hash=False)


class Summary(NamedTuple):
    # How many are trained or tested on, which excludes those held out.
    examples: int
    held_out: int
    # The longest example's size. Running text does not count, since it is cut into blocks.
    longest_bytes: int
    # The first example of each source and each shape of conversation.
    samples: tuple[Example, ...] = ()
    parts: tuple[Part, ...] = ()
    # How many are left out, for each reason.
    dropped: tuple[tuple[str, int], ...] = ()
    warnings: tuple[str, ...] = ()
    # What is known only from a sample.
    estimated: Literal["", "split", "all"] = ""

    @property
    def lacks_references(self) -> bool:
        """Whether the held-out examples are preference pairs with no reference to score a translation against."""
        drawn = [example for part in self.parts if part.held_out for example in part.drawn]
        return bool(drawn) and all(example.rejected and not example.reference for example in drawn)

    def as_json(self) -> dict[str, Any]:
        parts = [list(vars(part).values()) for part in self.parts]
        return self._asdict() | {"parts": parts}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Summary":
        def examples(rows: list[Any]) -> tuple[Example, ...]:
            return tuple(map(example, rows))

        def example(row: list[Any]) -> Example:
            found = Example(*row)
            return found._replace(messages=tuple(map(tuple, row[3])), rejected=found.rejected and example(row[7]))

        return cls(**values)._replace(
            samples=examples(values["samples"]),
            parts=tuple(Part(*row[:4], *map(examples, row[4:])) for row in values["parts"]),
            dropped=tuple(map(tuple, values["dropped"])),
            warnings=tuple(values["warnings"]),
        )


def survey(data: DataSpec, root: str, format_version: int, *, split: bool, large: bool) -> Summary:
    if not split:
        return _summarize(Corpus(data, root, split, format_version))
    sample = Sample(data, root, format_version, large=large)
    try:
        sampled = _summarize(sample)
    except RunError:
        if large or not sample.is_cut:
            raise
        # The start of a corpus may leave nothing to train on where the whole does.
        return _summarize(Corpus(data, root, split, format_version))
    if large:
        return _scaled_up(sampled, sample)
    if not sample.is_cut:
        return sampled
    whole = Unsplit(data, root, format_version)
    whole.equally_long = sample.equally_long
    return _with_split_of(sampled, sample, _summarize(whole))


class _Tally:
    """Counts examples, and keeps a random sample of them, which is all of them while they are few."""

    def __init__(self, share: float) -> None:
        self.count = self.bytes = self._drawn_bytes = self._long_from = 0
        # A heap of (size, example).
        self.longest: list[tuple[int, Example]] = []
        self.drawn: list[Example] = []
        self._share, self._rate, self._random = share, 1.0, random.Random(0).random

    def add(self, examples: Iterable[Example], samples: dict[Any, Example]) -> None:
        for example in examples:
            if example.messages or example.rejected or not self.count:
                _note_shape(example, samples)
                size = example.size
            else:
                # The same as `example.size`, in half the time.
                size = len((example.source + example.target).encode())
            if size > self._long_from and example.source:
                self._keep_long(size, _shortened(example, _DRAWN_CHARACTERS))
            self.count += 1
            self.bytes += size
            if self._random() < self._rate:
                self._draw(_shortened(example, _DRAWN_CHARACTERS) if size > _DRAWN_CHARACTERS else example)

    def _keep_long(self, size: int, example: Example) -> None:
        heapq.heappush(self.longest, (size, example))
        if len(self.longest) > _MOST_LONGEST:
            self._long_from = heapq.heappop(self.longest)[0]

    def _draw(self, example: Example) -> None:
        self.drawn.append(example)
        self._drawn_bytes += example.size
        fullness = max(len(self.drawn) / _MOST_DRAWN, self._drawn_bytes / _MOST_DRAWN_BYTES) / self._share
        # Once the count cannot be exact, a quarter as many examples are enough.
        if fullness > (1 if self._rate == 1 else 0.25) and len(self.drawn) > _LEAST_DRAWN:
            self._rate /= 2
            self.drawn = [one for one in self.drawn if self._random() < 0.5]
            self._drawn_bytes = sum(one.size for one in self.drawn)


def _summarize(corpus: Corpus) -> Summary:
    tallies, samples = dict[tuple[str, bool], _Tally](), dict[Any, Example]()
    with waiting.shown("Checking the data", lambda: corpus.fraction_read):
        for key, examples in itertools.groupby(corpus, operator.attrgetter("origin", "held_out")):
            if key not in tallies:
                tallies[key] = _Tally(1 / len(corpus.mixture.parts))
            tallies[key].add(examples, samples)
    parts = [
        Part(*key, one.count, one.bytes, tuple(one.drawn), tuple(example for _, example in one.longest))
        for key, one in tallies.items()
    ]
    longest = max((size for one in tallies.values() for size, _ in one.longest), default=0)
    return _with(Summary(0, 0, longest, tuple(samples.values())), parts, corpus.dropped, corpus.warnings)


def _with(summary: Summary, parts: Sequence[Part], dropped: Counter[str], warnings: Iterable[str]) -> Summary:
    return summary._replace(
        examples=sum(part.count for part in parts if not part.held_out),
        held_out=sum(part.count for part in parts if part.held_out),
        parts=tuple(parts),
        dropped=tuple((+dropped).items()),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _scaled_up(sampled: Summary, sample: Sample) -> Summary:
    """Estimate a large corpus from its sample."""
    dropped = sample.dropped.copy()
    for origin, reasons in sample.dropped_of.items():
        # The number of repeated headers does not grow with the rows.
        growing = {reason: count for reason, count in reasons.items() if "header" not in reason}
        dropped.update({reason: round(count * (sample.scales[origin] - 1)) for reason, count in growing.items()})
    parts = [_times(part, _scale_of(part, sample, sample.scales)) for part in sampled.parts]
    return _with(sampled, _weighted(parts, sample), dropped, sample.warnings)._replace(estimated="all")


def _with_split_of(sampled: Summary, sample: Sample, whole: Summary) -> Summary:
    """Split a corpus that was read whole in the shares that its sample was split in."""
    scales, dropped = dict[str, float](), Counter(dict(whole.dropped))
    unsplit = {part.origin: part for part in whole.parts}
    for origin, part in unsplit.items():
        lost = {reason: sample.dropped_of[origin][reason] for reason in SPLIT_REASONS}
        kept = sum(one.count for one in sampled.parts if one.origin == origin and not _is_of_files(one, sample))
        scales[origin] = part.count / max(1, kept + sum(lost.values()) * sample.directions(origin))
        dropped.update({reason: round(count * scales[origin]) for reason, count in lost.items()})
    parts = [_times(part, _scale_of(part, sample, scales)) for part in sampled.parts]
    for number, part in enumerate(parts):
        if not _is_of_files(part, sample) and scales[part.origin] != 1:
            # Examples drawn from the whole corpus represent it better than those from its start.
            alike = _times(unsplit[part.origin], part.count / unsplit[part.origin].count)
            parts[number] = dataclasses.replace(alike, held_out=True, longest=()) if part.held_out else alike
    parts = _weighted(parts, sample)
    sample.warn_of_sharing(dropped, sum(part.count // sample.directions(origin) for origin, part in unsplit.items()))
    found = _with(whole, parts, dropped, [*whole.warnings, *sample.warnings])
    longest = max(whole.longest_bytes, sampled.longest_bytes)
    is_exact = not sample.data.validation and not any(source.weight for source in sample.data.all_sources)
    return found._replace(longest_bytes=longest, estimated="" if is_exact else "split")


def _is_of_files(part: Part, sample: Sample) -> bool:
    """Return whether these are the validation files' examples, which are always read whole."""
    return part.held_out and bool(sample.data.validation_inputs)


def _scale_of(part: Part, sample: Sample, scales: dict[str, float]) -> float:
    return 1 if _is_of_files(part, sample) else scales[part.origin]


def _times(part: Part, scale: float) -> Part:
    return dataclasses.replace(part, count=round(part.count * scale), bytes=round(part.bytes * scale))


def _weighted(parts: list[Part], corpus: Corpus) -> list[Part]:
    """Repeat the sources that are too small for their weights."""
    if not any(source.weight for source in corpus.data.all_sources):
        return parts
    trained = {part.origin: part.count for part in parts if not part.held_out}
    counts = {origin: max(1, trained[origin] // corpus.directions(origin)) for origin in corpus.mixture.parts}
    wanted = dict(zip(counts, corpus.weighted(list(counts.values())), strict=True))
    return [part if part.held_out else _times(part, wanted[part.origin] / counts[part.origin]) for part in parts]


def _note_shape(example: Example, samples: dict[Any, Example]) -> None:
    shape = (example.origin, _shape(example)) if example.messages else example.origin
    if shape not in samples and (len(samples) < _MOST_SAMPLES or not example.messages):
        samples[shape] = _shortened(example, _SAMPLE_CHARACTERS)


def _shape(example: Example) -> Any:
    """Return what a chat template may trip over: which role follows which, and what the turns hold."""
    messages, (tools, variables) = example.conversation()[0], example.template_inputs()
    turns = [(one["role"], "</think>" in one["content"], *one) for one in messages]
    return turns[0], turns[-1], frozenset(itertools.pairwise(turns)), bool(tools), frozenset(variables)


def _shortened(example: Example, characters: int) -> Example:
    """Cut the middle out of each longer text, so that one such as a think block still opens and closes."""

    def cut(text: str) -> str:
        return text if len(text) <= characters else text[: characters // 2] + text[-characters // 2 :]

    messages = tuple((role, cut(text)) for role, text in example.messages)
    rejected = example.rejected and _shortened(example.rejected, characters)
    return example._replace(
        source=cut(example.source), target=cut(example.target), messages=messages, rejected=rejected
    )
