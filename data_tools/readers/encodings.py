"""Decode a file as UTF-8 if it is that, and otherwise as `data.encoding` or chardet says."""

import codecs
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from batchyard.data_tools.readers.reading import Reading
from batchyard.spec.errors import RunError

_BLOCK = 1 << 18
# After the first non-ASCII byte, read ahead until chardet has this many such bytes, or for this many blocks.
_ENOUGH_ACCENTS, _BLOCKS_AHEAD = 5000, 64
_ASCII = bytes(range(128))
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def decoded(path: Path, reading: Reading) -> Iterator[str]:
    """Yield the file's text in blocks. The encoding is chosen at the first byte that is not ASCII."""
    with reading.open(path) as file:
        blocks = iter(lambda: file.read(_BLOCK), b"")
        head = raw = next(blocks, b"")
        while raw and raw.isascii() and b"\0" not in raw:
            yield raw.decode()
            raw = next(blocks, b"")
        raw += next(blocks, b"")
        is_wide = b"\0" in raw or head.startswith(_WIDE_MARKS)
        if not is_wide and _is_utf8(raw):
            # UTF-8 wins even over `data.encoding`, which may be meant for another of the run's files.
            yield from codecs.iterdecode(itertools.chain([raw], blocks), "utf-8")
        elif reading.source.encoding and not head.startswith(_WIDE_MARKS):
            yield from codecs.iterdecode(itertools.chain([raw], blocks), reading.source.encoding)
        elif is_wide:
            encoding = _detect(raw)
            yield from codecs.iterdecode(itertools.chain([raw], blocks), encoding if "utf" in encoding else "utf-8")
        else:
            yield from _guessed(path, head, itertools.chain([raw], blocks), reading)


def _is_utf8(raw: bytes) -> bool:
    """Tell whether the bytes are UTF-8, even if damaged. chardet would take a damaged file for MacLatin2."""
    text = raw.decode("utf-8", "replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def _accented_words(raw: bytes) -> list[bytes]:
    return [] if raw.isascii() else list(itertools.filterfalse(bytes.isascii, raw.split()))


def _has_utf8(words: list[bytes]) -> bool:
    """Tell whether more of the words are valid UTF-8 than chance allows, as when files were concatenated."""
    return 10 * sum("\ufffd" not in word.decode("utf-8", "replace") for word in words) > len(words)


def _accented_lines(raw: bytes) -> Iterator[bytes]:
    """Yield the lines that have non-ASCII bytes.

    A long line is cut down to the words that have them, or chardet might stop before the first.
    """
    for line in itertools.filterfalse(bytes.isascii, raw.splitlines()):
        yield line if len(line) < 2000 else b" ".join(_accented_words(line))


def _guessed(path: Path, head: bytes, blocks: Iterator[bytes], reading: Reading) -> Iterator[str]:
    ahead, accents = b"", 0
    for raw in itertools.islice(blocks, _BLOCKS_AHEAD):
        ahead += raw
        if (accents := accents + len(raw.translate(None, _ASCII))) > _ENOUGH_ACCENTS:
            break
    if _has_utf8(words := _accented_words(ahead)):
        # This fails at the first byte that is not UTF-8, which is the one to fix.
        yield from codecs.iterdecode(itertools.chain([ahead], blocks), "utf-8")
        return
    declaration = [head.partition(b"?>")[0][:200] + b"?>"] if head.startswith(b"<?xml") else []
    encoding = _detect(b"\n".join([*declaration, *_accented_lines(ahead)]))
    decoder, example = codecs.getincrementaldecoder(encoding)(), words[0].decode(encoding, "replace")[:40]
    fix = "If that is wrong, set data.encoding."
    reading.warn(f"{path} is not UTF-8, and is read as {encoding}, in which it has {example!r}. {fix}")
    yield decoder.decode(ahead)
    for raw in blocks:
        if _is_utf8(raw) and _has_utf8(_accented_words(raw)):
            raise RunError(f"{path} begins in {encoding} and goes on in UTF-8. Save all of it as UTF-8.")
        yield decoder.decode(raw)
    yield decoder.decode(b"", final=True)


@functools.lru_cache(maxsize=8)
def _detect(sample: bytes) -> str:
    import chardet

    return (chardet.detect(sample, prefer_superset=True)["encoding"] or "utf-8").lower()
