"""Read WMT's XML test sets: each segment is a record, with its source and a reference for each language."""

import functools
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from batchyard.data_tools.languages import labels_for
from batchyard.data_tools.readers import pairs, xml_files
from batchyard.data_tools.readers.reading import Reading, Records
from batchyard.spec.errors import RunError


def records(path: Path, reading: Reading) -> Records:
    return pairs.in_wanted_languages(enumerate(_segments(path, reading), 1), path, reading)


def _segments(path: Path, reading: Reading) -> Iterator[dict[str, str]]:
    wanted = (reading.data.source_lang, reading.data.target_lang)
    # A year's file has both directions, which are two test sets.
    has_wanted = any(_has_direction(unit.element, wanted) for unit in xml_files.units(path, reading, "doc"))
    for line, document, _ in xml_files.units(path, reading, "doc"):
        if (source := document.find("src")) is None:
            raise RunError(f"{path}, line {line}, has a doc without a src, so it is not WMT's XML. Save it as a table.")
        references = [(reference.get("lang", ""), dict(_texts(reference))) for reference in document.iterfind("ref")]
        for name, sentence in _texts(source):
            if has_wanted and not _has_direction(document, wanted):
                reading.dropped["in another direction" if references else "without a reference"] += 1
                continue
            record = {source.get("lang", ""): sentence}
            for language, texts in references:
                if not record.get(language):
                    record[language] = texts.get(name, "")
                elif texts.get(name) and any(_fits(tag, language) for tag in wanted):
                    reading.dropped["further references of a sentence"] += 1
            yield record


def _has_direction(document: Element, direction: tuple[str, str]) -> bool:
    sides = zip((document.findall("src"), document.findall("ref")), direction, strict=True)
    return all(any(_fits(tag, text.get("lang", "")) for text in texts) for texts, tag in sides)


@functools.lru_cache(maxsize=256)
def _fits(tag: str, language: str) -> bool:
    return bool(labels_for(tag, [language]))


def _texts(side: Element) -> Iterator[tuple[str, str]]:
    for number, segment in enumerate(side.iter("seg"), 1):
        yield segment.get("id", str(number)), "".join(segment.itertext()).strip()
