"""Notice a header in the middle of a table, where two were joined with `cat`."""

import dataclasses
import re
from collections.abc import Sequence

from batchyard.data_tools.languages import code_of
from batchyard.data_tools.readers import columns
from batchyard.data_tools.readers.reading import Reading
from batchyard.spec.data import SourceSpec

# A longer cell is not a column's name, so nearly every row can skip the test.
LONGEST_NAME = 24


def _plain(cells: Sequence[str]) -> list[str]:
    return [cell.strip(' "').casefold() for cell in cells]


class SecondHeaders:
    """Tells a header from a row of short words, such as a glossary's `English` and `engleski`."""

    def __init__(self, names: list[str], wanted: Sequence[str], reading: Reading) -> None:
        self._names, self._places = _plain(names), [names.index(name) for name in wanted]
        # The second table may have any of the usual columns, whichever ones this table is read by.
        data = reading.data.model_copy(update={"task": "auto"})
        self._usual = dataclasses.replace(reading, source=SourceSpec(path=reading.source.path), data=data)
        labels = _plain([*columns.labels(self._usual), *names])
        self._known, self._starts = {code_of(name) for name in labels if name}, {name[:2] for name in labels}

    def may_be_header(self, row: list[str]) -> bool:
        """Tell quickly whether a row could be a header: a cell begins like a column's name, or looks like `German`."""
        starts = [cell.lstrip(' "')[:2].casefold() for cell in row]
        return not self._starts.isdisjoint(starts) or (row[0].istitle() and row[0].isalpha())

    def is_same(self, row: list[str]) -> bool:
        """Tell whether the row repeats the header, which changes no column's meaning."""
        return row[0].strip(' "').casefold() == self._names[0] and _plain(row[: len(self._names)]) == self._names

    def is_header(self, row: list[str]) -> bool:
        if not any(code_of(row[place]) in self._known for place in (0, *self._places) if place < len(row)):
            return False
        cells = _plain(row)
        shared = set(filter(None, cells)) & set(self._names)
        if len(shared) > 1 or (shared and len(cells) != len(self._names)):
            return True
        chosen = columns.wanted(tuple(cells), self._usual)
        if len(chosen) > 1 and any(cells.index(name) in self._places for name in chosen):
            return True
        return bool(shared) and self._has_other_language(cells)

    def _has_other_language(self, cells: list[str]) -> bool:
        """Tell whether both wanted columns are named for languages, and some column is named as in the header."""
        codes = {code_of(cells[place]) for place in self._places}
        are_languages = len(codes) == 2 and all(re.fullmatch("[a-z]{2,3}", code) for code in codes)
        return are_languages and any(map(str.__eq__, self._names, cells))
