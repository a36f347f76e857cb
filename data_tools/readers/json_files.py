"""Read JSON and JSON Lines one record at a time, so that an array of any size can be read."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchyard.data_tools.readers import text
from batchyard.data_tools.readers.reading import MAX_CHARACTERS, MAX_DEPTH, Reading, Records, too_deep, too_long
from batchyard.spec.errors import RunError

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder()


class _Stream:
    def __init__(self, path: Path, reading: Reading) -> None:
        self._path, self._blocks = path, text.blocks(path, reading)
        self._text, self._at, self._lines_before = "", 0, 0

    def line(self, position: int | None = None) -> int:
        return self._lines_before + self._text.count("\n", 0, self._at if position is None else position) + 1

    def _read_more(self) -> bool:
        """Read more text, and return whether there was any. The buffer doubles, so a long value is parsed few times."""
        parts = [self._text[self._at :]]
        self._lines_before, self._at = self.line() - 1, 0
        for block in self._blocks:
            parts.append(block)
            if sum(map(len, parts)) > min(2 * len(parts[0]), MAX_CHARACTERS):
                break
        self._text = "".join(parts)
        return len(parts) > 1

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise too_deep(self._path, self.line()) from None
            except ValueError as error:
                position = getattr(error, "pos", self._at)
                line, cut_short = self.line(position), self._text.find("\n", position) < 0
                if cut_short and len(self._text) - self._at > MAX_CHARACTERS:
                    raise too_long(self._path, self.line()) from None
                if not (cut_short and self._read_more()):
                    begun = "" if line == self.line() else f" in the record that begins on line {self.line()}"
                    cause = getattr(error, "msg", str(error)).removesuffix(" at")
                    raise RunError(f"{self._path}, line {line}, is not valid JSON: {cause}{begun}.") from None
        self._check(value, self._text[self._at : end])
        self._at = end
        return value

    def _check(self, value: Any, written: str) -> None:
        if written.count("{") + written.count("[") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
            raise too_deep(self._path, self.line())
        if _SURROGATE.search(written) and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
            raise RunError(f"{self._path}, line {self.line()}, has half of an escaped character. Remove it.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return depth


def _values(path: Path, reading: Reading) -> Iterator[Any]:
    stream = _Stream(path, reading)
    while stream.peek():
        if not stream.take("["):
            yield from _unwrapped(stream.value())
            continue
        while not stream.take("]"):
            yield stream.value()
            if not stream.take(",") and stream.peek() != "]":
                cause = "a comma is missing" if stream.peek() else "the file ends inside its array"
                raise RunError(f"{path}, line {stream.line()}, is not valid JSON: {cause}.")


def _unwrapped(value: Any) -> list[Any]:
    """Return the records in a top-level value: those under `data`, the rows of a pandas frame, or the value itself."""
    if not isinstance(value, dict) or not value:
        return [value]
    inner, first = value.get("data"), next(iter(value.values()))
    if isinstance(inner, list) and inner and isinstance(inner[0], dict):
        return inner
    if isinstance(first, dict) and first and all(map(str.isdigit, first)):
        by_row = {name: column for name, column in value.items() if isinstance(column, dict)}
        return [{name: column.get(row) for name, column in by_row.items()} for row in first]
    return [value]


def records(path: Path, reading: Reading) -> Records:
    for number, value in enumerate(_values(path, reading), 1):
        if not isinstance(value, dict):
            raise RunError(f"{path}, record {number}, is not a JSON object.")
        yield number, value
