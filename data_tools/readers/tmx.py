"""Read TMX translation memories: each unit is a record, with a column for each language.

They hold millions of units, and building trees with `xml_files` would make their check 1.5 times as slow.
"""

from pathlib import Path
from xml.parsers import expat

from batchyard.data_tools.readers import text
from batchyard.data_tools.readers.reading import MAX_CHARACTERS, MAX_DEPTH, Reading, Records, too_deep, too_long
from batchyard.spec.errors import RunError

# These elements hold the original document's formatting codes, which are not part of the sentence.
_CODES = {"bpt", "ept", "it", "ph", "ut"}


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
        if "seg" in self._open and "tuv" in self._open and _CODES.isdisjoint(self._open):
            self._unit[self._language] = self._unit.get(self._language, "") + characters

    def _entity(self, name: str, *_: object) -> None:
        place = f"{self._path}, line {self.parser.CurrentLineNumber}"
        raise RunError(f"{place}, has the entity {name}, and TMX allows only XML's own. Write its text instead.")


def records(path: Path, reading: Reading) -> Records:
    units, count, since_last = _Units(path), 0, 0
    try:
        for index, block in enumerate(text.blocks(path, reading)):
            units.parser.Parse(block if index else block.lstrip())
            since_last = 0 if units.finished else since_last + len(block)
            if since_last > MAX_CHARACTERS:
                raise too_long(path, units.parser.CurrentLineNumber)
            yield from enumerate(units.finished, count + 1)
            count += len(units.finished)
            units.finished.clear()
        units.parser.Parse("", True)
    except expat.ExpatError as error:
        raise RunError(f"{path}, line {error.lineno}, is not valid XML: {expat.ErrorString(error.code)}.") from None
    yield from enumerate(units.finished, count + 1)
