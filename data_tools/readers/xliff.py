"""Read XLIFF 1.2 and 2.0: each finished segment is a record, with a column for each of its two languages."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from batchyard.data_tools.readers import pairs, xml_files
from batchyard.data_tools.readers.reading import Reading, Records


class _Segment(NamedTuple):
    source: Element
    target: Element
    state: str


def records(path: Path, reading: Reading) -> Records:
    return pairs.in_wanted_languages(enumerate(_translations(path, reading), 1), path, reading)


def _translations(path: Path, reading: Reading) -> Iterator[dict[str, str]]:
    for _, unit, attrs in xml_files.units(path, reading, "trans-unit", "unit"):
        source_lang = attrs.get("source-language") or attrs.get("srcLang") or reading.data.source_lang
        target_lang = attrs.get("target-language") or attrs.get("trgLang") or _child(unit, "target").get("xml:lang")
        target_lang = target_lang or pairs.other_language(source_lang, reading)
        for source, target, state in _segments_1(unit) if unit.tag == "trans-unit" else _segments_2(unit):
            if attrs.get("translate") == "no":
                reading.dropped["marked as not to be translated"] += 1
            elif attrs.get("restype") == "x-gettext-domain-header":
                pass
            elif (translation := xml_files.sentence_in(target)) and state.startswith(("new", "initial", "needs-")):
                reading.dropped["marked as unfinished"] += 1
            else:
                yield {source_lang: xml_files.sentence_in(source), target_lang: translation}


def _child(element: Element, tag: str) -> Element:
    """Return the direct child with this tag, or an empty element. Suggestions deeper in a unit have these tags too."""
    return next(element.iterfind(tag), Element(tag))


def _segments_1(unit: Element) -> Iterator[_Segment]:
    target = _child(unit, "target")
    sources, targets = (
        {mark.get("mid"): mark for mark in side.iterfind(".//mrk[@mtype='seg']")}
        for side in (_child(unit, "seg-source"), target)
    )
    if not (sources and targets):
        yield _Segment(_child(unit, "source"), target, target.get("state", ""))
        return
    for name, source in sources.items():
        yield _Segment(source, targets.get(name, Element("mrk")), target.get("state", ""))


def _segments_2(unit: Element) -> Iterator[_Segment]:
    for segment in unit.iterfind("segment"):
        yield _Segment(_child(segment, "source"), _child(segment, "target"), segment.get("state", ""))
