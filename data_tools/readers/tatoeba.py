"""Tatoeba-Challenge's tables, which have no header: each row has two languages, and then a sentence in each."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from batchyard.data_tools.readers import pairs, tables
from batchyard.data_tools.readers.reading import Reading, Records

_CODE = r'"?([a-z]{2,3}(?:[_-][A-Za-z]{2,4}){0,2})"?'
_ROW = re.compile(rf"^{_CODE}([\t,;]){_CODE}\2(?=.*\2)", re.M)
_COLUMNS = ["1", "2", "3", "4"]


def reader(path: Path, start: str) -> Callable[[Reading], Records] | None:
    """A reader, if the file begins like such a table. A header's names would not come again in the next rows."""
    lines = start.strip().split("\n", 30)[:30]
    if not (first := _ROW.match(lines[0])) or (first[2] == "\t" and lines[0].rstrip().count("\t") != 3):
        return None
    later = [row for line in lines[1:] if (row := _ROW.match(line))]
    if not any(row[1] == first[1] or row[3] == first[3] for row in later) and (lines[1:] or " " not in lines[0]):
        return None
    return functools.partial(_records, path, tables.Header(0, _COLUMNS, first[2]))


def _records(path: Path, header: tables.Header, reading: Reading) -> Records:
    rows = tables.records(path, header, reading)
    found = ((number, {row["1"]: row["3"], row["2"]: row["4"]}) for number, row in rows)
    return pairs.in_wanted_languages(found, path, reading)
