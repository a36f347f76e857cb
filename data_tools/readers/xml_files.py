"""Read XML one element at a time, so that a file of any size can be read."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from batchyard.data_tools.readers import text
from batchyard.data_tools.readers.reading import MAX_CHARACTERS, MAX_DEPTH, Reading, too_deep, too_long
from batchyard.spec.errors import RunError

# In TMX and XLIFF these elements hold the original document's formatting codes, which are not part of the sentence.
FORMATTING_TAGS = {"bpt", "ept", "it", "ph", "ut"}
_Item = TypeVar("_Item")


class Unit(NamedTuple):
    line: int
    element: Element
    # Its attributes and those of the elements around it, of which the innermost wins.
    inherited: dict[str, str]


class _Parser:
    """An XML parser that builds a tree only for the wanted elements, and refuses entities. ElementTree does neither."""

    def __init__(self, path: Path, tags: Collection[str]) -> None:
        self.finished: list[Unit] = []
        self._path, self._tags, self._around = path, tags, [dict[str, str]()]
        self._builder, self._line, self._depth = TreeBuilder(), 0, 0
        self.expat = expat.ParserCreate()
        self.expat.buffer_text = True
        self.expat.StartElementHandler, self.expat.EndElementHandler = self._start, self._end
        self.expat.EntityDeclHandler = self.expat.SkippedEntityHandler = self._entity

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self._around) + self._depth > MAX_DEPTH:
            raise too_deep(self._path, self.expat.CurrentLineNumber)
        tag = tag.rpartition(":")[2]
        if not self._depth:
            if tag not in self._tags:
                self._around.append(self._around[-1] | attributes)
                return
            self._builder, self._line = TreeBuilder(), self.expat.CurrentLineNumber
            self.expat.CharacterDataHandler = self._builder.data
        self._depth += 1
        self._builder.start(tag, attributes)

    def _end(self, tag: str) -> None:
        if not self._depth:
            self._around.pop()
            return
        element = self._builder.end(tag.rpartition(":")[2])
        self._depth -= 1
        if not self._depth:
            self.expat.CharacterDataHandler = None
            self.finished.append(Unit(self._line, element, self._around[-1] | element.attrib))

    def _entity(self, name: str, *_: object) -> None:
        place = f"{self._path}, line {self.expat.CurrentLineNumber}"
        raise RunError(f"{place}, has the entity {name}, and only XML's own are read. Write its text instead.")


def units(path: Path, reading: Reading, *tags: str) -> Iterator[Unit]:
    """Yield each element with one of these tags, whatever its namespace."""
    parser = _Parser(path, tags)
    return parsed(path, reading, parser.expat, parser.finished)


def parsed(path: Path, reading: Reading, parser: expat.XMLParserType, finished: list[_Item]) -> Iterator[_Item]:
    """Feed a file to an expat parser block by block, and yield the items that its handlers add to `finished`."""
    since_last = 0
    try:
        for index, block in enumerate(text.blocks(path, reading)):
            parser.Parse(block if index else block.lstrip())
            since_last = 0 if finished else since_last + len(block)
            if since_last > MAX_CHARACTERS:
                raise too_long(path, parser.CurrentLineNumber)
            yield from finished
            finished.clear()
        parser.Parse("", True)
    except expat.ExpatError as error:
        raise RunError(f"{path}, line {error.lineno}, is not valid XML: {expat.ErrorString(error.code)}.") from None
    yield from finished


def sentence_in(element: Element) -> str:
    """Return the element's text without the original document's formatting codes."""
    sentence = element.text or ""
    for child in element:
        sentence += ("" if child.tag in FORMATTING_TAGS else sentence_in(child)) + (child.tail or "")
    return sentence
