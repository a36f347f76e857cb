"""Read examples from users' files, each in the way that its format needs."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from batchyard.data_tools import inputs
from batchyard.data_tools.examples import Example
from batchyard.data_tools.readers import (
    aligned,
    arrow,
    columns,
    compression,
    content,
    json_files,
    macocu,
    po,
    selection,
    sgm,
    tables,
    tatoeba,
    text,
    tmx,
    wmt_xml,
    xliff,
)
from batchyard.data_tools.readers.reading import Reading, Records
from batchyard.spec.data import DataSpec, Task
from batchyard.spec.errors import RunError

__all__ = ["Reading", "read_examples", "task_of"]

Reader = Callable[[Reading], Records]
_BY_SUFFIX: dict[str, Callable[[Path, Reading], Records]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_files.records),
    ".tmx": tmx.records,
    ".parquet": arrow.parquet_records,
}
# For a file with any other suffix, by how it begins.
_BY_CONTENT: dict[str, Callable[[Path, Reading], Records]] = {
    content.XLIFF: xliff.records,
    content.TMX: tmx.records,
    content.WMT_XML: wmt_xml.records,
    content.SGM: sgm.records,
    content.PO: po.records,
    content.JSON: json_files.records,
}


def read_examples(reading: Reading) -> Iterator[Example]:
    """Read a source's examples in file order, empty ones included."""
    name, top = str(reading.source.path), reading.source.top
    if sides := _sides(reading):
        if top:
            raise RunError("data.top needs MaCoCu's scores, and line-aligned files have none. Leave it out.")
        yield from aligned.examples(*sides, reading)
    elif top:
        yield from columns.examples(macocu.best(_all_records, top, name, reading), name, reading)
    else:
        for where, reader in _readers(reading):
            found = columns.examples(reader(reading), where, reading) if reader else _documents(where, reading)
            yield from reading.taken(found)


def task_of(data: DataSpec, root: str) -> Task:
    """Return the first source's task, resolving `auto`. An unreadable source is left for the checks to explain."""
    if data.task != "auto":
        return data.task
    if data.random_examples:
        return "text"
    reading = Reading(data.all_sources[0], data, root)
    try:
        if _sides(reading):
            return "translation"
        _, reader = next(_readers(reading), ("", None))
        of_lines: Task = "translation" if data.optional_target else "text"
        return (columns.task_of(reader(reading), reading) or "translation") if reader else of_lines
    except RunError:
        return "translation"


def format_of(path: Path) -> str:
    """Return the suffix that chooses a file's reader, or an empty text if its content does."""
    suffix = Path(compression.SUFFIX.sub("", path.name.lower())).suffix
    return suffix if suffix in (*_BY_SUFFIX, ".tsv", ".csv") else ""


def _is_dataset(name: str, reading: Reading) -> bool:
    return inputs.is_hub_id(name) or arrow.is_saved_dataset(inputs.file_of(name, reading.root))


def _sides(reading: Reading) -> tuple[list[Path], list[Path]] | None:
    """Return the source's and the target's files, if the data is line-aligned."""
    if not (name := reading.source.path):
        sources, targets = (selection.files_to_read(name, reading) for name in reading.source.inputs)
        for files, side in zip((sources, targets), reading.source.inputs, strict=True):
            selection.refuse_mixed(files, inputs.file_of(side, reading.root))
        return sources, targets
    if _is_dataset(name, reading):
        return None
    return selection.sides(selection.files_to_read(name, reading), inputs.file_of(name, reading.root), reading)


def _readers(reading: Reading) -> Iterator[tuple[str, Reader | None]]:
    """Yield the name and the reader of each shard. Running text has no reader."""
    name = str(reading.source.path)
    path = inputs.file_of(name, reading.root)
    if _is_dataset(name, reading):
        on_hub = inputs.is_hub_id(name)
        dataset = arrow.hub_dataset(name, reading.source.subset) if on_hub else arrow.saved_dataset(path)
        yield name, functools.partial(arrow.dataset_records, dataset, name)
    elif (files := selection.files_to_read(name, reading)) == [path]:
        yield name, _reader_of(path, reading)
    else:
        selection.refuse_mixed(files, path)
        for file in reading.each(files):
            # Tools that write in parallel leave empty shards.
            with reading.open(file) as content:
                is_empty = not content.read(64).strip() and not content.read(1)
            if not is_empty:
                yield str(file), _reader_of(file, reading)


def _all_records(reading: Reading) -> Records:
    for _, reader in _readers(reading):
        yield from reader(reading) if reader else ()


def _documents(name: str, reading: Reading) -> Iterator[Example]:
    if reading.data.optional_target:
        return (Example(line.strip(), "") for line in text.lines(inputs.file_of(name, reading.root), reading))
    if reading.data.task != "text":
        fix = "Give line-aligned files as data.source and data.target, or set data.task=text for running text."
        raise RunError(f"{name} is plain text, or a table without a header (see data.columns). {fix}")
    return (Example("", line.strip()) for line in text.lines(inputs.file_of(name, reading.root), reading))


def _reader_of(path: Path, reading: Reading) -> Reader | None:
    """Choose a file's reader by its suffix or its first lines. Plain text has none."""
    suffix = format_of(path)
    if suffix in _BY_SUFFIX:
        return functools.partial(_BY_SUFFIX[suffix], path)
    start = content.start_of(path, reading)
    if found := next((records for form, records in _BY_CONTENT.items() if content.is_in(form, start)), None):
        return functools.partial(found, path)
    if not reading.source.columns and (reader := tatoeba.reader(path, start)):
        return reader
    # MaCoCu and spreadsheets call their tables .txt, but a comma in running text makes no table.
    is_table = suffix in (".tsv", ".csv") or bool(reading.source.columns or reading.source.top)
    delimiters = ",;\t|" if suffix == ".csv" else "\t,;|" if is_table or reading.data.task == "translation" else "\t"
    header = tables.find_header(path, reading, delimiters)
    names = tuple(header.names) if header else ()
    if header and reading.data.optional_target:
        # A sentence that opens with "English," has a source's column, and is no header.
        names = columns.wanted(names, reading)
    if header and (is_table or len(names) > 1):
        return functools.partial(tables.records, path, header)
    content.refuse_markup(path, start, is_running_text=not is_table)
    if is_table:
        raise tables.no_header(path, reading)
    return None
