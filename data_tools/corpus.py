"""Stream a spec's examples: read, filtered, split, mixed, and in each direction."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchyard.data_tools import inputs
from batchyard.data_tools.examples import Example
from batchyard.data_tools.excluding import excluded_sentences
from batchyard.data_tools.fingerprints import fingerprint
from batchyard.data_tools.holding_out import Format1Split, SentenceSplit, key_of
from batchyard.data_tools.locate import with_tasks
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.readers import Reading, read_examples
from batchyard.spec.data import INPUT_KEYS, DataSpec, SourceSpec
from batchyard.spec.errors import RunError
from batchyard.spec.spec import FORMAT_VERSION, PlannedSpec

_MANY_REPEATS, _MOST_REPEATS = 5, 1000
_SHARING, _EXCLUDED = "sharing a sentence with a held-out example", "sharing a sentence with data.exclude"
_REPEATING = "repeating a held-out example"
# The reasons for which the validation split drops a training example.
SPLIT_REASONS = (_REPEATING, _SHARING)


class Corpus:
    """A spec's examples: with `split` training data, of which some is held out, and otherwise test sets.

    `dropped` and `warnings` are complete after a pass.
    """

    def __init__(self, data: DataSpec, root: str, split: bool, format_version: int = FORMAT_VERSION) -> None:
        self.data = with_tasks(data, root)
        self.mixture = Mixture(self.data)
        self.root, self.split, self._format_version = root, split, format_version
        self._split_class = Format1Split if format_version == 1 else SentenceSplit
        # A preference cannot be turned round, so a generation run's pairs come in the directions that it wrote.
        self.adds_backward = data.both_directions and not data.preferences
        self.dropped = Counter[str]()
        self.warnings: list[str] = []
        self._position: tuple[int, Reading] | None = None
        self._names = inputs.source_names(data)
        # Whether to check that line-aligned files are equally long, which reads them whole before the first pair.
        self.counts_lines = True
        self.equally_long = set[tuple[Path, ...]]()

    @property
    def fraction_read(self) -> float:
        return (self._position[0] + self._position[1].fraction()) / len(self._names) if self._position else 0.0

    def __iter__(self) -> Iterator[Example]:
        self.dropped.clear()
        self.warnings.clear()
        if self.data.random_examples:
            return
        examples = self._training_data() if self.split else self._test_sets()
        yield from self._in_both_directions(examples) if self.adds_backward else examples
        if self._position:
            self._position[1].fraction = lambda: 1.0

    def _in_both_directions(self, examples: Iterator[Example]) -> Iterator[Example]:
        for example in examples:
            yield example
            if self.mixture.task_of(example) == "translation":
                yield Example(example.target, example.source, True, (), example.held_out, example.origin)

    def _test_sets(self) -> Iterator[Example]:
        for index in range(len(self._names)):
            seen = set[int]()
            for example in self._read_source(index, "test"):
                if not (self.data.deduplicate and self._is_duplicate(key_of(example), seen)):
                    yield example

    def _training_data(self) -> Iterator[Example]:
        source = self.data.validation_source
        validation = list(self._usable(self._reading(source, "", "validation"))) if source else []
        # For each source, whether each of its usable examples is trained on.
        trained = [bytearray() for _ in self._names]
        yield from self._first_round(trained, validation)
        yield from self._after_first_round(trained)
        yield from (example._replace(held_out=True) for example in validation)

    def _after_first_round(self, trained: list[bytearray]) -> Iterator[Example]:
        self._refuse_untrained(trained)
        self.warn_of_sharing(self.dropped, sum(map(len, trained)))
        yield from self._later_rounds(trained)

    def warn_of_sharing(self, dropped: Counter[str], examples: int) -> None:
        if 10 * (lost := dropped[_SHARING]) > examples:
            self.warnings.append(f"{lost:,} examples share a sentence with a held-out one, and are not trained on.")

    def _first_round(self, trained: list[bytearray], validation: list[Example]) -> Iterator[Example]:
        share, task_of = self.data.validation if isinstance(self.data.validation, float) else 0.0, self.mixture.task_of
        excluded, sources = excluded_sentences(self.data, self.root), range(len(trained))
        # A pass of its own, since an example's sentence may be held out by one that comes later.
        ahead = (found for index in sources for found in self._read_source(index, "train", counted=False))
        allowed = (one for one in ahead if not excluded.found_in(one, task_of(one))) if excluded else ahead
        split = self._split_class(allowed if share or validation else iter(()), share, validation, task_of)
        seen, held_keys, deduplicate = set[int](), set(map(key_of, validation)), self.data.deduplicate
        needs_key, excludes = bool(share or validation or deduplicate), bool(excluded)
        for index in sources:
            for example in self._read_source(index, "train"):
                key, is_trained = key_of(example) if needs_key else 0, False
                if deduplicate and self._is_duplicate(key, seen):
                    pass
                elif excludes and excluded.found_in(example, task_of(example)):
                    self.dropped[_EXCLUDED] += 1
                elif key in held_keys:
                    self.dropped[_REPEATING] += 1
                elif needs_key and split.holds_out(key):
                    held_keys.add(key)
                    yield example._replace(held_out=True)
                elif needs_key and split.gives_away(example):
                    self.dropped[_SHARING] += 1
                else:
                    is_trained = True
                    yield example
                trained[index].append(is_trained)
        if share and not held_keys:
            self.warnings.append("Nothing is held out, as each example shares a sentence with most others.")

    def _refuse_untrained(self, trained: list[bytearray]) -> None:
        weighted = any(source.weight for source in self.data.all_sources)
        empty = [name for name, flags in zip(self._names, trained, strict=True) if not any(flags)]
        if len(empty) == len(trained) or (weighted and empty):
            which = f"all {sum(map(len, trained))} examples" if len(empty) == len(trained) else f"all of {empty[0]}"
            if self.dropped[_EXCLUDED]:
                raise RunError(f"data.exclude and data.validation take out {which}. Train on other sentences.")
            raise RunError(f"data.validation={self.data.validation} holds out {which}. Set it to 0 or add data.")

    def directions(self, origin: str) -> int:
        """Return how many examples each of a source's records gives: two for pairs that are learned both ways."""
        return 2 if self.adds_backward and self.mixture.data_of(origin).task == "translation" else 1

    def weighted(self, counts: list[int]) -> list[int]:
        """Return how many examples of each source make an epoch that meets the weights, and uses every example."""
        sources = zip(self.data.all_sources, self._names, strict=True)
        weights = [(source.weight or 1.0) / self.directions(name) for source, name in sources]
        scale = max(count / weight for count, weight in zip(counts, weights, strict=True))
        wanted_counts = [round(scale * weight) for weight in weights]
        for name, count, wanted in zip(self._names, counts, wanted_counts, strict=True):
            if wanted > _MOST_REPEATS * count:
                times = f"{wanted / count:,.0f} times an epoch, and the limit is {_MOST_REPEATS:,}"
                raise RunError(f"to meet its weight, {name} would be repeated {times}. Lower its weight.")
            if wanted >= _MANY_REPEATS * count:
                self.warnings.append(f"To meet its weight, {name} is repeated {wanted / count:,.0f} times an epoch.")
        return wanted_counts

    def _later_rounds(self, trained: list[bytearray]) -> Iterator[Example]:
        """Repeat the sources that are too small for their weights, so that no example of the others goes unused."""
        sources = self.data.all_sources
        if not any(source.weight for source in sources):
            return
        counts = [flags.count(1) for flags in trained]
        rounds = zip(sources, self._names, trained, counts, self.weighted(counts), strict=True)
        for source, name, flags, count, wanted in rounds:
            for missing in range(wanted - count, 0, -count):
                again = itertools.compress(self._usable(self._uncounted(source, name)), flags)
                for number, example in enumerate(again):
                    # A last, partial round is spread evenly over the source.
                    if (number + 1) * missing // count > number * missing // count:
                        yield example._replace(origin=name)

    def _is_duplicate(self, key: int, seen: set[int]) -> bool:
        if key in seen:
            self.dropped["duplicates"] += 1
            return True
        seen.add(key)
        return False

    def _reading(self, source: SourceSpec, origin: str, purpose: str) -> Reading:
        reading = self._uncounted(source, origin)
        reading.purpose, reading.dropped, reading.warnings = purpose, self.dropped, self.warnings
        return reading

    def _uncounted(self, source: SourceSpec, origin: str) -> Reading:
        reading = Reading(source, self.mixture.data_of(origin), self.root, format_version=self._format_version)
        reading.counts_lines = self.counts_lines
        reading.equally_long = self.equally_long
        return reading

    def _read_source(self, index: int, purpose: str, *, counted: bool = True) -> Iterator[Example]:
        source, origin = self.data.all_sources[index], self._names[index]
        self._position = (index, self._reading(source, origin, purpose) if counted else self._uncounted(source, origin))
        examples = itertools.islice(self._usable(self._position[1]), self.data.max_examples)
        return (example._replace(origin=origin) for example in examples) if origin else examples

    def _usable(self, reading: Reading) -> Iterator[Example]:
        needs_source, ratio = reading.data.task != "text", reading.data.max_length_ratio
        ratio = None if reading.purpose == "validation" else ratio
        # A run may have held out nothing of a small source.
        is_of_run = str(reading.source.path).startswith(inputs.RUN_PREFIX)
        may_be_empty, found = len(self._names) > 1 and is_of_run and reading.source.subset, False
        for example in read_examples(reading):
            source, target = len(example.source.strip()), len(example.target.strip())
            if not (target or reading.data.optional_target) or (needs_source and not source):
                # An empty row is no example.
                if source or target or example.messages:
                    reading.dropped["with an empty side"] += 1
            elif ratio and max(source, target) > ratio * min(source, target):
                reading.dropped[f"with one side over {ratio:g} times as long as the other"] += 1
            else:
                found = True
                yield example
        if not (found or may_be_empty):
            reasons = "".join(f" Left out: {count:,} {reason}." for reason, count in reading.dropped.items())
            raise RunError(f"{' and '.join(reading.source.inputs)}: no examples found.{reasons}")


