"""Read a sample of a corpus quickly, and estimate how much more there is."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.data_tools import sizes
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.readers import Reading, shards
from batchyard.spec.data import DataSpec, SourceSpec

# A sample ends at either limit. The sources share the limits equally.
EXAMPLES, BYTES = 50_000, 20_000_000
_LEAST_SHARDS = 8


def _cost(example: Example) -> float:
    """Return the share of a sample that an example takes."""
    return max(1 / EXAMPLES, example.size / BYTES)


class Sample(Corpus):
    """The start of each source of training data. If no source is cut short, it is the whole corpus.

    In a `large` corpus no file is read to its end, and the sample is spread over the shards. `dropped_of` and `scales`
    are by source, and complete after a pass.
    """

    def __init__(self, data: DataSpec, root: str, format_version: int, *, large: bool) -> None:
        super().__init__(data, root, True, format_version)
        self._large, self._share = large, 1 / len(self._names)
        self.is_cut = large
        self.dropped_of: dict[str, Counter[str]] = {}
        # How many times larger than its sample a large corpus's source is.
        self.scales: dict[str, float] = {}

    def _uncounted(self, source: SourceSpec, origin: str) -> Reading:
        reading = super()._uncounted(source, origin)
        if not self._large or source not in self.data.all_sources:
            return reading
        skimming = _Skimming(source, reading.data, self.root, format_version=reading.format_version, left=self._share)
        skimming.equally_long = self.equally_long
        if sizes.bytes_read(source, reading.data, self.root) > sizes.LARGE_BYTES * self._share / 2:
            # Counting and ranking would read all of it.
            unranked = source.model_copy(update={"top": None}) if source.path else source
            return dataclasses.replace(skimming, source=unranked, counts_lines=False)
        return skimming

    def _read_source(self, index: int, purpose: str, *, counted: bool = True) -> Iterator[Example]:
        before, left, count, origin = self.dropped.copy(), self._share, 0, self._names[index]
        for example in super()._read_source(index, purpose, counted=counted):
            if left <= 0 and not self._large:
                self.is_cut = True
                break
            left, count = left - _cost(example), count + 1
            yield example
        self.dropped_of[origin] = self.dropped - before
        if self._position and isinstance(reading := self._position[1], _Skimming):
            limits = (self.data.all_sources[index].top, self.data.max_examples)
            self.scales[origin] = min([reading.scale, *(limit / max(count, 1) for limit in limits if limit)])

    def _after_first_round(self, trained: list[bytearray]) -> Iterator[Example]:
        if self.is_cut:
            # Weights and warnings need the sizes of the whole corpus, so `survey` adds them.
            self._refuse_untrained(trained)
        else:
            yield from super()._after_first_round(trained)


@dataclass
class _Skimming(Reading):
    """Reads the starts of evenly spaced shards, and notes which share of the source's bytes that was."""

    # The share of a sample that it may still take.
    left: float = 1.0
    _most_of_shard: float = math.inf
    _all_bytes: int = 1
    _shard_bytes: int = 1
    _bytes_taken: float = 0.0
    _fraction_of_shard: Callable[[], float] = lambda: 1.0

    @property
    def scale(self) -> float:
        return self._all_bytes / self._bytes_taken if self._bytes_taken else 1.0

    def each(self, parts: Sequence[Any]) -> Iterator[Any]:
        # Of line-aligned files, the target tells how far reading has come.
        files: list[Path] = [part[-1] if isinstance(part, tuple) else part for part in parts]
        self._all_bytes = sum(map(sizes.stored_bytes, files))
        self._most_of_shard = self.left / min(len(parts), _LEAST_SHARDS)
        # A compressed archive is unpacked up to each file that is read from it.
        in_order = self.data.max_examples or shards.anchor_of(files[0]) != files[0]
        stride = 1 if in_order else math.ceil(len(parts) / _LEAST_SHARDS)
        for index in sorted(range(len(parts)), key=lambda index: index % stride):
            if self.left <= 0:
                return
            self._shard_bytes = sizes.stored_bytes(files[index])
            yield parts[index]

    def follow(self, fraction_of_shard: Callable[[], float]) -> None:
        self._fraction_of_shard = fraction_of_shard

    def taken(self, examples: Iterator[Example]) -> Iterator[Example]:
        ends_at, fraction = max(0.0, self.left - self._most_of_shard), None
        for example in examples:
            if self.left <= ends_at:
                # Files are read in blocks, so the position tells what was taken only as the next block begins.
                fraction = fraction or self._fraction_of_shard()
                if self._fraction_of_shard() != fraction or self.left < ends_at - 1:
                    break
            self.left -= _cost(example) if example.target else 0
            yield example
        else:
            fraction = 1.0
        self._bytes_taken += self._shard_bytes * (fraction or 1.0)


class Unsplit(Corpus):
    """Training data with nothing held out and no source repeated, which takes one pass and no search."""

    def __init__(self, data: DataSpec, root: str, format_version: int) -> None:
        super().__init__(data.model_copy(update={"validation": 0.0}), root, True, format_version)

    def _after_first_round(self, trained: list[bytearray]) -> Iterator[Example]:
        self._refuse_untrained(trained)
        return iter(())
