"""Will the data load?"""

import functools
from collections.abc import Iterator
from pathlib import Path

from batchyard.data_tools import inputs
from batchyard.data_tools.corpus import Corpus, load_corpus
from batchyard.spec.data import INPUT_KEYS, DataSpec
from batchyard.spec.errors import Problem, RunError, nearest
from batchyard.spec.spec import PlannedSpec


def check_data(spec: PlannedSpec, *, split: bool) -> tuple[Corpus | None, tuple[Problem, ...]]:
    return _check(spec.data.model_dump_json(exclude={"max_length"}), spec.root, split)


@functools.lru_cache(maxsize=4)
def _check(data_json: str, root: str, split: bool) -> tuple[Corpus | None, tuple[Problem, ...]]:
    data = DataSpec.model_validate_json(data_json)
    if problems := tuple(_check_inputs(data, root, split)):
        return None, problems
    try:
        return load_corpus(data, root, split=split), ()
    except RunError as error:
        return None, (Problem("data", None, str(error), check="data"),)


def _check_inputs(data: DataSpec, root: str, split: bool) -> Iterator[Problem]:
    given = {f"data.{key}": name for key in INPUT_KEYS if (name := getattr(data, key))}
    if list(given) not in (["data.path"], ["data.source", "data.target"]):
        reason = f"{' with '.join(given) or 'nothing'} is given"
        yield Problem("data", None, reason, "Give data.path alone, or both data.source and data.target.")
    elif data.task == "text" and data.source:
        yield Problem("data.source", data.source, "running text has no source side", "Give the file as data.path.")
    if data.task == "translation" and data.source_lang == data.target_lang:
        fix = "Set data.source_lang and data.target_lang to the two languages."
        yield Problem("data.target_lang", data.target_lang, "is also the source language", fix, "languages")
    validation = data.validation_inputs if split else ()
    if len(validation) > 2:
        yield Problem("data.validation", data.validation, "takes one file, or a source and a target file")
    for key, name in (*given.items(), *(("data.validation", name) for name in validation)):
        path = inputs.file_of(name, root)
        if not path.is_file():
            yield Problem(key, name, *_why_missing(name, path), check="data-files")


def _why_missing(name: str, path: Path) -> tuple[str, str]:
    if name.startswith(inputs.RUN_PREFIX):
        return "this run has no held-out pairs", "Give a test set as data.path, or as data.source and data.target."
    if name.startswith(inputs.SAMPLE_PREFIX):
        return "no such sample", nearest(name, inputs.sample_names())
    if path.name.replace(".", "").isdigit():
        return "no such file", "A share to hold out is a number below 1."
    if path.is_dir():
        return "is a folder", "Name a file in it."
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    return "no such file", nearest(path.name, neighbours)
