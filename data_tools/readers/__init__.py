"""Read examples from users' files, each in the way that its format needs."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from batchyard.data_tools import inputs
from batchyard.data_tools.examples import Example
from batchyard.data_tools.readers import arrow, columns, json_files, macocu, tables, text, tmx
from batchyard.data_tools.readers.reading import Reading, Records
from batchyard.spec.data import DataSpec, Task
from batchyard.spec.errors import RunError

__all__ = ["Reading", "read_examples", "task_of"]

_BY_SUFFIX: dict[str, Callable[[Path, Reading], Records]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_files.records),
    ".tmx": tmx.records,
    ".parquet": arrow.parquet_records,
}


def read_examples(reading: Reading) -> Iterator[Example]:
    """In file order, empty ones included."""
    source = reading.source
    if source.top and not source.path:
        raise RunError("data.top needs MaCoCu's scores, and line-aligned files have none. Leave it out.")
    if not source.path:
        paths = [inputs.file_of(name, reading.root) for name in source.inputs]
        return (Example(one, other) for one, other in text.aligned(paths, reading))
    if records := _reader_of(source.path, reading):
        found = macocu.best(records, source.top, source.path, reading) if source.top else records(reading)
        return columns.examples(found, source.path, reading)
    if reading.data.task != "text":
        fix = "Give line-aligned files as data.source and data.target, or set data.task=text for running text."
        raise RunError(f"{source.path} is plain text, or a table without a header (see data.columns). {fix}")
    return (Example("", line.strip()) for line in text.lines(inputs.file_of(source.path, reading.root), reading))


def task_of(data: DataSpec, root: str) -> Task:
    """What `auto` means for the first source. One that cannot be read is left for the checks to explain."""
    if data.task != "auto":
        return data.task
    if data.random_examples:
        return "text"
    reading = Reading(data.all_sources[0], data, root)
    if not (name := reading.source.path):
        return "translation"
    try:
        records = _reader_of(name, reading)
        return (columns.task_of(records(reading), reading) or "translation") if records else "text"
    except RunError:
        return "translation"


def format_of(path: Path) -> str:
    """The suffix that chooses a file's reader; empty where its content does."""
    suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix
    return suffix if suffix in (*_BY_SUFFIX, ".tsv", ".csv") else ""


def _reader_of(name: str, reading: Reading) -> Callable[[Reading], Records] | None:
    """None for plain text."""
    if inputs.is_hub_id(name):
        return lambda reading: arrow.dataset_records(arrow.hub_dataset(name, reading.source.subset), name, reading)
    path = inputs.file_of(name, reading.root)
    if path.is_dir():
        return lambda reading: arrow.dataset_records(arrow.saved_dataset(path), name, reading)
    suffix = format_of(path)
    if suffix in _BY_SUFFIX:
        return lambda reading: _BY_SUFFIX[suffix](path, reading)
    # MaCoCu and spreadsheets call their tables .txt, but a comma in running text makes no table.
    is_table = suffix in (".tsv", ".csv") or bool(reading.source.columns or reading.source.top)
    delimiters = ",;\t|" if suffix == ".csv" else "\t,;|" if is_table or reading.data.task == "translation" else "\t"
    header = tables.find_header(path, reading, delimiters)
    if header and (is_table or len(header.names) > 1):
        return lambda reading: tables.records(path, header, reading)
    if is_table:
        raise tables.no_header(path, reading)
    return None
