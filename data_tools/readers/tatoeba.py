"""Read Tatoeba-Challenge's tables, which have no header: each row has two languages, then a sentence in each."""

import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path

from batchyard.data_tools.readers import pairs, tables
from batchyard.data_tools.readers.reading import Reading, Records

_CODE = r'"?([a-z]{2,3}(?:[_-][A-Za-z]{2,4}){0,2})"?'
_ROW = re.compile(rf"^{_CODE}([\t,;]){_CODE}\2(?=.*\2)", re.M)
_SENTENCE_END = re.compile(r'[.?!。]"?\s*$')
_COLUMNS = ["1", "2", "3", "4"]


def reader(path: Path, start: str) -> Callable[[Reading], Records] | None:
    """Return a reader if the file begins like a Tatoeba table, or else None."""
    lines = list(itertools.dropwhile(_is_title, start.split("\n", 30)[:30]))
    if not (lines and (first := _ROW.match(lines[0]))) or (first[2] == "\t" and lines[0].rstrip().count("\t") != 3):
        return None
    # A header may name languages too, but it ends no sentence, and its names do not come again in the next rows.
    later = filter(None, map(_ROW.match, lines[1:]))
    if not _SENTENCE_END.search(lines[0]) and not any(row[1] == first[1] or row[3] == first[3] for row in later):
        return None
    above, quoted = start.split("\n", 30).index(lines[0]), lines[0].startswith('"')
    return functools.partial(_records, path, tables.Header(above, _COLUMNS, first[2], quoted, is_written=False))


def _is_title(line: str) -> bool:
    return len(re.findall(r"[^\t,;]+", line)) < 3


def _records(path: Path, header: tables.Header, reading: Reading) -> Records:
    rows = tables.records(path, header, reading)
    found = ((number, {row["1"]: row["3"], row["2"]: row["4"]}) for number, row in rows)
    return pairs.in_wanted_languages(found, path, reading)
