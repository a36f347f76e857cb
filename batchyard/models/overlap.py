"""Find the test examples that a model, or a run that it came from, was trained on."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchyard.data_tools import findings, inputs, sizes
from batchyard.data_tools.checks import found_once
from batchyard.data_tools.corpus import Corpus, content_key
from batchyard.data_tools.examples import Example
from batchyard.data_tools.fingerprints import fingerprint
from batchyard.data_tools.locate import with_places
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.readers import shards
from batchyard.data_tools.sampling import Sample
from batchyard.data_tools.sentences import Identifying, SentenceSearch, TaskOf, parts_of
from batchyard.models.ancestry import ancestry
from batchyard.runs.folder import Root
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import Level, Problem, RunError
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

_MOST_SEEN = 0.05


@dataclass(frozen=True)
class _Learned:
    """The data that one run trained on. It is empty where the run's record is gone, or names no data."""

    run_id: str
    root: str
    data_json: str = ""
    fingerprint: str = ""
    format_version: int = 0
    # Whether only a sample is read, as a login node does with a large corpus.
    is_sampled: bool = False

    @functools.cached_property
    def data(self) -> DataSpec:
        return DataSpec.model_validate_json(self.data_json)

    @property
    def key(self) -> list[Any] | None:
        if not self.data_json:
            return None
        return content_key(self.data, self.fingerprint, self.format_version) + ["sample"] * self.is_sampled

    @property
    def is_here(self) -> bool:
        return bool(self.data_json) and fingerprint(self.data, self.root) == self.fingerprint

    @property
    def is_large(self) -> bool:
        return self.is_here and sizes.is_large(self.data, self.root)

    def corpus(self, *, split: bool) -> Corpus:
        if self.is_sampled:
            return Sample(self.data, self.root, self.format_version, large=True)
        return Corpus(self.data, self.root, split, self.format_version)


@dataclass(frozen=True)
class Seen:
    examples: frozenset[Example] = frozenset()
    # The runs whose data can no longer be read.
    unknown: tuple[str, ...] = ()

    def among(self, examples: Iterable[Example]) -> int | None:
        """Count the examples that were trained on. None if there are none, but some run's data could not be checked."""
        count = sum(example in self.examples for example in examples)
        return count if count or not self.unknown else None


def seen_in_training(spec: PlannedSpec, examples: Sequence[Example]) -> Seen:
    """Find which of the spec's test examples its model was trained on."""
    return _find_seen(examples, Mixture(spec.data).task_of, _learned_by(spec), remember=True)


def seen_in_validation(spec: PlannedSpec) -> dict[str, int | None]:
    """Count, for a training run's result, the validation examples that an earlier run trained on."""
    if not (learned := _learned_by(spec)):
        return {}
    try:
        seen, _, unknown = _count(_as_learned("", spec.root, spec), learned, True, True)
    except (RunError, OSError):
        # Training needs only the tokens, and the files may be gone.
        return {"seen_in_training": None}
    return {"seen_in_training": sum(seen.values()) or (None if unknown else 0)}


def tested_on(spec: PlannedSpec) -> tuple[PlannedSpec, bool] | None:
    """Return the spec whose data has the test set, and whether that is its held-out part. None if not known yet."""
    tested, is_held_out = spec, False
    for run_id, earlier in spec.awaited.items():
        if inputs.is_held_out_by(spec.data, run_id) and not earlier.action.data_file:
            tested, is_held_out = earlier, True
    is_known = "data" in tested.fingerprints and not tested.data.random_examples
    return (tested, is_held_out) if is_known and not tested.data.names_any(tested.awaited) else None


def would_learn(trained: PlannedSpec, tests: Sequence[Example], task_of: TaskOf) -> int | None:
    """Count the test examples that a run would learn. None if its data is not there yet, or too large to search now."""
    if trained.data.names_any(trained.awaited) or sizes.is_large(trained.data, trained.root):
        return None
    learned = [_as_learned("", trained.root, trained)]
    return _find_seen(tests, task_of, learned, remember=not trained.dry_run).among(tests) or 0


def check_overlap(spec: PlannedSpec) -> Iterator[Problem]:
    """Refuse a test set that was trained on, or will be."""
    if found := tested_on(spec):
        yield from _check(found[0], _learned_by(spec), found[1], "error")


def check_validation_overlap(spec: PlannedSpec) -> Iterator[Problem]:
    """Warn of validation examples that an earlier run has learned. This run itself trains on none."""
    return _check(spec, _learned_by(spec) if spec.data.validation else (), True, "warning")


def _check(spec: PlannedSpec, learned: tuple[_Learned, ...], is_held_out: bool, level: Level) -> Iterator[Problem]:
    if not learned or "data" not in spec.fingerprints or spec.data.random_examples:
        return
    own, remember = _as_learned("", spec.root, spec), not spec.dry_run
    own = replace(own, is_sampled=is_held_out and sizes.is_large(spec.data, spec.root))
    learned = tuple(replace(run, is_sampled=run.is_large) for run in learned)
    try:
        seen, totals, unknown = _count(own, learned, is_held_out, remember)
    except (RunError, OSError):
        # The data's own check names the fault.
        return
    kind = "test" if level == "error" else "validation"
    for name, count in seen.items():
        reason = f"{count:,} of the {totals[name]:,} {kind} examples{f' of {name}' * bool(name)} were trained on"
        reason += ", by the model or a run that it came from"
        if count > _MOST_SEEN * totals[name] and level == "error":
            fix = "Test on other sentences, or train with this test set in data.exclude."
            yield Problem("data", None, reason, fix, "overlap")
        else:
            yield Problem("data", None, reason, "The result counts them as seen_in_training.", "overlap", "warning")
    if own.is_sampled or any(run.is_sampled for run in learned):
        reason = f"only a sample of a large corpus was searched for the {kind} examples"
        yield Problem("data", None, reason, "The job searches all of it, for seen_in_training.", "overlap", "warning")
    for run_id in unknown:
        reason = f"whether the {kind} examples were trained on is not known, as the data of {run_id} cannot be found"
        yield Problem("data", None, reason, "Put that run and its data back as they were.", "overlap", "warning")


