"""Read a text file as lines, and line-aligned files as rows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from batchyard.data_tools.readers import encodings
from batchyard.data_tools.readers.reading import MAX_CHARACTERS, Reading, too_long
from batchyard.spec.errors import RunError

Lines = Callable[[Path, Reading], Iterator[str]]
# A caron or an acute after a letter that has a form with it.
_LOOSE_ACCENT = re.compile("[\u030c\u0301](?<=[cszCSZ].)")
_TO_NFC = "It is read as it is; convert it to Unicode's NFC."


def blocks(path: Path, reading: Reading) -> Iterator[str]:
    """Yield the file's text in blocks, with every line ending turned into a line feed."""
    line, held, ending = 1, "", ""
    try:
        for text in encodings.decoded(path, reading):
            text, held = (held + text[:-1], "\r") if text.endswith("\r") else (held + text, "")
            # A carriage return alone ends a line only in a file that has no line feeds.
            ending = ending or ("\n" if "\n" in text else "\r" if "\r" in text else "")
            text = text.replace("\r\n", "\n").replace(ending or "\n", "\n")
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                fix = "Remove them; or, if it is UTF-16 without a byte order mark, set data.encoding=utf-16le."
                raise RunError(f"{path}, line {line}, has NUL bytes, so it is not plain text. {fix}")
            # The two `in` tests come first, since they are many times quicker than the pattern.
            if ("\u030c" in text or "\u0301" in text) and _LOOSE_ACCENT.search(text):
                reading.warn(f"{path} has accents stored apart from their letters, which models rarely saw. {_TO_NFC}")
            line += text.count("\n")
            # Files that were joined have a byte order mark at the start of each part.
            yield text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        encoding = getattr(error, "encoding", "text").replace("charmap", "in its code page").replace("utf", "UTF")
        raise RunError(f"{path}, line {line}, is not {encoding}. Fix that line, or set data.encoding.") from None
    yield "\n" * len(held)


def lines(path: Path, reading: Reading) -> Iterator[str]:
    # Not splitlines(), which also splits at Unicode separators inside a sentence.
    unfinished, length, count = list[str](), 0, 0
    for block in blocks(path, reading):
        first, *others = block.split("\n")
        unfinished.append(first)
        if (length := length + len(first)) > MAX_CHARACTERS:
            raise too_long(path, count + 1)
        if others:
            yield "".join(unfinished)
            yield from others[:-1]
            unfinished, length, count = others[-1:], len(others[-1]), count + len(others)
    if length:
        yield "".join(unfinished)


def _count_lines(found: Iterator[str]) -> tuple[int, int]:
    """Return the number of lines, and the number up to the last one that is not blank."""
    count = with_text = 0
    for count, line in enumerate(found, 1):
        if line and not line.isspace():
            with_text = count
    return count, with_text


def aligned(paths: Sequence[Path], reading: Reading, readers: Mapping[Path, Lines] = {}) -> Iterator[list[str]]:
    """Yield the files' lines side by side. `readers` has a reader for each file whose sentences are not plain lines."""

    def sides() -> list[Iterator[str]]:
        return [readers.get(path, lines)(path, reading) for path in paths]

    # Counted first, so that files of unequal length are refused also where only their start is used.
    if reading.counts_lines and tuple(paths) not in reading.equally_long:
        counts, with_text = zip(*map(_count_lines, sides()), strict=True)
        if max(with_text) > min(counts):
            other = next(index for index, count in enumerate(counts) if count != counts[0])
            found = f"{paths[0]} has {counts[0]} lines and {paths[other]} has {counts[other]}"
            raise RunError(f"{found}. Aligned files must be equally long.")
        reading.equally_long.add(tuple(paths))
    yield from map(list, zip(*(map(str.strip, side) for side in sides()), strict=False))
