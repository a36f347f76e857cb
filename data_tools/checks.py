"""Will the data load?"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from batchyard.data_tools import findings, inputs, waiting
from batchyard.data_tools.corpus import Corpus, content_key
from batchyard.data_tools.directions import check_direction
from batchyard.data_tools.examples import Example
from batchyard.data_tools.fingerprints import fingerprint
from batchyard.data_tools.readers import Reading
from batchyard.data_tools.readers.arrow import is_saved_dataset
from batchyard.spec.data import INPUT_KEYS, DataSpec, SourceSpec
from batchyard.spec.errors import Problem, RunError, nearest
from batchyard.spec.spec import PlannedSpec

_WORTH_REMEMBERING_EXAMPLES, _WORTH_REMEMBERING_SECONDS = 50_000, 10


class Summary(NamedTuple):
    # Those that are not held out.
    examples: int
    held_out: int
    longest_bytes: int


Verdict = tuple[Summary | None, tuple[Problem, ...]]


def check_data(spec: PlannedSpec, *, split: bool) -> Verdict:
    if count := spec.data.random_examples:
        return Summary(count, 0, 0), ()
    if "data" not in spec.fingerprints:
        # A dry run that would have had to download it.
        return None, ()
    # A sweep's points share a check, also where they differ in the length.
    data_json = spec.data.model_dump_json(exclude={"max_length"})
    return _check(data_json, spec.root, split, spec.format_version, not spec.dry_run)


@functools.lru_cache(maxsize=8)
def _check(data_json: str, root: str, split: bool, format_version: int, remember: bool) -> Verdict:
    data = DataSpec.model_validate_json(data_json)
    # A run of format 1 goes on with the examples that it began with.
    splits = _check_splits(data) if format_version > 1 else ()
    if problems := (*_check_keys(data, split), *_check_files(data, root, split), *splits):
        return None, problems
    corpus = Corpus(data, root, split, format_version)
    key = ["summary", split, content_key(data, fingerprint(data, root), format_version)]
    try:
        numbers, warnings = found_once(key, corpus, remember, lambda found: [_summarize(found), corpus.warnings])
    except RunError as error:
        return None, (Problem("data", None, str(error), check="data"),)
    found = [Problem("data", None, text, check="data", level="warning") for text in warnings]
    if format_version > 1 and corpus.data.task == "translation":
        found += _check_directions(corpus.data, root, split)
    return Summary(*numbers), tuple(found)


def found_once(key: Any, corpus: Corpus, remember: bool, find: Callable[[Iterator[Example]], Any]) -> Any:
    """What `find` makes of a pass over the corpus. A long pass shows its progress, and is not made again."""
    if (known := findings.recall(key, corpus.root)) is not None:
        return known
    began, counter = time.monotonic(), itertools.count()
    with waiting.shown("Checking the data", lambda: corpus.fraction_read):
        found = find(example for example, _ in zip(corpus, counter, strict=False))
    is_large = next(counter) + corpus.dropped.total() >= _WORTH_REMEMBERING_EXAMPLES
    if remember and (is_large or time.monotonic() - began > _WORTH_REMEMBERING_SECONDS):
        findings.remember(key, corpus.root, found)
    return found


def _summarize(examples: Iterator[Example]) -> Summary:
    counts, longest = [0, 0], 0
    for example in examples:
        counts[example.held_out] += 1
        longest = max(longest, example.size)
    return Summary(counts[False], counts[True], longest)


def _keyed_sources(data: DataSpec) -> Iterator[tuple[str, SourceSpec]]:
    for index, source in enumerate(data.all_sources):
        yield f"data.sources.{index}" if data.sources else "data", source


def _check_keys(data: DataSpec, split: bool) -> Iterator[Problem]:
    if data.sources and data.inputs:
        yield Problem("data.sources", None, "is given beside data.path or data.source", "List every input in it.")
    for key, source in _keyed_sources(data):
        yield from _check_source(key, source, data)
    names = inputs.source_names(data)
    if twice := next((name for name in names if names.count(name) > 1), None):
        yield Problem("data.sources", None, f"two of them are called {twice}", "Give each a name.")
    if split and len({source.weight is None for source in data.all_sources}) > 1:
        yield Problem("data.sources", None, "only some have a weight", "Give each its share of the mixture, or none.")
    if data.task == "translation" and data.source_lang == data.target_lang:
        fix = "Set data.source_lang and data.target_lang to the two languages."
        yield Problem("data.target_lang", data.target_lang, "is also the source language", fix, "languages")
    if data.both_directions and data.task not in ("translation", "auto"):
        yield Problem("data.both_directions", "true", f"needs translation pairs, and data.task is {data.task}")
    if data.max_length_ratio and data.task == "text":
        yield Problem("data.max_length_ratio", data.max_length_ratio, "running text has no sides to compare")
    if data.exclude and not split:
        yield Problem("data.exclude", data.exclude, "has no effect on a test set", "Give it to the training run.")
    if split and len(data.validation_inputs) > (1 if data.task in ("text", "chat") else 2):
        yield Problem("data.validation", data.validation, "takes one file, or for pairs a source and a target file")


def _check_source(key: str, source: SourceSpec, data: DataSpec) -> Iterator[Problem]:
    given = [name for name in INPUT_KEYS if getattr(source, name)]
    if given not in (["path"], ["source", "target"]):
        reason = f"{' with '.join(f'{key}.{name}' for name in given) or 'nothing'} is given"
        yield Problem(key, None, reason, f"Give {key}.path alone, or both {key}.source and {key}.target.")
    elif data.task in ("text", "chat") and source.source:
        reason = f"line-aligned files are pairs, and data.task is {data.task}"
        yield Problem(f"{key}.source", source.source, reason, f"Give the file as {key}.path.")
    counts = {"text": (1,), "completion": (2,)}.get(data.task, (1, 2))
    if source.columns and len(set(source.columns)) != len(source.columns):
        yield Problem(f"{key}.columns", source.columns, "names one column twice")
    elif source.columns and len(source.columns) not in counts:
        yield Problem(f"{key}.columns", source.columns, f"data.task={data.task} takes {counts[0]} of them")


def _check_directions(data: DataSpec, root: str, split: bool) -> Iterator[Problem]:
    for key, source in _keyed_sources(data):
        yield from check_direction(key, Reading(source, data, root, "train" if split else "test"))
    if split and data.validation_source:
        yield from check_direction("data.validation", Reading(data.validation_source, data, root, "validation"))


def _check_splits(data: DataSpec) -> Iterator[Problem]:
    for key, source in _keyed_sources(data):
        if source.split and source.inputs and not (inputs.is_hub_id(name := source.inputs[0]) or Path(name).is_dir()):
            fix = "Name a file that holds only that split, and leave this out."
            yield Problem(f"{key}.split", source.split, f"{name} is a file, so all of it would be read", fix)


def _check_files(data: DataSpec, root: str, split: bool) -> Iterator[Problem]:
    named = [(f"{key}.{side}", getattr(source, side)) for key, source in _keyed_sources(data) for side in INPUT_KEYS]
    named += [("data.exclude", source.path) for source in data.excluded_sources]
    for key, name in (*named, *(("data.validation", name) for name in data.validation_inputs if split)):
        if name and not inputs.is_hub_id(name):
            path = inputs.file_of(name, root)
            if not path.is_file() and not is_saved_dataset(path):
                yield Problem(key, name, *_why_missing(name, path), check="data-files")


def _why_missing(name: str, path: Path) -> tuple[str, str]:
    if name.startswith(inputs.RUN_PREFIX):
        return "this run has no held-out pairs", "Give a test set as data.path, or as data.source and data.target."
    if name.startswith(inputs.SAMPLE_PREFIX):
        return "no such sample", nearest(name, inputs.sample_names())
    if path.name.replace(".", "").isdigit():
        return "no such file", "A share to hold out is a number below 1."
    if path.is_dir():
        return "is a folder that save_to_disk did not write", "Name a file in it, or several as data.sources."
    if path.exists():
        return "is not a plain file, and the data is read more than once", "Save it to a file."
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    return "no such file", nearest(path.name, neighbours)