def submitted_corpus(spec: PlannedSpec, *, split: bool) -> Corpus:
    """Return a run's corpus in a worker, and fail if it changed after submission. Data is too large to snapshot."""
    if "data" in spec.fingerprints and fingerprint(spec.data, spec.root) != spec.fingerprints["data"]:
        names = ", ".join(inputs.all_inputs(spec.data))
        raise RunError(f"the data changed after submission ({names}). Restore it, or submit again as a new run.")
    return Corpus(spec.data, spec.root, split, spec.format_version)


def without_places(data: DataSpec) -> dict[str, Any]:
    """Return the `data` section without its file names, which the fingerprint replaces in ids and cache keys."""
    named = (*INPUT_KEYS, "exclude", *(["validation"] if data.validation_inputs else []))
    places: dict[str, Any] = dict.fromkeys(named, True)
    values = data.model_dump(mode="json", exclude_none=True, exclude=places | {"sources": {"__all__": set(INPUT_KEYS)}})
    for source, name in zip(values.get("sources", ()), inputs.source_names(data), strict=False):
        source["name"] = name
        # Its templates and pairs stand for the files that they were read from.
        for key in ("name", "language", "examples"):
            source.get("prompt", {}).pop(key, None)
    return values


def content_key(data: DataSpec, fingerprint: str, format_version: int) -> list[Any]:
    """Return a cache key that holds everything that decides the examples."""
    return [format_version, fingerprint, without_places(data.model_copy(update={"max_length": None}))]
