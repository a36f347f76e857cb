"""Read examples from users' files."""

import codecs
import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError


class Example(NamedTuple):
    """Running text has only a target."""

    source: str
    target: str


def read_examples(paths: Sequence[Path], data: DataSpec) -> list[Example]:
    """In file order, empty ones included."""
    if len(paths) == 2:
        return _read_aligned(*paths)
    path = paths[0]
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _from_records(_json_records(path), path, data)
    if suffix in (".tsv", ".csv"):
        return _from_records(_table_records(path), path, data)
    if data.task == "text":
        return [Example("", line.strip()) for line in _lines(path)]
    raise RunError(
        f"{path} is not a .tsv, .csv or .jsonl file. Give line-aligned files as data.source and data.target."
    )


def _text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise RunError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise RunError(f"{path} is not UTF-8 text: it has NUL bytes. Save the file as UTF-8.")
    return text if "\n" in text else text.replace("\r", "\n")


def _lines(path: Path) -> list[str]:
    # Not splitlines(), which also splits at Unicode separators inside a sentence.
    text = _text(path)
    return text.removesuffix("\n").split("\n") if text else []


def _read_aligned(source: Path, target: Path) -> list[Example]:
    sources, targets = _lines(source), _lines(target)
    if len(sources) != len(targets):
        raise RunError(
            f"{source} has {len(sources)} lines and {target} has {len(targets)}. Aligned files must be equally long."
        )
    return [Example(one.strip(), other.strip()) for one, other in zip(sources, targets, strict=True)]


def _json_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                record = json.loads(line)
                yield number, dict(record.get("translation", record))
            except (ValueError, AttributeError, TypeError, RecursionError):
                raise RunError(f"{path}, line {number}, is not a JSON object.") from None


def _rows(path: Path) -> Iterator[list[str]]:
    # Corpora in TSV are not quoted, and their sentences may open with a quote. A quoted header says otherwise.
    text = _text(path)
    header = text.lstrip().partition("\n")[0]
    if path.suffix.lower() == ".tsv" and not header.startswith('"'):
        return (line.split("\t") for line in text.split("\n"))
    return csv.reader(io.StringIO(text), delimiter=max(",;\t", key=header.count), strict=True)


def _table_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    rows = _rows(path)
    header, number = None, 0
    try:
        for number, row in enumerate(rows, 1):
            if not any(cell.strip() for cell in row):
                continue
            if header is None:
                header = row
            elif len(row) != len(header):
                raise RunError(f"{path}, row {number}, has {len(row)} columns, and the header has {len(header)}.")
            else:
                yield number, dict(zip(header, row, strict=True))
    except csv.Error as error:
        raise RunError(f"{path}, row {number + 1}, is not valid CSV: {error}.") from None


def _from_records(records: Iterator[tuple[int, dict[str, Any]]], path: Path, data: DataSpec) -> list[Example]:
    by_language = (data.source_lang.lower(), data.target_lang.lower())
    choices = [("text",)] if data.task == "text" else [by_language, ("source", "target")]
    examples = []
    for number, record in records:
        cells = {name.strip().lower(): value for name, value in record.items()}
        names = next((names for names in choices if all(isinstance(cells.get(name), str) for name in names)), None)
        if names is None:
            wanted = ", or ".join(" and ".join(names) for names in choices)
            raise RunError(f"{path}, row {number}, has the columns {', '.join(cells)}; it needs text under {wanted}.")
        examples.append(Example(cells[names[0]].strip() if len(names) == 2 else "", cells[names[-1]].strip()))
    return examples
