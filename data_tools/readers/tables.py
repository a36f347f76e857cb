"""Read TSV and CSV: find the header and the delimiter, and tell CSV quoting from quotes in sentences."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from batchyard.data_tools.readers import columns, second_headers, text
from batchyard.data_tools.readers.reading import MAX_CHARACTERS, Reading, Records
from batchyard.spec.errors import RunError

_HEADER_WITHIN_LINES = 30
_SAMPLE_LINES = 2000
_SEPARATOR = re.compile(r'"?sep=([,;\t|:~ ])"?[,;\t ]*', re.I)
# Each row's cells, with the number of its first line.
Rows = Iterator[tuple[int, list[str]]]


class Header(NamedTuple):
    # The header's line number. In a table without a header, it is that of the last line above the rows.
    line: int
    names: list[str]
    delimiter: str
    quoted: bool = False
    is_written: bool = True


def find_header(path: Path, reading: Reading, delimiters: str) -> Header | None:
    """Return the first line that names the wanted columns. If `data.columns` are numbers, make up a header of them."""
    if not columns.are_numbers(reading):
        return first_line_with(lambda names: bool(columns.choose(tuple(names), reading)), path, reading, delimiters)
    head, delimiters = _head(path, reading, delimiters)
    first = next((line for line in head if line.strip()), "")
    delimiter = "\t" if "\t" in first else max(delimiters, key=lambda mark: sum(mark in line for line in head))
    width = len(first.split(delimiter) if delimiter == "\t" else _cells(first, delimiter))
    return Header(0, [str(number + 1) for number in range(width)], delimiter, is_written=False)


def first_line_with(
    are_names: Callable[[list[str]], bool], path: Path, reading: Reading, delimiters: str
) -> Header | None:
    """Return the first line whose cells pass `are_names` when it is split at one of the delimiters."""
    head, delimiters = _head(path, reading, delimiters)
    for number, line in enumerate(head, 1):
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            if are_names(names := _cells(line, delimiter)):
                return Header(number, names, delimiter, line.startswith('"'))
    return None


def _lines(path: Path, reading: Reading) -> Iterator[str]:
    """Return the table's lines, with Excel's `sep=` line as an empty one."""
    lines = text.lines(path, reading)
    first = ["" if _SEPARATOR.fullmatch(line) else line for line in itertools.islice(lines, 1)]
    return itertools.chain(first, lines)


def _head(path: Path, reading: Reading, delimiters: str) -> tuple[list[str], str]:
    """Return the first lines, and the delimiters that they may have: only one, if a `sep=` line declares it."""
    head = list(itertools.islice(text.lines(path, reading), _HEADER_WITHIN_LINES))
    declared = _SEPARATOR.fullmatch(head[0]) if head else None
    return (["", *head[1:]], declared[1]) if declared else (head, delimiters)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000].replace("\r", " ")], delimiter=delimiter, skipinitialspace=True), [])


def no_header(path: Path, reading: Reading) -> RunError:
    head = [line for line in itertools.islice(_lines(path, reading), _HEADER_WITHIN_LINES) if line.strip()]
    if not head:
        return RunError(f"{path}: no examples found.")
    delimiter = max("\t,;", key=lambda mark: sum(mark in line for line in head))
    cells = [_cells(line, delimiter) for line in head]
    names = max(cells, key=lambda row: (columns.has_a_side(tuple(row), reading), len(row) > 1))
    missing = columns.not_found(str(path), names, reading)
    return RunError(f"{missing} If it has no header, number them: data.columns=[1,2].")


def _is_quoted(sample: list[str], path: Path, header: Header, reading: Reading) -> bool:
    """Guess from a sample whether the table uses CSV quoting.

    Corpora mostly do not, and their sentences may open with a quote. Spreadsheets quote cells, and double the quotes in
    them.
    """
    mark, joined = header.delimiter, "\n".join(sample)
    cell = re.compile(rf'(?:^|(?<=[{mark}])) *"((?:[^"]++|"")*+)"(?=[{mark}]|$)', re.M)
    rest = cell.sub("", joined)
    # The sample may end inside a cell.
    well_formed = rest.count('"') <= (len(sample) == _SAMPLE_LINES)
    splits_evenly = all(line.count(mark) + 1 == len(header.names) for line in sample if line.strip())
    if mark != "\t":
        return well_formed or not splits_evenly
    if not well_formed or not (inside := cell.findall(joined)):
        return False
    if not splits_evenly or any('""' in content for content in inside):
        return True
    if all("," in content for content in inside):
        kept = f'the quotes around "{inside[0][:40]}" and the like are kept as text'
        reading.warn(f"{path}: {kept}. If a spreadsheet added them, save it as CSV instead.")
    return False


def rows(path: Path, header: Header, reading: Reading) -> Rows:
    """Yield the line number and cells of each row below the header."""
    body = _lines(path, reading)
    above = list(itertools.islice(body, header.line))[: -1 if header.is_written else None]
    if titles := sum(bool(line.strip(" \t,;")) for line in above):
        reading.dropped["above the header"] += titles
    # Up to the first quote, it does not matter whether the table is quoted.
    for number, line in enumerate(body, header.line + 1):
        if '"' in line:
            yield from _rows_with_quotes(itertools.chain([line], body), number, path, header, reading)
            return
        yield number, line.split(header.delimiter)


def _rows_with_quotes(body: Iterator[str], first: int, path: Path, header: Header, reading: Reading) -> Rows:
    sample, number = list(itertools.islice(body, _SAMPLE_LINES)), first
    body = itertools.chain(sample, body)
    if not (header.quoted or _is_quoted(sample, path, header, reading)):
        yield from enumerate((line.split(header.delimiter) for line in body), first)
        return
    csv.field_size_limit(MAX_CHARACTERS)
    quoted_cell = re.compile(rf'(?:^|(?<=[{header.delimiter}])) *("(?:[^"]++|"")*+"?)')

    def tightened() -> Iterator[str]:
        """Yield the lines without the spaces before a cell's opening quote. Any other spaces are a cell's own."""
        for at, line in enumerate(body, first):
            # A row's later lines begin inside a quoted cell.
            opened = '"' * (at > number)
            yield (quoted_cell.sub(r"\1", opened + line)[len(opened) :] if ' "' in line else line) + "\n"

    # A run of format 1 goes on with the examples that it began with.
    skips_spaces = reading.format_version == 1
    parsed = csv.reader(tightened(), delimiter=header.delimiter, strict=True, skipinitialspace=skips_spaces)
    try:
        for row in parsed:
            yield number, row
            number = first + parsed.line_num
    except csv.Error as error:
        fix = "A cell that holds a quote must be in quotes, with its own quotes doubled."
        raise RunError(f"{path}, line {number}, is not valid CSV: {error}. {fix}") from None


def records(path: Path, header: Header, reading: Reading) -> Records:
    names = header.names[: max((index for index, name in enumerate(header.names, 1) if name.strip()), default=0)]
    width = len(names)
    wanted = columns.wanted(tuple(names), reading) if header.is_written else ()
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise RunError(f"{path} has two columns called {twice[0]}. Rename one.")
    headers, first = second_headers.SecondHeaders(names, wanted, reading), names.index(wanted[0]) if wanted else 0
    for number, row in rows(path, header, reading):
        if not (row and row[0].strip()) and not "".join(row).strip():
            continue
        is_ragged = len(row) != width and (len(row) < width or "".join(row[len(header.names) :]).strip())
        if wanted and (is_ragged or len(row[first]) <= second_headers.LONGEST_NAME) and headers.may_be_header(row):
            if not is_ragged and headers.is_same(row):
                reading.dropped["repeating the header"] += 1
                continue
            if headers.is_header(row):
                raise _second_header(path, number, row, header)
        if is_ragged:
            cause = "A sentence may hold the delimiter or a line break; fix that line."
            raise RunError(f"{path}, line {number}, has {len(row)} columns, and the table has {width}. {cause}")
        yield number, dict(zip(names, row))  # noqa: B905, as the keyword takes a tenth of the reading


def _second_header(path: Path, number: int, row: list[str], header: Header) -> RunError:
    one, other = (", ".join(cell.strip()[:40] for cell in cells[:8]) for cells in (header.names, row))
    found = f"{path}, line {number}, is another header ({other}) than line {header.line} ({one})"
    fix = "If tables were joined, give their folder or data.sources instead. If it has no header, number its columns"
    return RunError(f"{found}. {fix}, as in data.columns=[3,4].")
