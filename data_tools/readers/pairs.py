"""Helpers for the formats in which each record says which two languages it is in."""

import functools
from pathlib import Path

from batchyard.data_tools.languages import code_of, labels_for
from batchyard.data_tools.readers import columns
from batchyard.data_tools.readers.reading import Reading, Records

OTHER_LANGUAGES = "in other languages"


def other_language(known: str, reading: Reading) -> str:
    """Return the language of the side that the file does not name, given the language of the other."""
    source, target = reading.data.source_lang, reading.data.target_lang
    if code_of(source) == code_of(target):
        # Only their scripts or regions tell the two apart.
        return source if labels_for(known, (source, target)) == [target] else target
    return source if code_of(known) == code_of(target) else target


def in_wanted_languages(records: Records, path: Path, reading: Reading) -> Records:
    """Yield the records in the wanted language pair, and count the others as dropped. A file with none is refused."""
    is_wanted = functools.cache(lambda names: columns.choose(names, reading) is not None)
    found, others = False, dict[str, None]()
    for number, record in records:
        if is_wanted(tuple(record)):
            found = True
            yield number, record
        else:
            others |= dict.fromkeys(record)
            reading.dropped[OTHER_LANGUAGES] += 1
    if others and not found:
        raise columns.not_found(str(path), others, reading)
