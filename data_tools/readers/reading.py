"""The state of one pass over one data source, and the size limits that hold for every format."""

import contextlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from batchyard.data_tools.examples import Example
from batchyard.data_tools.readers import archives, compression, shards
from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.errors import RunError
from batchyard.spec.spec import FORMAT_VERSION

MAX_CHARACTERS = 20_000_000
MAX_DEPTH = 100
# The names of the split that serves each purpose.
SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "devtest"),
}
# A record's number in its file, and its cells by column.
Records = Iterator[tuple[int, dict[str, Any]]]
_Shard = TypeVar("_Shard")
# Files that hold no readable data, by their first bytes.
_NOT_DATA = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    b"\xd0\xcf\x11\xe0": "a workbook or a document. Save the sheet as CSV, or the text as plain text",
    b"%PDF-": "a PDF. Save its text as plain text",
    b"7z\xbc\xaf": "a 7z archive. Unpack it",
    b"Rar!\x1a": "a RAR archive. Unpack it",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Unpack it",
}


@dataclass
class Reading:
    source: SourceSpec
    data: DataSpec
    root: str
    # Which split to take from a dataset that has several.
    purpose: str = "train"
    dropped: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    # Returns how much of the source has been read, from 0 to 1.
    fraction: Callable[[], float] = lambda: 0.0
    # The run's format version, so that an older run resumes with the examples that it began with.
    format_version: int = FORMAT_VERSION
    # Whether line-aligned files are counted before their first pair, which reads all of them.
    counts_lines: bool = True
    # The line-aligned files that an earlier pass has found to be equally long.
    equally_long: set[tuple[Path, ...]] = field(default_factory=set)
    # How many shards are done, and of how many.
    _shards: tuple[int, int] = (0, 1)
    _archives: archives.OpenArchives = field(default_factory=archives.OpenArchives)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def each(self, parts: Sequence[_Shard]) -> Iterator[_Shard]:
        """Iterate over the source's shards, and keep count so that `fraction` covers them all."""
        for done, part in enumerate(parts):
            self._shards = (done, len(parts))
            yield part

    def taken(self, examples: Iterator[Example]) -> Iterator[Example]:
        """Return those of a shard's examples that this pass reads: all of them, unless a subclass samples."""
        return examples

    def follow(self, fraction_of_shard: Callable[[], float]) -> None:
        """Make `fraction` follow this measure of the progress through the current shard."""
        done, count = self._shards
        self.fraction = lambda: (done + fraction_of_shard()) / count

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        """Open a file, which may be inside an archive, and decompress it whatever its name."""
        with compression.explained(path):
            opened, size = self._stored(path)
            with opened as raw, compression.decompressed(raw) as file:
                self.follow(lambda: 1.0 if raw.closed or not size else raw.tell() / size)
                _refuse_other_content(path, file.peek(512))
                yield file

    def _stored(self, path: Path) -> tuple[contextlib.AbstractContextManager[Any], int]:
        anchor = shards.anchor_of(path)
        if anchor != path and (member := (archives.members(anchor) or {}).get(path)):
            return self._archives.open(anchor, member), archives.size_of(member)
        if path.is_fifo():
            raise RunError(f"{path} is a pipe, and the data is read more than once. Save it to a file.")
        return path.open("rb"), path.stat().st_size


def _refuse_other_content(path: Path, head: bytes) -> None:
    if archives.begins_archive(head):
        raise RunError(f"{path} is an archive or a workbook. Unpack it, or save the sheet as CSV.")
    if what := next((what for magic, what in _NOT_DATA.items() if head.removeprefix(BOM_UTF8).startswith(magic)), None):
        raise RunError(f"{path} is {what}.")


def too_long(path: Path, line: int) -> RunError:
    limit = f"the limit of {MAX_CHARACTERS:,} characters for a line or a record"
    return RunError(f"{path}, line {line}, is longer than {limit}. Write one example a line.")


def too_deep(path: Path, line: int) -> RunError:
    return RunError(f"{path}, line {line}, is nested deeper than the limit of {MAX_DEPTH} levels. Flatten its records.")
