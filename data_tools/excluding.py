"""Read the test sets that `data.exclude` keeps out of the training data."""

from collections.abc import Iterator

from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.readers import Reading, read_examples, task_of
from batchyard.data_tools.sentences import Identifying, SentenceSearch, parts_of, plain
from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.errors import RunError


def excluded_sentences(data: DataSpec, root: str) -> SentenceSearch:
    texts = (text for source in data.excluded_sources for text in _texts_of(source, data, root))
    return SentenceSearch(dict.fromkeys(part for text in texts for part in (text, *parts_of(text))))


def _texts_of(source: SourceSpec, data: DataSpec, root: str) -> list[str]:
    """Read a test set's sentences, trying the languages, columns and encoding of each training source."""
    parts = (data, *Mixture(data).parts.values())
    ways = [part.model_dump(include={"source_lang", "target_lang"}) for part in parts]
    ways += [part.model_dump(include={"source_lang", "target_lang", "columns", "encoding"}) for part in parts]
    texts, errors = list[str](), list[RunError]()
    # Use every way that works, as a table may have the languages of several sources.
    for way in dict.fromkeys(DataSpec(path=source.path, subset=source.subset, **way).model_dump_json() for way in ways):
        try:
            texts += _read(DataSpec.model_validate_json(way), root)
        except RunError as error:
            errors.append(error)
    if errors and not texts:
        raise errors[0]
    if not texts:
        raise RunError(f"{source.path}, in data.exclude, has no sentences.")
    return texts


def _read(data: DataSpec, root: str) -> Iterator[str]:
    data = data.model_copy(update={"task": task_of(data, root)})
    examples = list(read_examples(Reading(data.all_sources[0], data, root, "test")))
    identifying = Identifying(lambda example: data.task, examples)
    for example in examples:
        yield from identifying(example)
        if data.task == "text" and "\t" in example.target:
            # A table without a header.
            yield from filter(None, map(plain, example.target.split("\t")))
