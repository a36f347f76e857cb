"""Check before the queue that a spec's data will load."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchyard.data_tools import findings, inputs, sizes, waiting
from batchyard.data_tools.corpus import Corpus, content_key
from batchyard.data_tools.directions import check_direction
from batchyard.data_tools.examples import Example
from batchyard.data_tools.fingerprints import fingerprint
from batchyard.data_tools.locate import without_awaited
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.readers import Reading, shards
from batchyard.data_tools.readers.arrow import is_saved_dataset
from batchyard.data_tools.survey import Summary, survey
from batchyard.spec.data import INPUT_KEYS, DataSpec, SourceSpec
from batchyard.spec.errors import Problem, RunError, nearest
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

_WORTH_REMEMBERING_EXAMPLES, _WORTH_REMEMBERING_SECONDS = 50_000, 10
Verdict = tuple[Summary | None, tuple[Problem, ...]]


def check_data(spec: PlannedSpec, *, split: bool) -> Verdict:
    if count := spec.data.random_examples:
        return Summary(count, 0, 0), ()
    if "data" not in spec.fingerprints:
        # A dry run that would have had to download it.
        return None, ()
    if spec.data.names_any(spec.awaited):
        return None, tuple(_check_keys(spec.data, split)) or _check_known_part(spec, split)
    # A sweep's points share a check, also where they differ in the length.
    data_json = spec.data.model_dump_json(exclude={"max_length"})
    return _check(data_json, spec.root, split, spec.format_version, not spec.dry_run)


def _check_known_part(spec: PlannedSpec, split: bool) -> tuple[Problem, ...]:
    """Check the inputs that exist already, and that each earlier run will hold out the examples that are needed."""
    known = without_awaited(spec.data, spec.awaited)
    problems = check_data(spec.model_copy(update={"data": known}), split=split)[1] if known else ()
    for run_id, earlier in spec.awaited.items():
        if spec.data.names_any([run_id]) and not earlier.action.data_file:
            summary = check_data(earlier, split=True)[0]
            if summary and not summary.held_out:
                fix = "Give that run data.validation, or this one a test set of its own."
                problems += (Problem("data", None, f"would find no held-out pairs in {earlier.name or run_id}", fix),)
            elif summary and summary.lacks_references:
                reason = f"the preference pairs of {earlier.name or run_id} have no references to score against"
                problems += (Problem("data", None, reason, "Give this run a test set of its own."),)
    return problems


@remembered
def _check(data_json: str, root: str, split: bool, format_version: int, remember: bool) -> Verdict:
    data = DataSpec.model_validate_json(data_json)
    # A run of format 1 goes on with the examples that it began with.
    splits = _check_splits(data) if format_version > 1 else ()
    if problems := (*_check_keys(data, split), *_check_files(data, root, split), *splits):
        return None, problems
    large, began = split and sizes.is_large(data, root), time.monotonic()
    key = ["survey", split, large, content_key(data, fingerprint(data, root, remember=remember), format_version)]
    if known := findings.recall(key, root):
        summary = Summary.from_json(known)
    else:
        try:
            summary = survey(data, root, format_version, split=split, large=large)
        except RunError as error:
            return None, (Problem("data", None, str(error), check="data"),)
        count = summary.examples + summary.held_out + sum(count for _, count in summary.dropped)
        if remember and _is_worth_remembering(count, began):
            findings.remember(key, root, summary.as_json())
    found = [Problem("data", None, text, check="data", level="warning") for text in summary.warnings]
    if large:
        reason = f"is over {sizes.LARGE_BYTES / 1e6:g} MB, so only a sample was checked here"
        fix = "The job that tokenizes checks the rest: on Slurm one without GPUs, unless prepare.ahead=false."
        found.append(Problem("data", None, reason, fix, level="warning"))
    found += _check_directions(Corpus(data, root, split), split) if format_version > 1 else ()
    return summary, tuple(found)


def describe_sources(spec: PlannedSpec, summary: Summary | None) -> Iterator[Problem]:
    """Yield a note for each source that says how it is read, with its first example."""
    samples = summary.samples if summary else ()
    for name, part in Mixture(spec.data).parts.items():
        if first := next((one for one in samples if one.origin == name), None):
            languages = f" from {part.source_lang} to {part.target_lang}" * (part.task == "translation")
            sides = (_short(side) for side in (first.source, first.target) if side)
            where = " and ".join(Path(one).name for one in part.inputs)
            verb = "are" if len(part.inputs) > 1 else "is"
            reason = f"{where} {verb} read as {part.task}{languages}: {' → '.join(map(repr, sides))}"
            reason += f", preferred to {_short(first.rejected.target)!r}" if first.rejected else ""
            yield Problem("", None, reason, level="note")


def _short(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:59]}…"


def found_once(key: Any, corpus: Corpus, remember: bool, find: Callable[[Iterator[Example]], Any]) -> Any:
    """Return `find(examples)` over the corpus. A long pass shows its progress, and its result is cached on disk."""
    if (known := findings.recall(key, corpus.root)) is not None:
        return known
    began, counter = time.monotonic(), itertools.count()
    with waiting.shown("Checking the data", lambda: corpus.fraction_read):
        found = find(example for example, _ in zip(corpus, counter, strict=False))
    if remember and _is_worth_remembering(next(counter) + corpus.dropped.total(), began):
        findings.remember(key, corpus.root, found)
    return found


def _is_worth_remembering(examples: int, began: float) -> bool:
    return examples >= _WORTH_REMEMBERING_EXAMPLES or time.monotonic() - began > _WORTH_REMEMBERING_SECONDS


def _keyed_sources(data: DataSpec) -> Iterator[tuple[str, SourceSpec]]:
    for index, source in enumerate(data.all_sources):
        yield f"data.sources.{index}" if data.sources else "data", source


def _check_keys(data: DataSpec, split: bool) -> Iterator[Problem]:
    if data.sources and data.inputs:
        yield Problem("data.sources", None, "is given beside data.path or data.source", "List every input in it.")
    parts = Mixture(data).parts.values()
    for (key, source), part in zip(_keyed_sources(data), parts, strict=False):
        yield from _check_source(key, source, part)
    names = inputs.source_names(data)
    if twice := next((name for name in names if names.count(name) > 1), None):
        yield Problem("data.sources", None, f"two of them are called {twice}", "Give each a name.")
    if split and len({source.weight is None for source in data.all_sources}) > 1:
        yield Problem("data.sources", None, "only some have a weight", "Give each its share of the mixture, or none.")
    if not split and data.task != "text" and any(part.task == "text" for part in parts):
        fix = "Evaluate it with experiment=text-eval."
        yield Problem("data.sources", None, "running text has no translations to score with the others", fix)
    if data.both_directions and data.task not in ("translation", "auto"):
        yield Problem("data.both_directions", "true", f"needs translation pairs, and data.task is {data.task}")
    if data.max_length_ratio and data.task == "text":
        yield Problem("data.max_length_ratio", data.max_length_ratio, "running text has no sides to compare")
    if data.optional_target and (split or data.both_directions):
        reason = "an example with no target can be neither learned nor turned round"
        yield Problem("data.optional_target", "true", reason, "Set it to false.")
    if data.preferences and (not split or any(part.task == "text" or part.source for part in parts)):
        reason = "needs files with a chosen and a rejected reply for each prompt, or a generation run, to train on"
        yield Problem("data.preferences", None, reason, "Give one as data.path to action=preference.")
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
    if data.task == "translation" and data.source_lang == data.target_lang:
        fix = f"Set {key}.source_lang and {key}.target_lang to the two languages."
        yield Problem(f"{key}.target_lang", data.target_lang, "is also the source language", fix, "languages")
    counts = {"text": (1,), "completion": (2, 1) if data.optional_target else (2,)}.get(data.task, (1, 2))
    counts = (3, 2) if data.preferences else counts
    if source.columns and len(set(source.columns)) != len(source.columns):
        yield Problem(f"{key}.columns", source.columns, "names one column twice")
    elif source.columns and len(source.columns) not in counts:
        yield Problem(f"{key}.columns", source.columns, f"data.task={data.task} takes {counts[0]} of them")


def _check_directions(corpus: Corpus, split: bool) -> Iterator[Problem]:
    data, root = corpus.data, corpus.root
    if data.preferences:
        # Their replies are a model's, which may well copy the source or write in another script.
        return
    for (key, source), part in zip(_keyed_sources(data), corpus.mixture.parts.values(), strict=True):
        if part.task == "translation":
            yield from check_direction(key, Reading(source, part, root, "train" if split else "test"))
    if split and data.validation_source and data.task == "translation":
        yield from check_direction("data.validation", Reading(data.validation_source, data, root, "validation"))


def _check_splits(data: DataSpec) -> Iterator[Problem]:
    for key, source in _keyed_sources(data):
        if source.split and source.inputs and not _may_have_splits(name := source.inputs[0]):
            kind = "glob" if shards.is_glob(Path(name)) else "file"
            fix = f"Name a {kind} that holds only that split, and leave this out."
            yield Problem(f"{key}.split", source.split, f"{name} is a {kind}, so all of it would be read", fix)


def _may_have_splits(name: str) -> bool:
    if inputs.is_hub_id(name) or (path := Path(name)).is_dir():
        return True
    # A file that cannot be listed gets a refusal of its own.
    with contextlib.suppress(RunError):
        return not shards.is_glob(path) and shards.files_of(path) not in ([path], [])
    return True


def _check_files(data: DataSpec, root: str, split: bool) -> Iterator[Problem]:
    named = [(f"{key}.{side}", getattr(source, side)) for key, source in _keyed_sources(data) for side in INPUT_KEYS]
    named += [("data.exclude", source.path) for source in data.excluded_sources]
    for key, name in (*named, *(("data.validation", name) for name in data.validation_inputs if split)):
        if name and not inputs.is_hub_id(name):
            path = inputs.file_of(name, root)
            try:
                if not (path.is_file() or is_saved_dataset(path) or _holds_files(path)):
                    yield Problem(key, name, *_why_missing(name, path), check="data-files")
            except RunError as error:
                yield Problem(key, None, str(error), check="data-files")
            except OSError as error:
                yield Problem(key, name, f"cannot be read: {error.strerror}", check="data-files")


def _holds_files(path: Path) -> bool:
    """Return whether the path is a folder, a glob or a path inside an archive, and has files."""
    return (path.is_dir() or path != shards.anchor_of(path)) and bool(shards.files_of(path))


def _why_missing(name: str, path: Path) -> tuple[str, str]:
    if name.startswith(inputs.RUN_PREFIX):
        return "this run has no held-out pairs", "Give a test set as data.path, or as data.source and data.target."
    if name.startswith(inputs.SAMPLE_PREFIX):
        return "no such sample", nearest(name, inputs.sample_names())
    if path.name.replace(".", "").isdigit():
        return "no such file", "A share to hold out is a number below 1."
    if path.is_dir():
        return "is a folder with no files", ""
    if path.exists():
        return "is not a plain file, and the data is read more than once", "Save it to a file."
    if (anchor := shards.anchor_of(path)).is_file():
        inside = [str(file.relative_to(anchor)) for file in shards.files_of(anchor) if file != anchor]
        return f"no such file in {anchor.name}", nearest(str(path.relative_to(anchor)), inside)
    if shards.is_glob(path):
        return "matches no file", ""
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    return "no such file", nearest(path.name, neighbours)
