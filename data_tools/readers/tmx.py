"""Read TMX translation memories: each unit is a record, with a column for each language.

They hold millions of units, and building trees with `xml_files.units` would make their check 1.5 times as slow.
"""

from pathlib import Path
from xml.parsers import expat

from batchyard.data_tools.readers.reading import MAX_DEPTH, Reading, Records, too_deep
from batchyard.data_tools.readers.xml_files import FORMATTING_TAGS, parsed
from batchyard.spec.errors import RunError


class _Units:
    def __init__(self, path: Path) -> None:
        self.finished: list[dict[str, str]] = []
        self._path, self._open, self._unit, self._language = path, list[str](), dict[str, str](), ""
        self.parser = expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start, self._end
        self.parser.CharacterDataHandler = self._characters
        self.parser.EntityDeclHandler = self.parser.SkippedEntityHandler = self._entity

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._open.append(tag)
        if len(self._open) > MAX_DEPTH:
            raise too_deep(self._path, self.parser.CurrentLineNumber)
        if tag == "tuv":
            self._language = attributes.get("xml:lang") or attributes.get("lang", "")
            if self._language in self._unit:
                place = f"{self._path}, line {self.parser.CurrentLineNumber}"
                raise RunError(f"{place}, has {self._language} twice in one unit. Give each a unit of its own.")
            self._unit[self._language] = ""

    def _end(self, tag: str) -> None:
        self._open.pop()
        if tag == "tu":
            self.finished.append(self._unit)
            self._unit = {}

    def _characters(self, characters: str) -> None:
        if "seg" in self._open and "tuv" in self._open and FORMATTING_TAGS.isdisjoint(self._open):
            self._unit[self._language] = self._unit.get(self._language, "") + characters

    def _entity(self, name: str, *_: object) -> None:
        place = f"{self._path}, line {self.parser.CurrentLineNumber}"
        raise RunError(f"{place}, has the entity {name}, and TMX allows only XML's own. Write its text instead.")


def records(path: Path, reading: Reading) -> Records:
    units = _Units(path)
    return enumerate(parsed(path, reading, units.parser, units.finished), 1)
