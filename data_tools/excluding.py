"""Read the test sets that `data.exclude` keeps out of the training data."""

from collections.abc import Iterator

from batchyard.data_tools.readers import Reading, read_examples, task_of
from batchyard.data_tools.sentences import Identifying, SentenceSearch, parts_of, plain
from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.errors import RunError


def excluded_sentences(data: DataSpec, root: str) -> SentenceSearch:
    texts = (text for source in data.excluded_sources for text in _texts_of(source, data, root))
    return SentenceSearch(part for text in texts for part in (text, *parts_of(text)))


def _texts_of(source: SourceSpec, data: DataSpec, root: str) -> list[str]:
    """Read a test set as it presents itself, or else with the training data's columns and encoding."""
    own = DataSpec(path=source.path, subset=source.subset, source_lang=data.source_lang, target_lang=data.target_lang)
    try:
        texts = list(_read(own, root))
    except RunError:
        texts = list(_read(own.model_copy(update={"columns": data.columns, "encoding": data.encoding}), root))
    if not texts:
        raise RunError(f"{source.path}, in data.exclude, has no sentences.")
    return texts


def _read(data: DataSpec, root: str) -> Iterator[str]:
    data = data.model_copy(update={"task": task_of(data, root)})
    examples = list(read_examples(Reading(data.all_sources[0], data, root, "test")))
    identifying = Identifying(data.task, examples)
    for example in examples:
        yield from identifying(example)
        if data.task == "text" and "\t" in example.target:
            # A table without a header.
            yield from filter(None, map(plain, example.target.split("\t")))