@remembered
def _count(
    own: _Learned, learned: tuple[_Learned, ...], is_held_out: bool, remember: bool
) -> tuple[dict[str, int], dict[str, int], Sequence[str]]:
    """Count the seen examples and all examples of each test set, and name the runs that cannot be checked."""

    def count(examples: Iterator[Example]) -> list[Any]:
        tests = [example for example in examples if example.held_out == is_held_out and not example.backward]
        found = _find_seen(tests, Mixture(own.data).task_of, learned, remember=remember)
        seen = Counter("" if is_held_out else example.origin for example in tests if example in found.examples)
        return [seen, Counter("" if is_held_out else example.origin for example in tests), found.unknown]

    key = ["seen", is_held_out, own.key, [(run.run_id, run.key, run.is_here) for run in learned]]
    return tuple(found_once(key, own.corpus(split=is_held_out), remember, count))


def _learned_by(spec: PlannedSpec) -> tuple[_Learned, ...]:
    learned, name = [], None if spec.model.random_weights else spec.model.name
    for run, trained in ancestry(name, Root(Path(spec.root)), spec.awaited):
        if trained and trained.data.names_any(spec.awaited):
            # Its data does not exist yet, so only the job can count this overlap.
            continue
        if trained is None or not (trained.data.random_examples or "data" in trained.fingerprints):
            learned.append(_Learned(run.id, str(run.root.dir)))
            continue
        is_own_split = inputs.is_held_out_by(spec.data, run.id)
        is_clean = trained.data.random_examples or (is_own_split and trained.format_version > 1)
        if not is_clean and trained.action.trains:
            learned.append(_as_learned(run.id, str(run.root.dir), trained))
    return tuple(learned)


def _as_learned(run_id: str, root: str, spec: PlannedSpec) -> _Learned:
    def moved(name: str) -> str:
        """Find a file that has moved with the root, inside it or beside it."""
        place = Path(name)
        for old, new in ((Path(spec.root), Path(root)), (Path(spec.root).parent, Path(root).parent)):
            is_gone = place.is_relative_to(old) and not _is_on_disk(place)
            if is_gone and _is_on_disk(found := new / place.relative_to(old)):
                return str(found)
        return name

    data_json = with_places(spec.data, moved).model_dump_json(exclude={"max_length"})
    return _Learned(run_id, root, data_json, spec.fingerprints["data"], spec.format_version)


def _is_on_disk(path: Path) -> bool:
    """Return whether a file, a folder, a glob or a path inside an archive holds anything."""
    try:
        return path.exists() or (path != shards.anchor_of(path) and bool(shards.files_of(path)))
    except (OSError, RunError):
        return False


def _find_seen(tests: Sequence[Example], task_of: TaskOf, learned: Sequence[_Learned], *, remember: bool) -> Seen:
    if not learned:
        return Seen()
    identifying = Identifying(task_of, tests)
    # A reply that was learned for another prompt gives nothing away.
    sought = {example: identifying(example)[: 2 if task_of(example) == "translation" else 1] for example in tests}
    texts = sorted({part for own in sought.values() for text in own for part in (text, *parts_of(text))})
    numbers = {run.run_id: _search(texts, run, remember) for run in learned}
    found = {texts[number] for of_run in numbers.values() for number in of_run or ()}

    def is_seen(text: str) -> bool:
        parts = parts_of(text)
        return text in found or 2 * sum(part in found for part in parts) > len(parts)

    seen = frozenset(example for example, own in sought.items() if any(map(is_seen, own)))
    return Seen(seen, tuple(run_id for run_id, of_run in numbers.items() if of_run is None))


def _search(texts: list[str], run: _Learned, remember: bool) -> list[int] | None:
    """Return the indices of the texts that a run trained on, or None if its data is gone."""
    key = ["overlap", hashlib.sha256("\n".join(texts).encode()).hexdigest(), run.key]
    if findings.recall(key, run.root) is None and not run.is_here:
        return None

    def find(examples: Iterator[Example]) -> list[int]:
        search, task_of = SentenceSearch(texts), Mixture(run.data).task_of
        # A backward example repeats a forward one, unless it is a preference pair.
        trained = (one for one in examples if not one.held_out and (one.rejected or not one.backward))
        return sorted({number for example in trained for number in search.found_in(example, task_of(example))})

    try:
        found = found_once(key, run.corpus(split=True), False, find)
    except (RunError, OSError):
        return None
    if remember:
        # Cache it however small the data is: the job may not see the files, as in a container or after a purge.
        findings.remember(key, run.root, found)
    return found
